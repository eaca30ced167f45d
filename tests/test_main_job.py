"""`pytest bench -k ddp --benchmark-save=NAME`, and comparing two such runs."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path
from statistics import fmean

import pytest
from support.machine import FASHION_MNIST, ROOT, needs_images
from support.project import Project

from epochbench.plan.settings import Settings

SINGLE, DDP = "mnist_rnn-single-cpu-1x1-e3-quick", "mnist_rnn-ddp-cpu-1x2-e3-quick"


@pytest.fixture(scope="module")
def shared_project(tmp_path_factory):
    """With nothing warmed up beforehand, as a user has it."""
    return Project(tmp_path_factory.mktemp("project"))


@pytest.fixture(scope="module")
def first(shared_project):
    return shared_project.bench("-k", "ddp and mnist", "--benchmark-save=first")


@pytest.fixture(scope="module")
def saved(first, shared_project):
    assert first.returncode == 0
    return shared_project.saved("first")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder]
    subprocess.run(build, cwd=ROOT, check=True)
    (file,) = folder.glob("*.whl")
    return file


@pytest.fixture(scope="module")
def second(wheel, saved, shared_project, tmp_path_factory):
    """The same job from a wheel in an empty folder, saved beside the first."""
    site, empty = tmp_path_factory.mktemp("site"), tmp_path_factory.mktemp("empty")
    zipfile.ZipFile(wheel).extractall(site)
    user = Project(tmp_path_factory.mktemp("unused"))
    user.path, user.env["PYTHONPATH"] = empty, str(site)
    where = user.run(sys.executable, "-c", "import epochbench; print(epochbench.__file__)")
    assert where.stdout.startswith(str(site))
    manual = re.search("The manual begins at (.*)", user.run("epochbench", "init", ".").stdout)[1]
    assert Path(manual).with_name("docs").joinpath("slurm.md").is_file()
    assert os.access(empty / "scripts/slurm-lab.sh", os.X_OK)
    storage = f"--benchmark-storage={shared_project.path}/.benchmarks"
    options = "--model", "mnist_rnn", "--benchmark-save=second", storage
    assert user.bench("--strategy=ddp", *options).returncode == 0
    return shared_project.saved("second")


def test_the_baseline_is_put_back_and_runs_first(first, saved):
    assert [b["fullname"] for b in saved.benchmarks] == [
        f"bench/test_training.py::test_train[{case}]" for case in (SINGLE, DDP)
    ]
    assert "2 passed, 19 deselected" in first.stdout


def test_a_round_is_an_epoch_and_the_figures_follow_from_the_rounds(saved):
    single, ddp = (saved.benchmark(case)["stats"] for case in (SINGLE, DDP))
    info = saved[DDP]
    assert ddp["rounds"] == len(ddp["data"]) == len(info["epoch_losses"]) == 3
    assert ddp["mean"] == pytest.approx(fmean(ddp["data"]))
    assert info["samples_per_second"] == pytest.approx(6400 / ddp["mean"])
    assert info["speedup"] == pytest.approx(single["mean"] / ddp["mean"])
    assert info["efficiency"] == pytest.approx(info["speedup"] / 2)
    assert info["final_loss"] == info["epoch_losses"][-1] < info["starting_loss"] / 2
    assert info["peak_memory_bytes"] == max(info["rank_peak_memory_bytes"]) > 0
    assert (info["status"], info["verification"], info["baseline"]) == (
        "passed",
        "verified",
        SINGLE,
    )


def test_params_are_plain_and_the_group_is_the_work(saved):
    benchmark = saved.benchmark(DDP)
    assert benchmark["params"] == {
        "model": "mnist_rnn",
        "strategy": "ddp",
        "device": "cpu",
        "topology": "1x2",
        "epochs": 3,
        "preset": "quick",
        "batch": 64,
        "precision": "fp32",
    }
    work = (
        "mnist_rnn quick data=generated-images-v1-seed0 samples=6400 epochs=3 fp32 batch=64 global"
    )
    assert benchmark["group"] == saved.benchmark(SINGLE)["group"] == work


def test_machine_info_has_the_hardware_and_software(saved):
    machine = saved.json["machine_info"]
    (node,) = machine["nodes"]
    assert saved[DDP]["hosts"] == [node["host"]] == [os.uname().nodename]
    assert saved[DDP]["hardware"].startswith(f"{node['cpu']}, {machine['threads'][0]} thread")
    assert {"torch", "lightning", "deepspeed", "driver", "cuda", "nccl"} <= node["software"].keys()
    assert machine["slurm_job"] is None


def test_the_format_page_lists_every_saved_field(saved):
    page = (ROOT / "docs/format.md").read_text()
    names = {*saved[DDP], *saved.json["epochbench"], *saved.json["machine_info"]["nodes"][0]}
    assert [name for name in names - set(Settings.model_fields) if f"`{name}`" not in page] == []


def test_the_output_is_the_table_and_none_of_the_libraries_noise(first):
    assert re.search(
        r"strategy +topology +epoch +samples/s +final loss +accuracy +speedup", first.stdout
    )
    assert re.search(r"ddp +1x2 .* MiB +verified", first.stdout)
    assert "The quick preset only checks the set-up" in first.stdout
    assert "Name (time in" not in first.stdout
    assert "Next: pytest bench -k 'ddp and mnist' --benchmark-save=first --preset=" in first.stdout
    assert not re.search(r"Warning|\[Gloo\]|distributed_backend|\[INFO\]|\x1b", first.stdout)


def test_the_wheel_installs_one_name_and_no_pytest_plugin(wheel):
    archive = zipfile.ZipFile(wheel)
    tops = {name.split("/")[0] for name in archive.namelist()}
    (info,) = tops - {"epochbench"}
    assert b"pytest11" not in archive.read(f"{info}/entry_points.txt")


def test_a_run_from_the_wheel_has_the_same_names_and_losses(saved, second):
    def essence(run):
        return [(b["fullname"], b["group"], b["extra_info"]["final_loss"]) for b in run.benchmarks]

    assert essence(second) == essence(saved)


def test_compare_shows_both_runs_and_never_imports_torch(second, shared_project):
    table = shared_project.run("pytest-benchmark", "compare", PYTHONPROFILEIMPORTTIME="1")
    assert f"[{DDP}] (0001_first)" in table.stdout
    assert f"[{DDP}] (0002_second)" in table.stdout
    assert re.search(r"\| +pytest_benchmark$", table.stdout, re.MULTILINE)
    assert not re.search(r"\| +torch$", table.stdout, re.MULTILINE)

    between = shared_project.run("pytest-benchmark", "compare", "--between", "median")
    assert re.search(rf"{DDP}\] +[\d.,]+ +[\d.,]+ +[-+]?[\d.]+%", between.stdout)


def test_init_overwrites_nothing(tmp_path, project):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/conftest.py").write_text("# mine")
    run = project.run("epochbench", "init", tmp_path / "mine")
    assert (tmp_path / "mine/conftest.py").read_text() == "# mine"
    assert (tmp_path / "mine/slurm/nodes.sbatch").exists()
    assert 'pytest_plugins = ["epochbench.plugin"]' in run.stdout


def test_the_examples_run_by_node_id_from_another_project_with_live_progress(project, tmp_path):
    """The model's folder has a pyproject.toml, which pulls pytest's root folder away."""
    other = tmp_path / "other"
    other.mkdir()
    (other / "pyproject.toml").write_text("[tool.pytest.ini_options]\nminversion = '8'\n")
    (other / "my_model.py").write_text((project.path / "examples/my_model.py").read_text())
    (project.path / "bench/conftest.py").write_text(
        "import sys\ndef pytest_unconfigure(): assert 'torch' not in sys.modules"
    )
    name = "bench/test_training.py::test_train[my_model-my_strategy-cpu-1x2-e12-quick]"
    options = "--strategy", "examples/my_strategy.py", "--epochs", "12", "--benchmark-save=own"
    screen = project.run_in_terminal("pytest", "--model", other / "my_model.py", name, *options)
    assert re.search(r"epoch \d+/12, step \d+/128, loss [\d.]+, \d+:\d\d left", screen)
    benchmarks = project.saved("own").benchmarks
    assert [b["fullname"] for b in benchmarks] == [
        name.replace("my_strategy-cpu-1x2", "single-cpu-1x1"),
        name,
    ]
    assert benchmarks[1]["extra_info"]["verification"] == "verified"


def test_xdist_checks_correctness_only(project):
    model = project.model("small")
    run = project.bench("-n", "2", "--model", model, "-k", "ddp")
    assert run.returncode == 0
    assert "2 passed" in run.stdout
    assert "checks correctness only" in run.stdout
    assert "samples/s" not in run.stdout


@needs_images
@pytest.mark.slow
def test_the_full_preset_on_fashion_mnist(project):
    options = "--preset", "full", "--epochs", "1", "--data", FASHION_MNIST, "--benchmark-save=real"
    assert project.bench("-k", "ddp", "--model", "mnist_rnn", *options).returncode == 0
    saved = project.saved("real")
    single, ddp = saved["mnist_rnn-single"], saved["mnist_rnn-ddp-cpu-1x2-e1-full"]
    assert (single["samples_per_epoch"], single["global_batch"]) == (937 * 64, 64)
    assert (ddp["samples_per_epoch"], ddp["global_batch"]) == (468 * 128, 128)
    assert single["final_loss"] == pytest.approx(1.4, abs=0.25)
    assert len({b["group"] for b in saved.benchmarks}) == 1
