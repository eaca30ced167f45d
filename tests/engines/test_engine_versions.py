"""Engines that are broken, too old, or built for another device."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec

import pytest
from support.machine import ROOT
from support.marks import slow
from support.user_files import write_strategy


def shadow(project, files):
    """The environment in which these files come before the installed ones."""
    for name, content in files.items():
        (path := project.path / "site" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
    return {"PYTHONPATH": f"{project.path}/site:{project.env['PYTHONPATH']}"}


def release(package, version):
    """Stands in for an old release, by its number alone."""
    return {f"{package}-{version}.dist-info/METADATA": f"Name: {package}\nVersion: {version}\n"}


@pytest.mark.parametrize(
    ("code", "cause"),
    [("raise OSError('no nvcc')", "OSError: no nvcc"), slow("import os; os.abort()", "signal 6")],
)
def test_an_engine_that_cannot_be_imported_skips_its_own_cases(cold_project, code, cause):
    project, strategies = cold_project, "ddp,deepspeed_zero2"
    if "raise" in code:
        strategies += "," + write_strategy(project.path, "mine", "stage = 1", base="Zero")
    options = "--model", project.model("net"), "--strategy", strategies, "--benchmark-save=run"
    run = project.bench(*options, **shadow(project, {"deepspeed/__init__.py": code}))
    assert run.returncode == 0
    saved = project.saved("run")
    assert saved["net-ddp"]["verification"] == "verified"
    assert len(saved.unmeasured) == strategies.count(",")
    for entry in saved.unmeasured:
        assert entry["status"] == "skipped"
        assert "its engine cannot be imported" in entry["reason"]
        assert cause in entry["reason"]


@pytest.mark.slow
def test_a_release_that_is_known_to_be_wrong_is_named_and_not_verified(cold_project):
    project = cold_project
    options = "--strategy=deepspeed_zero1,deepspeed_zero2,deepspeed_zero3", "--grad-accum=2"
    old = shadow(project, release("deepspeed", "0.18.2"))
    run = project.bench("--model", project.model("net"), *options, "--benchmark-save=run", **old)
    assert "WARNING: deepspeed 0.18.2 accumulates gradients wrongly" in run.stdout
    zero1, zero2, zero3 = (project.saved("run")[f"net-deepspeed_zero{n}"] for n in (1, 2, 3))
    assert zero1["verification"] == "verified"
    assert zero2["verification"] == zero3["verification"] == "not verified"
    assert zero3["verification_reason"].endswith("Upgrade it to 0.19.8 or newer")


def test_a_lightning_that_cannot_start_deepspeed_skips_only_that(cold_project):
    project, old = cold_project, release("lightning", "2.5.6")
    options = "--model", project.model("net"), "--strategy=ddp,deepspeed_zero2"
    run = project.bench(*options, **shadow(project, old))
    assert "2 passed, 1 skipped" in run.stdout
    assert "lightning 2.5.6 cannot" in run.stdout


@pytest.mark.skipif(not find_spec("horovod"), reason="needs Horovod")
def test_the_script_rebuilds_a_cpu_horovod_when_nccl_is_asked_for(tmp_path):
    """With nothing on the path, the build stops at its first step."""

    def build(**env):
        command = [shutil.which("bash"), ROOT / "scripts/build-horovod.sh", sys.executable]
        env = os.environ | {"PATH": str(tmp_path)} | env
        return subprocess.run(command, env=env, capture_output=True, text=True)

    assert "already installed" in build().stdout
    assert "Building Horovod needs cmake" in build(HOROVOD_GPU_OPERATIONS="NCCL").stderr
