"""A user's folder from an earlier release works under today's package.

Each archive in released/ is what that release's `epochbench init` wrote, with copies of its model
and strategy files in mine/, a run that it saved, and its names, options and ids in offered.json.
Add one for a new format, and edit none. The upgrade steps in CHANGELOG.md are applied to it here.
"""

import inspect
import json
import pkgutil
import re
import shutil
import tarfile

import pytest
from support.machine import ROOT
from support.project import Project, cli
from support.stored import assert_report_loses_nothing, leaves

from epochbench.results.storage.journal import Journal

RENAMED_ARGUMENTS = {"seat": "rank_info"}
REMOVED = {
    "epochbench.engines.strategy:Seat",
    "epochbench.engines.strategy:Strategy.tp_size",  # no manual showed it. `axes` took its place
}
MOVED = {"epochbench.plan.case:Precision": "epochbench.plan.precision:Precision"}


@pytest.fixture(scope="module", params=sorted(ROOT.glob("tests/released/*")), ids=lambda p: p.name)
def user(request, tmp_path_factory, warm):
    project = Project(tmp_path_factory.mktemp("user"), warm)
    shutil.rmtree(project.path)
    with tarfile.open(request.param) as archive:
        archive.extractall(project.path, filter="data")
    for path in project.path.glob("mine/*.py"):
        path.write_text(path.read_text().replace("self.seat", "self.rank_info"))
    return project


@pytest.fixture(scope="module")
def offered(user):
    return json.loads((user.path / "offered.json").read_text())


def test_every_name_is_there_with_its_arguments(offered):
    for name, arguments in offered["api"].items():
        if name in REMOVED:
            continue
        found = pkgutil.resolve_name(MOVED.get(name, name))
        if arguments:
            arguments = [RENAMED_ARGUMENTS.get(argument, argument) for argument in arguments]
            now = inspect.signature(found).parameters
            by_position = [n for n in now if now[n].kind is not now[n].KEYWORD_ONLY]
            assert by_position[: len(arguments)] == arguments[: len(by_position)], name
            assert now.keys() >= set(arguments), name
            added = [now[n] for n in now if n not in arguments]
            required = [new for new in added if new.default is new.empty]
            assert all(new.kind is new.VAR_POSITIONAL for new in required), name


# An earlier release's options, ids and files are among the latest's.
only_the_latest = pytest.mark.parametrize(
    "user", [ROOT / "tests/released/693b6d1.tar.xz"], ids=["latest"], indirect=True
)


@only_the_latest
def test_every_option_is_there(user, offered):
    for command, flags in offered["options"].items():
        program, *words = command.split()
        run = user.run("pytest", "--help") if program == "pytest" else cli(*words, "--help")
        assert set(re.findall(r"--[\w-]+", run.stdout)) >= set(flags), command


@only_the_latest
def test_the_same_options_give_the_same_ids(user, offered):
    for options, ids in offered["ids"].items():
        run = user.bench("--collect-only", "-q", *options.split())
        assert re.findall(r"test_train\[(.*)\]", run.stdout) == ids


@only_the_latest
def test_its_strategy_files_train_its_example(user):
    files = [*user.path.glob("examples/my_strategy.py"), *user.path.glob("mine/my_*.py")]
    strategies = [path for path in files if "\nstrategy = " in path.read_text()]
    options = "--strategy", ",".join(map(str, strategies)), "--steps=8", "--min-speedup=0"
    user.bench("--model=examples/my_model.py", "--topology=1x2", *options, "--benchmark-save=all")
    saved = user.saved("all")
    verdicts = {b["params"]["strategy"]: b["extra_info"]["verification"] for b in saved.benchmarks}
    ended = {entry["strategy"]: entry["status"] for entry in saved.unmeasured}
    assert ended.pop("my_horovod", "skipped") == "skipped"
    assert ended == {
        "my_dataparallel": "skipped",
        "my_single": "wrong",  # it is one device's
        "my_tp": "skipped",  # the example has no tensor-parallel plan
        "my_fsdp_tp": "skipped",
    }
    assert set(verdicts.values()) == {"baseline", "verified"}
    assert len(verdicts) + len(saved.unmeasured) == 1 + len(strategies)


@only_the_latest
def test_its_model_files_and_its_checks_run(user):
    models = "--model=mine/my_siamese_resnet.py,mine/my_bert_qa.py"
    assert "2 passed" in user.bench(models, "--strategy=single", "--steps=2").stdout
    checks = "bench/test_devices.py", "bench/test_links.py", "--model=examples/my_model.py"
    run = user.run("pytest", *checks, "--device-seconds=0.2", "--device-tolerance=1000")
    assert "3 passed" in run.stdout


def test_its_saved_runs_open_whole(user):
    assert user.saved_files("old*")
    for path in user.saved_files("old*"):
        assert_report_loses_nothing(path)


def test_its_results_open_whole(user, tmp_path):
    folders = list(user.path.glob("results/old*"))
    assert folders
    for folder in folders:
        copy = shutil.copytree(folder, tmp_path / folder.name)
        journal = Journal.resume(tmp_path, folder.name)
        results = list(journal.results())
        assert len(results) == 2
        for result in results:
            file = copy / result.case.id / "result.json"
            before = leaves(json.loads(file.read_text()))
            journal.store(result)
            lost = before - leaves(json.loads(file.read_text()))
            assert {(path, value) for path, value in lost if value is not None} == set()


def test_its_run_is_the_same_work_as_todays_and_resumes(user):
    options = "--model=mine/my_mnist_rnn.py", "--strategy=mine/my_ddp.py", "--steps=20"
    options += "--threads=1", "--min-speedup=0"
    assert user.bench(*options, "--benchmark-save=new").returncode == 0
    old, new = user.saved("old"), user.saved("new")
    for then, now in zip(old.benchmarks, new.benchmarks, strict=True):
        assert all(then[key] == now[key] for key in ("fullname", "group", "params"))
        assert then["extra_info"].keys() <= now["extra_info"].keys()
    assert "my_ddp" in user.run("epochbench", "report", "old", "new").stdout

    hardware = new["my_mnist_rnn-single"]["hardware"]
    assert_resumes(user, "old", options, hardware)
    if user.saved_files("old_script"):  # the first release had no scripts
        script = "--script=examples/train_ddp.py --batch-size 64", "--steps=5", "--threads=1"
        assert_resumes(user, "old_script", [*script, "--min-speedup=0"], hardware)


def assert_resumes(user, name, options, hardware):
    old = user.saved(name)
    # --resume refuses other hardware or libraries, and this machine may have either.
    for stored in user.path.glob(f"results/{name}/*/result.json"):
        result = json.loads(stored.read_text()) | {"hardware": hardware}
        result.pop("libraries", None)
        stored.write_text(json.dumps(result))
    saving = f"--benchmark-save={name}", "--benchmark-json=resumed.json"
    run = user.bench(*options, "--resume", *saving)
    assert "Resumed with 2 of 2 cases" in run.stdout
    resumed = json.loads((user.path / "resumed.json").read_text())["benchmarks"]
    assert [b["stats"]["data"] for b in resumed] == [b["stats"]["data"] for b in old.benchmarks]
