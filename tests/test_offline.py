"""tools/offline.py, on a machine that has all but two packages and no network."""

import os
import runpy
import shutil
import subprocess
import sysconfig
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from support.machine import ROOT

SCRIPT = runpy.run_path(str(ROOT / "tools/offline.py"))
LACKING = "tomlkit", "pip"
BUILDERS = "hatchling", "editables", "packaging", "pathspec", "pluggy", "trove-classifiers"


def repack(name, folder):
    """The wheel of an installed package that is pure Python."""
    found = metadata.distribution(name)
    stem = f"{name.replace('-', '_')}-{found.version}"
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        for file in found.files:
            if file.parts[0] != ".." and file.suffix != ".pyc":
                wheel.write(file.locate(), str(file))


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    """A Python that is itself in an environment, as on many clusters."""
    venv.create(folder := tmp_path_factory.mktemp("machine"), symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if entry.name.partition("-")[0] not in LACKING and "epochbench" not in entry.name:
            (packages / entry.name).symlink_to(entry)
    return folder / "bin/python", packages


@pytest.fixture
def clone(tmp_path):
    def unwanted(folder, names):
        made_here = {"wheels", "results", "data"} if folder == str(ROOT) else set()
        return [name for name in names if name in made_here or name.startswith((".", "__pyc"))]

    return shutil.copytree(str(ROOT), tmp_path / "clone", ignore=unwanted)


def offline(python, clone, *arguments):
    env = {k: v for k, v in os.environ.items() if not k.startswith(("PIP_", "PYTEST_", "MAKE"))}
    env |= {"PIP_CONFIG_FILE": os.devnull, "PYTHONPATH": "", "CUDA_VISIBLE_DEVICES": ""}
    command = [python, clone / "tools/offline.py", *arguments]
    return subprocess.run(command, env=env, capture_output=True, text=True)


@pytest.mark.slow
def test_it_installs_only_what_is_missing_and_fails_without_a_gpu(machine, clone):
    (python, packages), wheels = machine, clone / "wheels"
    before = sorted(packages.iterdir())
    assert "has no wheels. Run `make wheels`" in offline(python, clone, "install").stderr

    wheels.mkdir()
    for name in (*LACKING, *BUILDERS, *SCRIPT["COMMANDS"], "typer"):
        repack(name, wheels)
    run = offline(python, clone, "check", "jobs")
    assert (run.returncode, run.stdout.split()[-1]) == (1, "FAILED"), run.stderr
    assert "no CUDA device" in run.stdout, run.stderr

    added = {path.name.partition("-")[0] for path in clone.glob(".venv-offline/lib/*/*/*-info")}
    assert added == {"epochbench", "pytest", "pytest_benchmark", "tomlkit"}
    assert sorted(packages.iterdir()) == before


def test_its_parts_hold_every_test_for_a_real_gpu_and_every_model():
    files = {path.stem.removeprefix("test_") for path in ROOT.glob("tests/gpu/test_*.py")}
    assert {name for names in SCRIPT["TESTS"].values() for name in names} == files - {"cluster"}
    assert set(SCRIPT["MODELS"]) == {path.stem for path in ROOT.glob("models/*.py")}
