"""A command's secrets reach the script, and nothing else."""

import shutil

import pytest
from support.machine import ROOT
from support.project import cli
from support.scripts import PREAMBLE, TRAINING

from epochbench.errors import InputError
from epochbench.plan import script
from epochbench.plan.options import Options
from epochbench.results.storage import saved
from epochbench.results.storage.journal import Journal

FORMATS = "terminal", "md", "csv", "json", "html", "tex"
ARGUMENTS = "--hf-token {token} --db postgres://u:madeuppw@db.invalid/runs --max-tokens 16"
# Saved by a release that did not mask them, for ARGUMENTS. Its other script crashed.
STORED = ROOT / "tests/stored_with_secrets"

TELLS = """
import json
assert sys.argv[3][:9] == "hf_madeup" and ":madeuppw@" in sys.argv[5]
print(sys.argv, os.environ["WANDB_API_KEY"])
os.system(f"echo {sys.argv[3]} >&2")
Path("settings.json").write_text(json.dumps(sys.argv))
Path(f"runs/token={sys.argv[3]}").mkdir(parents=True)
Path(f"runs/token={sys.argv[3]}/loss.csv").write_text("1")
torch.save(sys.argv, Path(sys.argv[1], "arguments.pt"))
"""


def holding_a_secret(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".py")
    return [path for path in files if b"madeup" in path.read_bytes() or "madeup" in str(path)]


def test_nothing_that_a_run_leaves_holds_one(project):
    (project.path / "tells.py").write_text(f"{PREAMBLE}\n{TELLS}\n{TRAINING}")
    (project.path / "fails.py").write_text("import sys; raise ValueError(sys.argv)")

    def bench(token, *more):
        arguments = ARGUMENTS.format(token=token)
        scripts = f"--script=tells.py {{out}} {arguments}", "--script", f"fails.py {arguments}"
        options = "--topology=1x1", "--steps=3", "--benchmark-save=a", "--junit-xml=junit.xml"
        return project.bench(*scripts, *options, "-l", *more, WANDB_API_KEY="madeupkey0").stdout

    output = bench("hf_madeup0000", "--profiling")
    assert "1 failed, 1 passed" in output
    assert "madeup" not in output
    for name in FORMATS:
        project.run("epochbench", "report", "a", f"--format={name}", f"--output=report.{name}")
        assert "--max-tokens 16" in (project.path / f"report.{name}").read_text().replace("{}", "")
    assert (
        "'--max-tokens', '16'" in next(project.path.glob("results/a/tells*/rank0.log")).read_text()
    )
    assert "Resumed with 1 of 2" in bench("hf_madeup1111", "--resume")
    assert holding_a_secret(project.path) == []


def test_nsys_is_refused_for_a_command_with_a_secret():
    with pytest.raises(InputError, match="--nsys would store the secret"):
        Options.read({"--script": [f"{__file__} --token madeup"], "--nsys": True}.get)


@pytest.mark.parametrize("name", FORMATS)
def test_a_report_masks_a_run_that_was_saved_with_them(name):
    assert (STORED / "0001_run.json").read_text().count("hf_madeup0000") == 4
    report = cli("report", STORED / "0001_run.json", f"--format={name}").stdout
    assert "max-tokens" in report
    assert "madeup" not in report


def test_such_a_run_is_the_same_work_as_todays(tmp_path):
    (source,) = script.parse([f"{__file__} {ARGUMENTS.format(token='hf_another11')}"])
    work = f"own script {script.data_id(source.script.work)} steps=3"
    assert work not in (STORED / "0001_run.json").read_text()
    assert saved.read(STORED / "0001_run.json").records[0].work == work

    shutil.copytree(STORED / "run", tmp_path / "run")
    (result,) = Journal.resume(tmp_path, "run").results()
    assert result.work == work
    assert "madeup" not in result.model_dump_json()
