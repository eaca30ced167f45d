"""No gate passes on nothing, or on less than it was asked to check."""

import json
import math
import random
import re
import tomllib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.project import cli, prose
from support.user_files import write_strategy
from support.written import make_case, save, timed

from epochbench import InputError
from epochbench.plan import topology
from epochbench.results.case_record import CaseRecord
from epochbench.results.check_result import CheckResult
from epochbench.results.spread import Spread, ratio_interval, repeats_to_show
from epochbench.results.verification import Verification

pytestmark = pytest.mark.usefixtures("in_empty_folder")

SINGLE, DDP = timed("single", "1x1", 2), timed("ddp", "1x2", 1)


def ended(status, strategy="ddp"):
    return CaseRecord.without_time(make_case(strategy=strategy), status, "the reason")


def edit(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def imported(name, **epochs_by_gpus):
    rows = [
        f"{gpus.removeprefix('on')},{epoch},{seconds}"
        for gpus, epochs in epochs_by_gpus.items()
        for epoch, seconds in enumerate(epochs, start=1)
    ]
    Path(f"{name}.csv").write_text("\n".join(["gpus,epoch_id,epoch_time", *rows]))
    cli("import", f"{name}.csv", "--name", name, "--model=m", "--hardware=h", "--strategy=ddp")


def compared(*options):
    run = cli("compare", "old", "new", *options)
    return run.exit_code, " ".join(run.stdout.split())


@pytest.mark.parametrize(
    ("epochs", "message", "code_if_allowed"),
    [
        ({"on1": [40] * 3}, "1 of 2 cases cannot be found in the new run", 0),
        ({"on1": [40] * 3, "on8": ["FAILED"]}, "crashed: the source says: FAILED", 1),
        ({"on1": [45, 110, 70], "on8": [7] * 3}, r"about (\d+) repeats .* --repeats \1 ", 1),
    ],
    ids=["missing", "crashed under another id", "noisy slowdown"],
)
def test_compare_fails_imported_runs(epochs, message, code_if_allowed):
    imported("old", on1=[40] * 3, on8=[7] * 3)
    imported("new", **epochs)
    code, output = compared()
    assert (code, "No regression" in output) == (1, False)
    assert re.search(message, output)
    assert compared("--allow-missing")[0] == code_if_allowed


@pytest.mark.parametrize(
    "new",
    [None, ended("skipped"), timed("ddp", "1x2", 1, hardware="Other"),
     timed("ddp", "1x2", 1, data_id="other")],
    ids=["absent", "skipped", "other hardware", "other work"],
)  # fmt: skip
def test_a_case_with_no_counterpart_is_missing(new):
    save("old", SINGLE, DDP)
    if isinstance(new, CaseRecord):
        save("new", SINGLE, unmeasured=[new])
    else:
        save("new", *filter(None, [SINGLE, new]))
    assert compared()[0] == 1
    code, output = compared("--allow-missing")
    assert code == 0
    assert output.endswith("No regression. 1 of 2 cases were not compared.")


@pytest.mark.parametrize(
    ("before", "after", "code"),
    [
        *((None, status, 1) for status in ("crashed", "timeout", "wrong", "oom")),
        ("crashed", "crashed", 1),
        ("skipped", "wrong", 1),
        ("oom", "crashed", 1),
        ("oom", "oom", 0),
        ("skipped", "skipped", 0),
        ("skipped", None, 0),
        (None, "skipped", 0),
    ],
)
def test_compare_judges_cases_that_have_no_time(before, after, code):
    for name, status in ("old", before), ("new", after):
        save(name, SINGLE, unmeasured=[ended(status)] if status else [])
    assert compared()[0] == code


def test_an_incomplete_run_fails_even_if_cases_may_be_missing():
    save("old", SINGLE)
    edit(save("new", SINGLE), lambda run: run["epochbench"].update(complete=False))
    code, output = compared("--allow-missing")
    assert (code, "incomplete" in output) == (1, True)


def test_a_case_that_lost_its_verdict_fails():
    unsure = Verification(verdict="not verified", reason="it draws noise")
    save("old", SINGLE, DDP)
    save("new", SINGLE, timed("ddp", "1x2", 1, verification=unsure))
    code, output = compared()
    assert (code, "passed the checks in the old run" in output) == (1, True)


def test_one_slow_time_beside_a_sound_case_fails():
    save("old", SINGLE, timed("ddp", "1x2", 1, [[1]]))
    save("new", SINGLE, timed("ddp", "1x2", 3, [[1]]))
    code, output = compared()
    assert (code, "again with --repeats 5" in output) == (1, True)


@pytest.mark.parametrize(("ratio", "noise"), [(1.2, 0.1), (1.2, 0.3), (2, 0.5)])
def test_the_advised_repeats_show_the_slowdown_four_times_in_five(ratio, noise):
    draw = random.Random(0)
    seen = [math.exp(-noise), 1, math.exp(noise)]  # logarithms of that standard deviation
    repeats = repeats_to_show(ratio, seen, seen)

    def run(mean):
        return Spread.of([mean * draw.lognormvariate(0, noise) for _ in range(repeats)])

    shown = sum(ratio_interval(run(ratio), run(1))[0] > 1 for _ in range(500))
    assert 0.75 < shown / 500 < 0.92


@pytest.mark.parametrize("command", ["compare old new --threshold=nan", "pin old --margin=nan"])
def test_nan_switches_no_gate_off(command):
    run = cli(*command.split())
    assert (run.exit_code, "Invalid value for" in run.stderr) == (2, True)


def pins(*options):
    run = cli("pin", "run", "--expectations=e.toml", *options)
    entries = tomllib.loads(Path("e.toml").read_text())["expect"]
    return {entry["case"]: entry for entry in entries}, run


def test_a_disturbed_case_and_speedups_over_it_are_pinned_only_on_demand():
    path = save("run", SINGLE, DDP, unmeasured=[ended("crashed", "fsdp"), ended("skipped", "tp")])
    edit(path, lambda run: run["benchmarks"][0]["extra_info"].update(disturbed=True))
    entries, run = pins()
    assert list(entries) == [DDP.case.id]
    assert "min_speedup" not in entries[DDP.case.id]
    assert re.findall(r"-(\w+)-cpu\S+ was not pinned", run.stderr) == ["single", "fsdp"]
    assert "--require-expectations" not in run.stdout  # which would refuse that command

    entries, run = pins("--allow-disturbed")
    assert SINGLE.case.id in entries
    assert "min_speedup" in entries[DDP.case.id]
    assert "its pin is loose" in run.stderr


def test_a_wholly_disturbed_run_pins_nothing():
    save("run", SINGLE, DDP, disturbed=True)
    with pytest.raises(InputError, match="nothing to pin"):
        pins()
    assert not Path("e.toml").exists()


def test_a_disturbed_device_is_no_part_of_the_pin():
    def device(index, seconds, disturbed):
        found = {"index": index, "rounds": (seconds,), "disturbed": disturbed}
        check = CheckResult(kind="device", device="cpu", hardware="Chip", work="a step", **found)
        return {"extra_info": check.stored()}

    save("run", around={"benchmarks": [device(0, 1, False), device(1, 9, True)]})
    assert pins()[0]["device-*"]["max_step_seconds"] == 1.2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--precision=tf32 --require-expectations", "no case ran.* no hardware support for tf32"),
        ("--precision=tf32 --require-verified -n1", "no case ran"),
        ("--benchmark-skip --require-verified", "no case ran"),
        ("--strategy=dataparallel -k net-single --min-speedup=2", "no case was held to it"),
        ("--strategy=ddp,dataparallel --require-verified", "no case of dataparallel ran"),
        ("--expectations=bench/expectations.toml", "no case was held to an entry"),
    ],
)
def test_a_run_that_checked_too_little_fails(shared_project, options, message):
    model = shared_project.model("net")
    run = shared_project.bench("--model", model, "--strategy=single", *options.split())
    assert " failed" not in run.stdout.splitlines()[-1]
    assert run.returncode == 1
    assert re.search(f"ERROR: --[a-z-]+: {message}", run.stdout)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-n2 --min-speedup=1.5", "--min-speedup cannot be used with -n"),
        ("-n2 --max-epoch-seconds=9", "--max-epoch-seconds cannot be used with -n"),
        ("--benchmark-compare-fail=mean:5%", "add --benchmark-compare"),
    ],
)
def test_a_gate_that_could_not_act_is_refused(shared_project, options, message):
    run = shared_project.bench(*options.split())
    assert (run.returncode, message in run.stdout) == (pytest.ExitCode.USAGE_ERROR, True)


