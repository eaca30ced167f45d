"""Each assertion fails on a planted fault, and says the figure, the bound and its source."""

import re

import pytest
from support.user_files import write_strategy
from support.written import make_case, make_result

from epochbench.expectations.expected import Expected
from epochbench.expectations.limits_file import LimitsFile

NAP = 0.05
FAULTS = {
    "healthy": "",
    "sleepy": f"def hook(step): time.sleep({NAP} if RANK == 1 else {NAP / 10})",
    "collapsed": "def hook(step): time.sleep(0.6 * (RANK == 1 and step > 5))",
    "pinned_time": "",
    "pinned_speedup": "",
    "diverged": "def loss(model, batch): return model(batch[0]).mean() * torch.nan",
    "rising": """
        def loss(model, batch):
            return cross_entropy(model(batch[0]), batch[1]) + steps
    """,
    # Only later than the check can see.
    "astray": """
        def loss(model, batch):
            return cross_entropy(model(batch[0]), batch[1]) + 3 * (WORLD > 1 and steps > 12)
    """,
    "no_baseline": "def hook(step): assert WORLD > 1",
}


@pytest.fixture(scope="module")
def run(shared_project):
    (shared_project.path / "bench/expectations.toml").write_text("""
        [[expect]]
        hardware = "1 thread"
        case = "pinned_time-ddp-*"
        max_epoch_seconds = 1e-6

        [[expect]]
        hardware = "1 thread"
        case = "pinned_speedup-*"
        min_speedup = 1000

        [[expect]]
        hardware = "A100"
        max_epoch_seconds = 1e-6
    """)
    models = ",".join(shared_project.model(name, extra) for name, extra in FAULTS.items())
    deferring = write_strategy(
        shared_project.path, "deferring", "def synchronize(self): time.sleep(0.3)"
    )
    return shared_project.bench(
        *("--model", models, "--strategy", f"ddp,{deferring}", "--threads", "1"),
        *("-k", "ddp or (healthy and deferring)", "--benchmark-save=faults"),
    )


@pytest.fixture(scope="module")
def saved(run, shared_project):
    assert run.returncode == 1
    return shared_project.saved("faults")


def test_a_healthy_case_passes_beside_an_expectation_for_other_hardware(saved):
    assert saved["healthy-ddp"]["status"] == "passed"
    assert saved["healthy-ddp"]["final_loss"] == pytest.approx(
        saved["healthy-single"]["final_loss"], rel=1e-4
    )


@pytest.mark.parametrize(
    ("case", "status", "message"),
    [
        ("pinned_time-ddp", "failed", r"epoch time is [\d.]+ s, .* at most 1e-06 s \(entry 1 of "),
        ("pinned_speedup-ddp", "failed", r"speedup is [\d.]+, .* at least 1000 \(entry 2 of "),
        ("collapsed-ddp", "failed", r"speedup is 0\.0\d+, .* at least 0\.0\d+ \(the default"),
        ("diverged-single", "wrong", r"final loss is nan, and must be finite"),
        ("diverged-ddp", "wrong", r"final loss is nan"),
        (
            "rising-ddp",
            "wrong",
            r"final loss is 1\d\.\d+, .* at most 12\.\d+ \(it began at 2\.\d+, so it has diverged",
        ),
        ("astray-ddp", "wrong", r"final loss is 3\.\d+, .* \(the baseline's 0\.\d+, within the"),
        ("healthy-deferring", "wrong", r"outside its steps is 0\.3\d* s, .*steps must add up"),
    ],
)
def test_a_planted_fault_fails_its_assertion(run, saved, case, status, message):
    assert saved[case]["status"] == status
    assert re.search(message, saved[case]["reason"])
    assert re.search(rf"^E +.*{message}", run.stdout, re.MULTILINE)
    has_time = any(b["param"].startswith(case) for b in saved.benchmarks)
    assert has_time == (status == "failed")


