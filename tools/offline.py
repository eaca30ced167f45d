#!/usr/bin/env python3
"""Installs epochbench on a machine with no network, and checks its GPUs. See docs/slurm.md."""

import argparse
import os
import site
import subprocess
import sys
import sysconfig
import time
import venv
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
WHEELS, VENV = ROOT / "wheels", ROOT / ".venv-offline"
PYTHON = VENV / "bin/python"
PART_SECONDS = 540

# The other machine has these, and what they need. They would add gigabytes.
USUAL = {"torch", "torchvision", "numpy", "scipy", "matplotlib", "pillow"}
# Installed even where they are there, since a `pytest` command runs in its own environment.
COMMANDS = "pytest", "pytest-benchmark"

TESTS = {
    "engines": ["engines", "batches", "stand_in"],
    "precision": ["precision", "memory"],
    "jobs": ["jobs", "measurements"],
    "scripts": ["scripts", "large_models_on_gpu"],
    "verdicts": ["verdicts_on_gpu", "workloads"],
    "layouts": ["layouts_on_gpu", "checkpoints_on_gpu"],
    "tuning": ["auto_on_gpu", "export_on_gpu"],
}
MODELS = "mnist_rnn", "siamese_resnet", "bert_qa", "causal_lm"
PARTS = [*TESTS, *MODELS]


def fetch(python_version: str) -> None:
    """The releases that this environment has, for the other machine's Python."""
    names = "pip", *_needed("epochbench", "test")
    pins = {f"{name}=={metadata.version(name)}" for name in names}
    only_source = {pin for pin in pins if pin.startswith("deepspeed==")}  # and pure Python
    # pip matches these exactly. 2.28 is the glibc that torch's own wheels need.
    systems = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 29))]
    platforms = [f"--platform={system}_{os.uname().machine}" for system in systems]
    target = "--only-binary=:all:", f"--python-version={python_version}", *platforms
    _pip(sys.executable, "download", "--no-deps", f"--dest={WHEELS}", *target, *pins - only_source)
    _pip(sys.executable, "wheel", "--no-deps", f"--wheel-dir={WHEELS}", *only_source)
    sizes = [wheel.stat().st_size for wheel in WHEELS.glob("*.whl")]
    print(f"{WHEELS} has {len(sizes)} wheels, {sum(sizes) / 2**20:.0f} MiB in all.")


def _needed(package: str, *extras: str) -> Iterator[str]:
    from packaging.requirements import Requirement
    from packaging.utils import canonicalize_name

    seen, waiting = set(USUAL), [(package, {*extras})]
    while waiting:
        parent, wanted = waiting.pop()
        for need in map(Requirement, metadata.requires(parent) or ()):
            name = canonicalize_name(need.name)
            applies = not need.marker or any(
                need.marker.evaluate({"extra": extra}) for extra in ("", *wanted)
            )
            if applies and name not in seen:
                seen.add(name)
                waiting.append((name, need.extras))
                yield name


def install() -> None:
    """Into an environment that also sees this Python's packages, and leaves them as they are."""
    if not any(WHEELS.glob("*.whl")):
        sys.exit(f"{WHEELS} has no wheels. Run `make wheels` on a machine with a network.")
    venv.create(VENV, symlinks=True)
    # Not system_site_packages, which misses them if this Python is itself in an environment.
    ours = Path(sysconfig.get_path("purelib", "venv", {"base": VENV}))
    theirs = [*site.getsitepackages(), *[site.getusersitepackages()] * bool(site.ENABLE_USER_SITE)]
    pip = map(str, WHEELS.glob("pip-*.whl"))  # for a Python that has none
    (ours / "machine.pth").write_text("\n".join([*theirs, *pip]))
    offline = "install", "--no-index", f"--find-links={WHEELS}"
    _pip(PYTHON, *offline, "--ignore-installed", "--no-deps", *COMMANDS)
    _pip(PYTHON, *offline, "--editable", f"{ROOT}[test]")
    (VENV / ".ready").touch()  # so that make takes it as it is
    print(f"Installed. To use it: . {VENV}/bin/activate")


def check(parts: list[str]) -> None:
    ready = VENV / ".ready"
    if not ready.exists() or ready.stat().st_mtime < (ROOT / "pyproject.toml").stat().st_mtime:
        install()
    lines = []
    for part in parts:
        began = time.monotonic()
        # SIGINT, so that pytest ends its ranks and saves what it has.
        limit = "timeout", "--signal=INT", "--kill-after=30", str(PART_SECONDS)
        code = subprocess.run([*limit, *_command(part)], cwd=ROOT).returncode
        verdict = {0: "passed", 124: "FAILED: out of time"}.get(code, "FAILED")
        lines.append(f"{part:<15} {time.monotonic() - began:4.0f} s  {verdict}")
    print(*lines, sep="\n")
    sys.exit(any("FAILED" in line for line in lines))


def _command(part: str) -> list[str]:
    if part in TESTS:
        files = " ".join(f"tests/gpu/test_{name}.py" for name in TESTS[part])
        return ["make", "test-gpu", f"VENV={VENV.name}", f"GPU_TESTS={files}"]
    case = f"--model={part}", "--strategy=ddp", "--device=cuda", "--preset=standard"
    return [str(VENV / "bin/pytest"), "bench", *case, f"--benchmark-save=check-{part}"]


def _pip(python: str | Path, *arguments: str) -> None:
    if subprocess.run([python, "-m", "pip", "--quiet", *arguments]).returncode:
        sys.exit(f"pip {arguments[0]} failed. Its message is above.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    fetching = commands.add_parser("fetch", help="download the wheels, where there is a network")
    fetching.add_argument("python_version", nargs="?", default=sysconfig.get_python_version())
    commands.add_parser("install", help="install what this machine lacks, from the wheels")
    checking = commands.add_parser("check", help="install, and run the GPU tests and each model")
    checking.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}. Default: all")
    asked = parser.parse_args()
    if asked.command == "fetch":
        fetch(asked.python_version)
    elif asked.command == "install":
        install()
    elif unknown := [part for part in asked.parts if part not in PARTS]:
        parser.error(f"unknown part {unknown[0]!r}. Use {', '.join(PARTS)}.")
    else:
        check(asked.parts or PARTS)


if __name__ == "__main__":
    main()
