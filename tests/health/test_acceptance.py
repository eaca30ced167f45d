"""Finding the slow device and the slow link. test_slurm.py does it on several real nodes."""

import itertools
import os
import re
from dataclasses import replace
from statistics import median_low
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.machine import ROOT
from support.project import cli
from support.written import allocation, node

from epochbench.errors import CaseFailure, InputError
from epochbench.health import devices, links, pairing
from epochbench.plan.options import Options
from epochbench.report.analysis import pinning
from epochbench.results.check_result import CheckResult, Component, Transfer, slowdowns
from epochbench.results.storage import saved
from epochbench.runner.progress import Display
from epochbench.worker.health import collectives

NAPS = """
def hook(step):
    slow = os.environ["LOCAL_RANK"] in os.environ["SLOW"]
    time.sleep(0.15 if slow else 0.05)
"""


def check_devices(project, *options, extra="", **env):
    """The other tests' load does not slow a nap, so it is not to count as a disturbance."""
    calm = "from epochbench.health import devices\ndevices.HARMLESS_LOAD = 1"
    (project.path / "bench/conftest.py").write_text(calm)
    model = project.model("net", NAPS + extra)
    settings = f"--model={model}", "--device-seconds=1", "--device-tolerance=60%", *options
    return project.run("pytest", "bench/test_devices.py", *settings, **env)


def test_two_devices_differ_and_a_pin_catches_both_being_slow(project):
    run = check_devices(project, "--benchmark-save=one", SLOW="1")
    assert re.search(r"CPU device 1 on \S+ against its only peer \(either of the two", run.stdout)
    healthy, slow = (b["extra_info"] for b in project.saved("one").benchmarks)
    assert (healthy["status"], slow["status"], len(slow["rounds"])) == ("passed", "failed", 2)

    assert check_devices(project, "--benchmark-save=good", SLOW="").returncode == 0
    assert project.saved("good").benchmarks[0]["stats"]["rounds"] == 1
    assert project.run("epochbench", "pin", "good", "--margin=50").returncode == 0
    run = check_devices(project, "--require-expectations", SLOW="01")
    assert "2 failed" in run.stdout
    assert re.search(r"a step of CPU device 0 .*entry 1 of .*expectations\.toml", run.stdout)

    storage = "--storage", project.path / ".benchmarks"
    with pytest.raises(InputError, match="use `epochbench pin good`"):
        cli("compare", "good", "one", *storage)
    report = cli("report", "one", *storage).stdout
    assert re.search(
        r"(?s)Devices, from the run one.*1 of 2 devices passed.*FAILED: the slowdown", report
    )


def test_a_device_that_other_load_slows_is_inconclusive(project):
    if len(cores := sorted(os.sched_getaffinity(0))) < 2:
        pytest.skip("needs a core for each device")
    own = "taskset", "-c", f"{cores[0]},{cores[1]}"
    burner = project.start("taskset", "-c", cores[1], "sh", "-c", "while :; do :; done")
    options = f"--model={project.model('net', NAPS)}", "--device-seconds=1", "--benchmark-save=a"
    try:
        run = project.run(*own, "pytest", "bench/test_devices.py", *options, SLOW="1")
    finally:
        burner.kill()
        burner.communicate()
    assert (run.returncode, "1 of 2 checks gave no verdict" in run.stdout) == (1, True)
    assert re.search(r"inconclusive: CPU device 1 on \S+ was slow, but other load", run.stdout)
    assert [entry["status"] for entry in project.saved("a").unmeasured] == ["skipped"]


def test_devices_that_share_a_core_unevenly_are_not_blamed(project):
    yields = """
def hook(step):
    if step == 3 and os.environ.get("LOCAL_RANK") == "1":  # after set-up, so both start together
        os.nice(5)
    sum(range(500_000))
"""
    one_core = "taskset", "-c", min(os.sched_getaffinity(0))
    options = f"--model={project.model('net', yields)}", "--device-seconds=3"
    run = project.run(*one_core, "pytest", "bench/test_devices.py", *options)
    assert (run.returncode, "1 of 2 checks gave no verdict" in run.stdout) == (1, True)
    assert re.search(r"inconclusive: CPU device 1 on \S+ was slow", run.stdout)


def test_a_slow_device_is_found_when_its_only_peer_is_disturbed():
    quiet, disturbed = (Component(kind="device", device="cpu", index=index) for index in (0, 1))
    speeds = {
        quiet: SimpleNamespace(step_seconds=3, other_load=0, sensors=()),
        disturbed: SimpleNamespace(step_seconds=2, other_load=0.5, sensors=()),
    }
    assert devices._slowdowns(speeds)[quiet] == 50


def test_a_device_that_is_slow_only_once_passes(project):
    once = """
if os.environ.get("LOCAL_RANK") == "1":
    os.environ["SLOW"] = "" if Path("ran").exists() else "1"
    Path("ran").touch()
"""
    run = check_devices(project, "--benchmark-save=once", SLOW="1", extra=once)
    first, second = project.saved("once").benchmarks[1]["stats"]["data"]
    assert first > 0.15 > second
    assert run.returncode == 0