@pytest.mark.parametrize(
    ("topology", "grad_accum", "has_batch_norm", "times"),
    [("1x2", 1, True, 1), ("2x4", 1, True, 4), ("1x2", 2, True, 2), ("2x4", 1, False, 1)],
)
def test_only_batch_norm_widens_the_loss_tolerance(topology, grad_accum, has_batch_norm, times):
    result = make_result(make_case(topology=topology, grad_accum=grad_accum))
    run = result.runs[0].model_copy(update={"has_batch_norm": has_batch_norm})
    bound = Expected(limits=LimitsFile()).agreement(
        result.model_copy(update={"runs": [run]}), make_result()
    )
    assert bound.most == pytest.approx(0.5 + times * (0.1 + 0.25 * 0.5))


def test_an_epoch_goes_at_the_pace_of_the_slowest_rank(saved):
    steps = saved["sleepy-ddp"]["steps_per_epoch"]
    assert min(saved.benchmark("sleepy-ddp")["stats"]["data"]) >= steps * NAP
    assert saved["sleepy-ddp"]["step_seconds"] >= NAP


def test_without_a_baseline_the_speedup_is_null_with_the_reason(run, saved):
    info = saved["no_baseline-ddp"]
    assert (info["status"], info["speedup"], info["efficiency"]) == ("passed", None, None)
    assert info["null_reasons"]["speedup"] == "the baseline has no valid time (crashed)"
    assert "no speedup: the baseline has no valid time" in run.stdout


def test_the_output_says_which_cases_no_expectation_covers(run):
    assert re.search(
        r"cover 3 of 19 cases\. healthy-single\S+ has none: its entry is for 'A100'",
        run.stdout,
    )


def test_short_epochs_are_called_out(run):
    assert "too short to trust. Use a larger data set in your model's file" in run.stdout
    assert "--preset standard" not in run.stdout  # which would change nothing for this file


def test_the_command_line_sets_bounds_and_an_oversubscribed_speedup_is_not_asserted(project):
    project.model("fast")
    project.model("slow", "def hook(step): time.sleep(0.3 * (WORLD == 1 and step > 5))")
    run = project.run(
        *("taskset", "-c", "0,1", "pytest", "bench", "--model", "fast.py,slow.py"),
        *("--strategy", "ddp", "--topology", "1x2,1x3,1x4", "--epochs", "1"),
        *("--min-speedup", "1e6", "--max-epoch-seconds", "2", "--benchmark-save=flags"),
    )
    saved = project.saved("flags")
    assert saved["slow-single"]["reason"].endswith("at most 2 s (--max-epoch-seconds)")
    assert saved["fast-single"]["status"] == "passed"
    assert saved["fast-ddp-cpu-1x2"]["reason"].endswith("at least 1e+06 (--min-speedup)")
    assert saved["fast-ddp-cpu-1x3"]["status"] == "skipped"
    assert "32 does not divide into 3" in saved["fast-ddp-cpu-1x3"]["reason"]
    crowded = saved["fast-ddp-cpu-1x4"]
    assert (crowded["status"], crowded["oversubscribed"]) == ("passed", True)
    assert re.search(r"ddp +1x4 .*oversubscribed", run.stdout)


def test_last_failed_brings_the_baseline_along(project):
    options = "--model", project.model("net"), "--strategy", "ddp", "--threads", "1"
    (project.path / "bench/expectations.toml").write_text(
        '[[expect]]\nhardware = "1 thread"\ncase = "*-ddp-*"\nmax_final_loss = 0'
    )
    assert "1 failed, 1 passed" in project.bench(*options).stdout
    again = project.bench(*options, "--lf").stdout
    assert "1 failed, 1 passed" in again
    assert "and must be at most 0 (entry 1" in again


def test_a_long_run_says_early_how_long_it_will_take(project):
    slow = project.model("slow", "def hook(step): time.sleep(0.1)")
    options = "--strategy=ddp", "--topology=1x2", "--epochs=4500"  # an hour of steps
    process = project.start("pytest", "bench", "--model", slow, *options)
    said = next(line for line in process.stdout if "baseline's pace" in line)
    process.terminate()
    process.communicate()
    ideal, unscaled = (60 * int(h) + int(m) for h, m in re.findall(r"(\d+):(\d\d):\d\d", said))
    assert "for 2 cases" in said
    assert ideal >= 85
    assert unscaled == pytest.approx(ideal * 4 / 3, rel=0.05)