def test_a_pinned_or_saved_case_must_be_checked_again(project):
    skips = """
        @classmethod
        def skip_reason(cls, case):
            import os
            return "no engine" if os.environ.get("BROKEN") == str(case.topology) else None
    """
    strategy = write_strategy(project.path, "mine", skips)
    model = "--model", project.model("net"), "--threads=1", "--topology=1x1,1x2"
    mine, both = f"--strategy={strategy}", f"--strategy=ddp,{strategy}"
    assert project.bench(*model, mine, "--require-verified", "--benchmark-save=a").returncode == 0
    project.run("epochbench", "pin", "a", "--margin=1000", "--allow-disturbed")

    run = project.bench(*model, mine, "--require-expectations", BROKEN="1x2")
    assert run.returncode == 1
    assert re.search(r"--require-expectations: net-mine\S+ is pinned, and was skipped", run.stdout)

    run = project.bench(*model, both, "--benchmark-compare", "--benchmark-compare-fail=mean:99")
    assert run.returncode == 1
    assert "the saved run has no time for 2 cases, such as net-ddp" in run.stdout


def test_an_entry_that_asserts_nothing_does_not_satisfy_the_gate(project):
    entry = '[[expect]]\nhardware = "1 thread"\n'
    options = "--model", project.model("net"), "--strategy=single", "--threads=1"
    for limit, code in ("min_speedup = 9", 1), ("max_final_loss = 99", 0):
        (project.path / "bench/expectations.toml").write_text(entry + limit)
        run = project.bench(*options, "--require-expectations")
        assert (run.returncode, "no case was held to an entry" in run.stdout) == (code, bool(code))


