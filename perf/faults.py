"""Seeded faults at random moments of a run, each followed by --resume.

It counts hangs, orphans, lost results, and results that differ from an undisturbed run's.
"""

import json
import os
import random
import resource
import sys
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from signal import SIGHUP, SIGINT, SIGKILL, SIGSEGV, SIGSTOP, SIGTERM

import psutil

from epochbench.cli import scaffold
from epochbench.launch.agent import main as agent
from epochbench.results.storage import saved
from perf.common import BIN, scratch

FAULTS, LANES = 200, 2
HANG_SECONDS, ORPHAN_SECONDS = 150, 15
# It naps in every step, so that most moments of a case are in a timed epoch.
MODEL = """
import dataclasses, time
from epochbench import Context, models

plain = models.load("examples/my_model.py", Context(preset="quick"))

def loss(model, batch):
    time.sleep(0.02)
    return plain.loss(model, batch)

workload = dataclasses.replace(plain, loss=loss)
"""
OPTIONS = "--model=net.py --strategy=ddp --topology=1x2 --threads=1 --seed=0,1 --steps=15"
OPTIONS += " --min-speedup=0 --hang-timeout=4 --benchmark-save=run"

# A signal for each of these in turn. 0 makes the leader's writes fail, as on a full disk.
Fault = tuple[tuple[str, int], ...]
KINDS: list[Fault] = [
    *((("leader", number),) for number in (SIGKILL, SIGTERM, SIGINT, SIGHUP, 0)),
    *((("agent", number),) for number in (SIGKILL, SIGSTOP)),
    *((("rank", number),) for number in (SIGKILL, SIGTERM, SIGSEGV, SIGSTOP)),
    (("agent", SIGSTOP), ("leader", SIGKILL)),
    (("rank", SIGSTOP), ("leader", SIGKILL)),
]


class Run:
    """One named run, from its start through its resumes."""

    def __init__(self, folder: Path, chance: random.Random, counts: Counter[str]) -> None:
        list(scaffold.init(folder))
        (folder / "net.py").write_text(MODEL)
        self._folder, self._chance, self._counts = folder, chance, counts

    def attempt(self, fault: Fault = ()) -> bool:
        """Returns whether the run is complete."""
        folder, log = self._folder, self._folder / "output"
        before = self._results()
        resume = ["--resume"] * any(folder.glob("results/*/run.json"))
        command = [str(BIN / "pytest"), "bench", *OPTIONS.split(), *resume]
        with (
            log.open("w") as output,
            psutil.Popen(command, cwd=folder, stdout=output, stderr=output) as leader,
        ):
            # A stopped agent cannot be told from one that imports from a slow disk.
            if fault and (fault[0][1] == SIGSTOP or self._chance.random() < 0.8):
                _until(lambda: self._is_in_a_case() or leader.poll() is not None, HANG_SECONDS)
            if fault:
                time.sleep(self._chance.uniform(0, 3))
                self._counts["faults"] += self._strike(leader, fault)
            if not _until(lambda: leader.poll() is not None, HANG_SECONDS):
                self._fail("hangs", fault)
                leader.kill()
        if not _until(lambda: not self._alive(), ORPHAN_SECONDS):
            self._fail("orphans", fault)
        if self._results() | before != self._results():
            self._fail("lost results", fault)
        if not fault and leader.returncode:
            self._fail("resumes that failed", fault)
        return bool(leader.returncode == 0 or not fault)

    def losses(self) -> list[dict[str, float | None]]:
        """Of each saved file."""
        runs = map(saved.read, saved.stored(self._folder / ".benchmarks"))
        return [{record.id: record.final_loss for record in run.records} for run in runs]

    def _strike(self, leader: psutil.Popen, fault: Fault) -> bool:
        while leader.poll() is None:
            with suppress(psutil.Error, IndexError):  # it has no such process just now
                for who, number in fault:
                    target: psutil.Process = leader
                    for _ in range(("leader", "agent", "rank").index(who)):
                        target = self._chance.choice(_our_children(target))
                    if number:
                        target.send_signal(number)
                    else:
                        target.rlimit(resource.RLIMIT_FSIZE, (0, 0))
                return True
            time.sleep(0.05)
        return False

    def _results(self) -> dict[Path, object]:
        """What each case measured. A resume may add its FLOPs."""
        paths = self._folder.glob("results/*/*/result.json")
        return {path: json.loads(path.read_text())["runs"] for path in paths}

    def _is_in_a_case(self) -> bool:
        """A case's ranks write to its logs."""
        with suppress(OSError):
            outputs = (Path(f"/proc/{process.pid}/fd/1").readlink() for process in self._alive())
            return any(path.suffix == ".log" for path in outputs)
        return False

    def _alive(self) -> list[psutil.Process]:
        return [p for p in psutil.process_iter(["cwd"]) if p.info["cwd"] == str(self._folder)]

    def _fail(self, what: str, fault: Fault) -> None:
        self._counts[what] += 1
        print(f"  {what}, after {fault}:\n{(self._folder / 'output').read_text()[-2000:]}")


def _our_children(parent: psutil.Process) -> list[psutil.Process]:
    """Agents and their forks. pytest-benchmark starts processes too, to describe the machine."""
    return [child for child in parent.children() if agent.__name__ in child.cmdline()]


def _until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (holds := condition()) and time.monotonic() < deadline:
        time.sleep(0.1)
    return holds


def _lane(seed: int, faults: int, right: list[dict[str, float | None]]) -> Counter[str]:
    chance, counts = random.Random(seed), Counter[str]()
    while counts["faults"] < faults:
        with scratch() as folder:
            run = Run(folder, chance, counts)
            while not run.attempt(chance.choice(KINDS) if counts["faults"] < faults else ()):
                pass
            counts["runs"] += 1
            counts["stale results"] += run.losses() != right
    return counts


def main() -> None:
    faults = int(os.environ.get("FAULTS", FAULTS))
    with scratch() as folder:
        (undisturbed := Run(folder, random.Random(), Counter())).attempt()
        right = undisturbed.losses()
    assert sum(map(bool, right[0].values())) == 4
    with ThreadPoolExecutor(LANES) as pool:
        counts = sum(pool.map(lambda n: _lane(n, faults // LANES, right), range(LANES)), Counter())
    bad = "hangs", "orphans", "lost results", "stale results", "resumes that failed"
    print(f"  {counts['faults']} faults in {counts['runs']} runs:", end=" ")
    print(", ".join(f"{counts[what]} {what}" for what in bad))
    if any(counts[what] for what in bad):
        sys.exit(1)
