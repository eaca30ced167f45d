"""A run is saved after each case, and still makes one file and compares with the right run."""

import json

import pytest
from support.project import Saved


def one_case(project):
    return "--model", project.model("net"), "--strategy=single"


def test_autosave_makes_one_file_and_a_stream_gets_one_document(project):
    cases = "--model", project.model("net"), "--strategy=ddp", "--min-speedup=0"
    run = project.bench(*cases, "--benchmark-autosave", "--benchmark-json=/dev/stdout")
    assert run.returncode == 0
    assert run.stdout.count('"machine_info"') == 1
    (file,) = project.saved_files()
    assert len(Saved(file).benchmarks) == 2
    assert Saved(file).json["epochbench"]["complete"]


def test_a_run_is_compared_neither_with_itself_nor_with_a_killed_one(project):
    options = *one_case(project), "--benchmark-save=good"
    assert project.bench(*options).returncode == 0
    resumed = project.bench(*options, "--resume", "--benchmark-compare")
    assert resumed.returncode == pytest.ExitCode.USAGE_ERROR
    assert "no saved case matches" in resumed.stdout

    good = project.saved("good")
    good.json["epochbench"] |= {"complete": False, "run_id": "another"}
    good.path.with_name("0002_killed.json").write_text(json.dumps(good.json))
    output = project.bench(*one_case(project), "--benchmark-compare").stdout
    (compared,) = [line for line in output.splitlines() if line.startswith("Compared with")]
    assert compared.endswith("0001_good.json")