def test_a_hung_device_is_named_and_the_other_still_reports(project):
    hang = "    time.sleep(10**6 * (slow and step > 3))"
    check_devices(project, "--hang-timeout=2", "--benchmark-save=hung", SLOW="1", extra=hang)
    saved = project.saved("hung")
    assert [b["extra_info"]["status"] for b in saved.benchmarks] == ["passed"]
    assert [(entry["index"], entry["status"]) for entry in saved.unmeasured] == [(1, "timeout")]


def test_the_links_of_one_machine_and_their_saved_fields(project):
    assert project.run("pytest", "bench/test_links.py", "--benchmark-save=l").returncode == 0
    info = project.saved("l")["within-cpu"]
    assert len({(t["collective"], t["size_bytes"]) for t in info["transfers"]}) == 3 * 5
    page = (ROOT / "docs/format.md").read_text()
    assert [name for name in (*info, *info["transfers"][0]) if f"`{name}`" not in page] == []


@pytest.mark.parametrize(
    ("collective", "gb_per_second"),
    [("all-reduce", 3.5), ("all-gather", 1.75), ("reduce-scatter", 1.75)],
)
def test_bus_bandwidth_is_nccl_tests(collective, gb_per_second):
    transfer = Transfer(collective=collective, ranks=8, size_bytes=10**9, seconds=0.5)
    assert transfer.bus_gb_per_second == gb_per_second


@pytest.mark.parametrize("name", ["all-reduce", "all-gather", "reduce-scatter"])
def test_values_that_never_left_their_rank_are_wrong(name, monkeypatch):
    monkeypatch.setattr(collectives.dist, "all_reduce", lambda out: out.mul_(2))
    monkeypatch.setattr(collectives, "_all_gather", lambda out, own: out.copy_(own.repeat(2)))
    monkeypatch.setattr(collectives, "_reduce_scatter", lambda out, own: out.copy_(2 * own[:8]))
    rank_info = SimpleNamespace(rank=0, ranks=2)
    assert not collectives._exchange(name, 8, rank_info, torch.device("cpu")).is_right()


@given(st.lists(st.tuples(st.floats(0.01, 100), st.sampled_from("AB")), max_size=9))
def test_a_slowdown_is_against_the_median_of_the_others_of_its_kind(timings):
    times = {
        Component(kind="device", device="cuda", index=index, hardware=kind): seconds
        for index, (seconds, kind) in enumerate(timings)
    }
    expected = {
        part: 100 * (times[part] / median_low(others) - 1)
        for part in times
        if (others := [times[p] for p in times if p != part and p.hardware == part.hardware])
    }
    assert slowdowns(times) == pytest.approx(expected)


@given(st.integers(3, 200))
def test_every_node_meets_two_others_in_three_rounds(count):
    hosts = [f"n{number}" for number in range(count)]
    rounds = pairing.rounds(hosts)
    assert len(rounds) == 3
    assert all(len({*itertools.chain(*pairs)}) == 2 * len(pairs) for pairs in rounds)
    met = {frozenset(pair) for pairs in rounds for pair in pairs}
    assert all(sum(host in pair for pair in met) >= 2 for host in hosts)


def blamed(count, ending_of):
    """The judgement alone, with written times standing in for a large cluster's."""

    class Written(links.Check):
        def _wave(self, groups):
            waves.append(groups)
            return {hosts: ending_of(set(hosts)) for hosts in groups}

    waves, nodes = [], allocation(*(node(f"n{number}", gpus="a") for number in range(count)))
    nodes = SimpleNamespace(allocation=nodes, launcher=SimpleNamespace(absent={}))
    run = SimpleNamespace(nodes=nodes, options=Options(), display=Display(None))
    found = Written(run, "cuda").run()
    assert len(waves) <= 5
    return {
        part.host
        for part, ending in found.items()
        if part.host
        and (not isinstance(ending, CheckResult) or (ending.slowdown_percent or 0) > 50)
    }


def taking(seconds):
    return (Transfer(collective="all-reduce", ranks=2, size_bytes=2**28, seconds=seconds),)


@given(st.integers(3, 40), st.sets(st.integers(0, 39)), st.booleans())
def test_just_the_slow_or_broken_nodes_are_blamed(count, numbers, broken):
    bad = {f"n{n}" for n in sorted(numbers)[: max(1, count // 4)] if n < count}
    trouble = CaseFailure("timeout", "no answer") if broken else taking(2)
    assert blamed(count, lambda hosts: trouble if hosts & bad else taking(1)) == bad


def test_wrong_values_between_just_two_nodes_fail_them_both():
    wrong = CaseFailure("wrong", "wrong values arrived")
    assert blamed(4, lambda hosts: wrong if hosts == {"n0", "n1"} else taking(1)) == {"n0", "n1"}


@pytest.mark.parametrize(
    ("statuses", "pinned"),
    [("passed passed", [0, 1]), ("passed failed", [0]), ("failed failed", [0, 1])],
)
def test_a_device_that_failed_among_its_peers_is_not_pinned(statuses, pinned):
    checks = [
        CheckResult(kind="device", device="cpu", index=index, status=status, rounds=(1 + index,))
        for index, status in enumerate(statuses.split())
    ]
    (example,) = ROOT.glob(".benchmarks/*/0001_xeon-2-cores.json")
    run = replace(saved.read(example), records=[], checks=checks)
    kept, left_out = pinning.select(run, allow_disturbed=False)
    assert [check.index for check in kept.checks] == pinned
    assert len(left_out) == 2 - len(pinned)
