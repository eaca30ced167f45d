"""A script's work includes the user's files that it reads."""

import os
from pathlib import Path

import pytest
import safetensors.torch
import torch
from support.machine import ROOT
from support.scripts import DISTRIBUTED_TRAINING, PREAMBLE, TRAINING

from epochbench.results import inputs


@pytest.fixture
def working(tmp_path, monkeypatch):
    for name in ("project", "elsewhere"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"


def users_own(read):
    """A rank that the tests have forked has their modules too."""
    return {name for name in read if not Path(name).is_relative_to(ROOT)}


def test_resume_compare_and_report_name_a_file_that_has_changed(project):
    config, helper = project.path / "config.json", project.path / "helper.py"
    (project.path / "own.py").write_text(f"{PREAMBLE}\nimport helper\n{TRAINING}")
    helper.write_text("open('config.json').read()")
    options = "--script=own.py", "--topology=1x1", "--steps=3"
    config.write_text('{"passes": 1}')
    project.bench(*options, "--benchmark-save=one")

    config.write_text('{"passes": 50}')
    resumed = project.bench(*options, "--benchmark-save=one", "--resume")
    assert resumed.returncode == pytest.ExitCode.USAGE_ERROR
    assert "config.json has changed" in resumed.stdout
    project.bench(*options, "--benchmark-save=fifty")
    compared = project.run("epochbench", "compare", "one", "fifty")
    assert compared.returncode == 1
    assert "different work: config.json differs" in compared.stdout
    report = project.run("epochbench", "report", "one", "fifty").stdout
    assert "with config.json as in 0002_fifty" in report
    assert "the latest of each case" not in report

    config.write_text('{"passes": 1}')
    assert (
        "Resumed with 1 of 1" in project.bench(*options, "--benchmark-save=one", "--resume").stdout
    )
    helper.write_text("open('config.json').read()  # faster")
    project.bench(*options, "--benchmark-save=edited")
    compared = project.run("epochbench", "compare", "one", "edited")
    assert "helper.py differs" in compared.stdout
    assert "not compared" not in compared.stdout


READS = """
import numpy, safetensors.torch, sqlite3
torch.load("weights.pt")
safetensors.torch.load_file("weights.safetensors")
tokens = numpy.memmap("../elsewhere/tokens.bin", mode="r")
subprocess.run(["cat", "by_child.txt", sys.argv[1]], check=True)
class Samples:
    __len__ = lambda self: 1
    __getitem__ = lambda self, index: Path("../elsewhere/by_worker.txt").read_text()
list(torch.utils.data.DataLoader(Samples(), num_workers=1))
Path("hf_token.txt").read_text()
Path("own.txt").write_text("made here"); Path("own.txt").read_text()
"""


@pytest.mark.parametrize("method", ["overlay", "copy"])
def test_a_file_counts_however_it_is_read(rig, working, method):
    names = ["tokens.bin", "by_worker.txt", "named.txt"]
    elsewhere = [str(working.parent / "elsewhere" / name) for name in names]
    for name in (*elsewhere, "by_child.txt", "unread.txt", "hf_token.txt"):
        Path(name).write_text("mine")
    torch.save(1, "weights.pt")
    safetensors.torch.save_file({"w": torch.ones(1)}, "weights.safetensors")
    result = rig.own_script(READS, elsewhere[-1], copies=method == "copy").train()
    below = {"own.py", "weights.pt", "weights.safetensors", "by_child.txt"}
    assert users_own(result.inputs) == below | set(elsewhere)


ELSEWHERE = """
import json, safetensors.torch
paths = json.loads(Path("paths.json").read_text())
safetensors.torch.load_file(paths["weights"])
folder = Path.cwd().parent / "elsewhere" / "model"
(folder / "config.json").read_text()
safetensors.torch.load_file(folder / "model.safetensors")
open("metrics.csv", "a+").close()
"""


def test_weights_elsewhere_count_if_a_config_names_them_or_lies_beside_them(rig, working):
    (model := working.parent / "elsewhere/model").mkdir()
    weights = [model / "model.safetensors", model.parent / "named.safetensors"]
    for path in weights:
        safetensors.torch.save_file({"w": torch.ones(1)}, path)
    (model / "config.json").write_text("{}")
    Path("paths.json").write_text('{"weights": "../elsewhere/named.safetensors"}')
    Path("metrics.csv").touch()
    expected = {"own.py", "paths.json", *map(str, [*weights, model / "config.json"])}
    assert users_own(rig.own_script(ELSEWHERE).train().inputs) == expected


def test_a_config_that_only_one_run_read_makes_other_work():
    state = inputs.describe(__file__, whole=True)
    old = dict.fromkeys(["own.py", "data/1.json"], state)
    new = dict.fromkeys(["own.py", "extra.py", "data/2.json", "override.yaml"], state)
    assert inputs.other_data(old, new) == ["override.yaml"]


@pytest.mark.slow
def test_a_script_may_back_up_its_working_folder(project):
    code = "import shutil; shutil.copytree('.', f'{sys.argv[1]}/{os.getpid()}', symlinks=True)"
    (project.path / "own.py").write_text(f"{PREAMBLE}\n{code}\n{DISTRIBUTED_TRAINING}")
    options = "--topology=1x2", "--steps=3", "--min-speedup=0", "--benchmark-save=a"
    assert "2 passed" in project.bench("--script=own.py /dev/shm", *options).stdout


def test_a_folder_of_many_samples_is_described_as_a_whole(rig, working):
    Path("data").mkdir()
    for number in range(300):
        Path(f"data/{number}.txt").write_text("sample")
    read = rig.own_script("[path.read_text() for path in Path('data').iterdir()]").train().inputs
    assert users_own(read) == {"own.py", "data/", "data/*"}
    assert inputs.first_changed(read) is None
    os.utime("data/7.txt", ns=(0, read["data/*"].modified_ns + 10**9))
    assert inputs.first_changed(read) == "data/*"
    Path("data/7.txt").unlink()
    assert inputs.first_changed(read) == "data/"


def test_a_terabyte_is_only_sampled(rig, working):
    Path("tokens.bin").write_text("first")
    os.truncate("tokens.bin", 2**40)
    read = rig.own_script("open('tokens.bin', 'rb').read(5)").train().inputs
    assert (read["tokens.bin"].size, read["tokens.bin"].digest) == (2**40, None)
    assert inputs.first_changed(read) is None

    with Path("tokens.bin").open("r+b") as file:
        file.seek(2**20)  # between the samples
        file.write(b"edit")
    assert inputs.first_changed(read) == "tokens.bin"
    now = {**read, "tokens.bin": inputs.describe("tokens.bin", whole=False)}
    assert inputs.differences(read, now) == [
        "tokens.bin has another modification time, and may differ"
    ]


@pytest.mark.slow
def test_a_file_that_changes_after_the_baseline_stops_the_run(project):
    (project.path / "config.json").write_text("1")
    code = "open('config.json').read()"
    (project.path / "own.py").write_text(f"{PREAMBLE}\n{code}\n{DISTRIBUTED_TRAINING}")
    edit = "def pytest_runtest_teardown(): open('config.json', 'w').write('50')"
    (project.path / "bench/conftest.py").write_text(edit)
    run = project.bench("--script=own.py", "--topology=1x2", "--steps=3", "--min-speedup=0")
    assert run.returncode != 0
    assert "config.json changed during the run" in run.stdout