@pytest.mark.parametrize(
    "command",
    [
        "memory --hardware=a100-80gb --topology=999999x8",
        "forecast run --topology=2x4,999999x8",
        "forecast run --topology=1x5000",
        "report run --forecast=250000x9",
        "import counts.csv --name=x",
        "import shapes.csv --name=x",
        "import nodes.csv --name=x --devices-per-node=5000",
    ],
)
def test_every_command_refuses_a_topology_past_the_limit(command):
    save("run", SINGLE, DDP)
    for name, cells in {"counts": "gpus 7999992", "shapes": "topology 999999x8"}.items():
        title, cell = cells.split()
        Path(f"{name}.csv").write_text(f"{title},strategy,epoch_time\n{cell},ddp,3")
    Path("nodes.csv").write_text("nodes,strategy,epoch_time\n2,ddp,3")
    with pytest.raises(InputError, match=r"past the limit of .* 2,000,000 devices"):
        cli(*command.split())


@given(st.integers(1, 10**7), st.integers(1, 10**4))
def test_a_topology_is_read_or_refused_by_its_size(nodes, per_node):
    text = f"{nodes}x{per_node}"
    if nodes <= 250_000 and per_node <= 4_096 and nodes * per_node <= 2_000_000:
        assert str(topology.Topology.parse(text)) == text
    else:
        with pytest.raises(InputError, match="past the limit"):
            topology.Topology.parse(text)


def test_a_saved_run_past_the_limit_still_opens():
    save("run", DDP, topology="999999x8")
    assert "999999x8" in prose("report")


def test_memory_answers_for_a_huge_cluster_and_refuses_a_huge_batch(project):
    command = "epochbench", "memory", "--model", project.model("net"), "--hardware=t4"
    run = project.run(*command, "--strategy=fsdp", "--topology=8192x8", "--format=json")
    assert [row["topology"] for row in json.loads(run.stdout) if row["fits"]] == ["8192x8"]
    run = project.run(*command, "--strategy=single", "--batch=1000000000")
    assert (run.returncode, "past the limit of 4 GiB" in run.stdout) == (1, True)
