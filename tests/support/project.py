"""Drives the real commands, in a folder of their own."""

import json
import os
import pty
import subprocess
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from typer.testing import CliRunner

from epochbench.cli import app, scaffold
from support.machine import BIN, ROOT
from support.user_files import write_model


def cli(*arguments):
    """Run an `epochbench` command in this process, which lets its InputError through."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def prose(*arguments):
    return " ".join(cli(*arguments).stdout.split())


def python_path(*first):
    """What PYTHONPATH already holds stays, as the stand-in GPU is loaded from there."""
    return os.pathsep.join(map(str, filter(None, [*first, os.environ.get("PYTHONPATH")])))


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {condition}"
        time.sleep(0.1)
    return value


def refuse_constant(name):
    raise AssertionError(f"{name} is not strict JSON")


@dataclass
class Saved:
    path: Path

    def __post_init__(self):
        self.json = json.loads(self.path.read_text(), parse_constant=refuse_constant)
        self.benchmarks = self.json["benchmarks"]
        self.unmeasured = self.json["epochbench"]["unmeasured"]

    def benchmark(self, prefix):
        (found,) = [b for b in self.benchmarks if b["param"].startswith(prefix)]
        return found

    def __getitem__(self, prefix):
        """The extra_info, or the unmeasured entry, of the one case whose id starts so."""
        entries = [*((b["param"], b["extra_info"]) for b in self.benchmarks)]
        entries += [(entry["id"], entry) for entry in self.unmeasured]
        (found,) = [entry for name, entry in entries if name.startswith(prefix)]
        return found


class Project:
    """A folder as `epochbench init` writes it."""

    def __init__(self, path, env=()):
        self.path = path
        list(scaffold.init(path))
        self.token = uuid.uuid4().hex
        foreign = "PYTEST_", "SLURM_", "PBS_", "LSB_"
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(foreign)}
        self.env |= {
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": python_path(ROOT),
            "CUDA_VISIBLE_DEVICES": "",
            "COLUMNS": "200",
            "TEST_TOKEN": self.token,
        }
        self.env.update(env)

    def start(self, *command, **env):
        return subprocess.Popen(
            list(map(str, command)),
            cwd=self.path,
            env=self.env | env,
            text=True,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )

    def run(self, *command, **env):
        return finish(self.start(*command, **env))

    def run_in_terminal(self, *command):
        """What a command that succeeds has drawn."""
        ours, theirs = pty.openpty()
        env = self.env | {"TERM": "xterm"}
        process = subprocess.Popen(command, cwd=self.path, env=env, stdout=theirs, stderr=theirs)
        os.close(theirs)
        screen = b""
        with os.fdopen(ours, "rb", 0) as terminal, suppress(OSError):  # once it is closed
            while chunk := terminal.read(4096):
                screen += chunk
        assert process.wait() == 0, screen.decode()
        return screen.decode()

    def bench(self, *arguments, **env):
        return self.run("pytest", "bench", *arguments, **env)

    def model(self, name, extra="", fields=""):
        return write_model(self.path, name, extra, fields)

    def saved_files(self, name="*"):
        return sorted(self.path.glob(f".benchmarks/*/*_{name}.json"))

    def saved(self, name):
        (path,) = self.saved_files(name)
        return Saved(path)

    def processes(self):
        """Everything alive that this project's commands started."""
        found = psutil.process_iter(["environ", "status", "cwd"])
        return [
            process
            for process in found
            if (
                (process.info["environ"] or {}).get("TEST_TOKEN") == self.token
                or process.info["cwd"] == str(self.path)
            )
            and process.info["status"] != psutil.STATUS_ZOMBIE
        ]


def finish(process, seconds=600):
    try:
        output, _ = process.communicate(timeout=seconds)
    finally:
        process.kill()
    print(output)
    return subprocess.CompletedProcess(process.args, process.returncode, output)
