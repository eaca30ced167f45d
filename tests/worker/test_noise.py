"""Cores of a rank's own, the warning about other load, and what follows from timed stretches."""

import os
import random
import subprocess
import sys
from functools import partial
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.user_files import write_model
from support.written import allocation, make_case, node, record_of

from epochbench import text
from epochbench.launch.heartbeat import Progress, Stage
from epochbench.plan.topology import Topology
from epochbench.report import summary
from epochbench.results import segments
from epochbench.runner import progress

step_times = st.lists(st.floats(1e-4, 10), min_size=1, max_size=300)


def shares(where, topology):
    return where.core_shares(where.place("cpu", Topology.parse(topology)))


def test_ranks_share_no_core_or_are_not_pinned():
    assert shares(allocation(node(cores=[4, 12, 5, 13, 6])), "1x2") == [(4, 12), (5, 13)]
    assert shares(allocation(node(cores=[0, 1]), node(cores=[2, 3])), "1x2") == [(0, 1), (2, 3)]
    one_machine = allocation(*(node(host, [0, 1], kernel_id="k") for host in "ab"))
    assert shares(one_machine, "2x1") == [(0,), (1,)]
    assert shares(one_machine, "2x2") == [()] * 4
    assert shares(allocation(node(cores=[0, 1]), node(cores=[0, 2])), "1x2") == [()] * 2


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_real_ranks_run_on_cores_of_their_own(rig, tmp_path):
    note = f"def hook(step): Path('{tmp_path}', str(RANK)).write_text(str(os.sched_getaffinity(0)))"
    rig.train(write_model(tmp_path, "net", note))
    first, second = (eval((tmp_path / rank).read_text()) for rank in "01")
    assert first.isdisjoint(second)
    assert first | second <= os.sched_getaffinity(0)


def test_other_load_is_named(rig, tmp_path):
    spin = """
        def hook(step):
            until = time.monotonic() + 0.05
            while time.monotonic() < until: pass
    """
    runner = rig.runner(write_model(tmp_path, "net", spin), "single")
    hog = "import os, sys\nos.sched_setaffinity(0, [int(sys.argv[1])])\nwhile True: pass"
    hogs = [subprocess.Popen([sys.executable, "-c", hog, str(n)]) for n in os.sched_getaffinity(0)]
    try:
        result = runner.train()
    finally:
        for process in hogs:
            process.kill()
            process.wait()
    assert record_of(result).disturbed
    assert "WARNING: other processes took" in "\n".join(
        summary.lines({result.case: record_of(result)})
    )


@given(step_times)
def test_stretches_are_few_and_lose_no_step_or_second(times):
    parts = segments.of_steps(times)
    assert len(parts) == min(40, len(times))
    assert sum(part.steps for part in parts) == len(times)
    assert sum(part.seconds for part in parts) == pytest.approx(sum(times))


def test_the_fastest_composite_leaves_out_bursts_and_keeps_what_every_repeat_has():
    repeats = [[1, 9, 3], [5, 1, 3], [1, 1, 7]]
    assert segments.composites(list(map(segments.of_steps, repeats))) == [5, 5, 21]


@given(step_times, st.integers(1, 10**6), st.integers(1, 99))
def test_a_projection_keeps_the_pace_and_lies_in_its_interval(times, steps, epochs):
    whole = segments.project([segments.of_steps(times)], steps=steps, epochs=epochs)
    assert whole.total_seconds == pytest.approx(sum(times) / len(times) * steps * epochs)
    assert (whole.total_interval is None) == (len(times) == 1)
    low, high = whole.total_interval or [whole.total_seconds] * 2
    assert low <= whole.total_seconds <= high


def test_a_projections_interval_holds_a_run_on_a_machine_that_drifts():
    def interval(times):
        return segments.project([segments.of_steps(times)], steps=1, epochs=1).total_interval

    assert interval([1] * 50) == pytest.approx((1 / 1.162, 1.162), abs=1e-3)
    # Each block of steps has a speed of its own, and so has the later run.
    speed = partial(random.Random(0).lognormvariate, 0, 0.2)
    intervals = [interval([speed() for _ in range(5)]) for _ in range(2000)]
    assert 0.94 < sum(low < speed() < high for low, high in intervals) / 2000 < 0.98


def test_a_cut_run_projects_the_whole_recipe(rig, tmp_path):
    model = write_model(tmp_path, "net", fields="epochs=5")
    cut = rig.train(model, steps=4, epochs=1, batch_mode="per-device")
    info = record_of(cut).stored()
    assert (cut.steps_per_epoch, info["projected_epochs"]) == (2, 5)
    steps_seconds = cut.epochs[0].sum_of_steps_seconds
    assert info["projected_total_seconds"] == pytest.approx(steps_seconds * 2 * 5)
    _, tables, *_ = summary.lines({cut.case: record_of(cut)})
    *_, header, _, row = tables.splitlines()
    assert header.endswith("projected whole recipe")
    assert text.duration(info["projected_total_seconds"]) in row
    assert rig.train(model, "single", steps=99, epochs=1).projection is None


def test_each_repeat_has_its_own_estimate_of_the_time_left(monkeypatch):
    display = Mock()
    show = progress.CaseProgress(make_case(epochs=1), display)
    for now, label, step in [(0, "1/2", 50), (50, "1/2", 100), (60, "2/2", 10), (70, "2/2", 20)]:
        monkeypatch.setattr(progress, "time", Mock(monotonic=Mock(return_value=now)))
        show(
            label, Progress(ticks=0, stage=Stage.TRAINING, epoch=1, step=step, steps=100, loss=None)
        )
    assert display.show.call_args.args[0].endswith(": 2/2, epoch 1/1, step 20/100, 1:20 left")
