"""`epochbench forecast`, on step times that follow a known law and on published ones."""

import json
import math
import random
from pathlib import Path
from statistics import fmean, median

import pytest
from support.machine import reference_data
from support.project import cli, prose
from support.written import save, timed

from epochbench import InputError
from epochbench.plan.topology import Topology
from epochbench.report.analysis.compute_time import Point
from epochbench.report.analysis.step_model import StepModel
from epochbench.results.breakdown import Breakdown
from epochbench.results.check_result import CheckResult, Transfer
from epochbench.results.result import Profile
from epochbench.results.verification import Verification

pytestmark = pytest.mark.usefixtures("in_empty_folder")

WEAK = {"batch_mode": "per-device"}


def imported(rows, batch="batch_per_device"):
    lines = [f"topology,{batch},step_time", *(",".join(map(str, row)) for row in rows)]
    Path("t.csv").write_text("\n".join(lines))
    cli("import", "t.csv", "--name=t", "--strategy=ddp", "--hardware=Tesla T4")


def forecast(topologies, *more):
    return json.loads(cli("forecast", "--topology", topologies, "--format=json", *more).stdout)


def test_the_figures_follow_from_the_step_and_nothing_is_stored():
    imported([("1x1", 10, 0.3), ("1x2", 10, 0.3), ("2x2", 10, 0.5)])
    before = {path: path.read_bytes() for path in Path(".benchmarks").rglob("*.json")}
    (row,) = forecast("4x2", "--price=t4=2")
    assert [row[n] for n in ("model", "strategy", "topology", "batch")] == ["t", "ddp", "4x2", 10]
    step, (low, high) = row["step_seconds"], row["step_seconds_interval"]
    assert low < step < high
    assert step == pytest.approx(0.5, rel=0.03)
    assert row["samples_per_second"] == pytest.approx(80 / step)
    assert row["efficiency"] == pytest.approx(0.3 / step)
    assert row["device_hours"] == pytest.approx(8 * 1e6 / 80 * step / 3600)
    assert row["cost"] == pytest.approx(2 * row["device_hours"])
    assert before == {path: path.read_bytes() for path in Path(".benchmarks").rglob("*.json")}


def test_a_model_too_large_for_one_device_is_forecast_from_its_profiles():
    times = {"idle_us": 0, "compute_us": 60, "communication_us": 40, "data_us": 0}
    parts = Breakdown(device="cpu", span_us=100, exposed_communication_us=40, **times)
    for name, profile in ("plain", Profile()), ("profiled", Profile(breakdown=parts)):
        save(name, *(timed("fsdp", t, 4, case=WEAK, profile=profile) for t in ("1x2", "2x2")))
    with pytest.raises(InputError, match="run again with --profiling"):
        forecast("4x2", "plain")
    (row,) = forecast("4x2", "profiled")
    assert 0 < row["compute_seconds"] < row["step_seconds"]


def test_the_interval_widens_beyond_what_was_seen():
    imported([("1x1", 10, 0.3), ("1x2", 10, 0.3), ("2x2", 10, 0.5)])
    rows = forecast("2x2,2x4,2x8,16x8")
    widths = [high / low for low, high in (row["step_seconds_interval"] for row in rows)]
    assert widths == sorted(set(widths))
    assert [row["unseen"] for row in rows[::3]] == [[], ["fuller nodes", "more nodes"]]


def test_a_bus_that_was_never_loaded_may_be_slow_and_one_run_settles_it():
    """Each further device of a node adds 0.1 s on a shared bus, which 1x2 all but hides."""

    def run(devices):
        return f"1x{devices}", 10, math.hypot(0.5, 0.1 * (devices - 1))

    imported([run(1), run(2)])
    (row,) = forecast("1x8")
    low, high = row["step_seconds_interval"]
    assert low < 0.5 < run(8)[2] < high
    assert row["narrowing_run"] == "--strategy ddp --topology 1x8"
    assert "too uncertain to plan by" in prose("forecast", "--topology=1x8")
    imported([run(1), run(2), run(8)])
    (row,) = forecast("1x8", "t")
    assert (row["step_seconds"], row["narrowing_run"]) == (pytest.approx(run(8)[2], rel=0.01), None)


@pytest.mark.parametrize(("topology", "needed"), [("250000x8", "7813x2"), ("1x4096", "1x512")])
def test_a_size_far_beyond_the_runs_is_not_forecast(topology, needed):
    imported([("1x1", 10, 0.3), ("1x2", 10, 0.3), ("2x2", 10, 0.5)])
    with pytest.raises(InputError, match=f"too far beyond .* a run at {needed}"):
        forecast(topology)
    assert "The fastest forecast is ddp at 4x2" in prose("forecast", f"--topology=4x2,{topology}")


@pytest.mark.parametrize("seed", range(30))
def test_any_runs_give_an_interval_that_the_named_run_narrows(seed):
    draw = random.Random(seed)
    compute, local, network = (draw.choice([0.01, 0.1, 1]) * draw.uniform(0.5, 2) for _ in range(3))

    def point(topology):
        parts = compute, local * (topology.per_node > 1), network * (topology.nodes > 1)
        seconds = math.hypot(*parts) * draw.uniform(0.97, 1.03)
        return Point(topology, 8, seconds, seconds if topology.devices == 1 else None)

    points = [point(Topology.parse(text)) for text in ("1x1", "1x2", "2x2")]
    asked = Topology(nodes=draw.choice([1, 2, 4, 32]), per_node=draw.choice([4, 8]))
    before = StepModel(points).predict(asked, 8)
    after = StepModel([*points, point(before.narrowing_run.topology)]).predict(asked, 8)
    assert 0 < before.interval[0] < before.seconds < before.interval[1]
    assert after.interval[1] / after.interval[0] < before.interval[1] / before.interval[0]


def test_one_node_does_not_predict_several():
    imported([("1x1", 10, 0.3), ("1x2", 10, 0.32)])
    advice = "Run it with --strategy ddp --topology 2x4"
    with pytest.raises(InputError, match=advice):
        forecast("4x4")
    run = cli("forecast", "--topology=1x4,4x4", "--format=json")
    assert [row["topology"] for row in json.loads(run.stdout)] == ["1x4"]
    assert advice in run.stderr
    assert advice in prose("forecast", "--topology=1x4,4x4")


def test_strong_scaling_ends_where_the_network_outlasts_the_compute():
    times = [("1x1", 1.0), ("1x2", 0.5), ("2x2", math.hypot(0.25, 0.1))]
    imported([(topology, 1024, seconds) for topology, seconds in times], "global_batch")
    (row,) = forecast("4x2")
    assert row["compute_seconds"] == pytest.approx(0.125)
    assert row["useful_up_to"] == "8x2"
    with pytest.raises(InputError, match="1024 does not divide into 6 parts"):
        forecast("3x2")


def test_measured_links_and_bytes_let_one_node_predict_several():
    """A gigabyte of gradients goes twice around a ring that carries a gigabyte a second."""
    sizes = {8: 1e-9, 10**9: 1.0}
    transfers = [
        Transfer(collective="all-reduce", ranks=2, size_bytes=n, seconds=s)
        for n, s in sizes.items()
    ]
    link = CheckResult(part="between", device="cpu", host="a", transfers=transfers)
    save("links", unmeasured=[link])
    save("one", timed("single", "1x1", 1, case=WEAK), gradient_bytes=10**9)
    (row,) = forecast("4x1")
    assert (row["strategy"], row["step_seconds"]) == ("ddp", pytest.approx(1.5, rel=0.001))
    assert "bandwidth" in row["rests_on"]


def test_a_case_that_is_not_verified_predicts_nothing():
    unsure = {"verification": Verification(verdict="not verified", reason="why"), "case": WEAK}
    exact = timed("single", "1x1", 8, case=WEAK), timed("ddp", "2x1", 5, case=WEAK)
    save("run", *exact, timed("fsdp", "2x1", 1, **unsure))
    (row,) = forecast("4x1")
    assert (row["strategy"], row["cost_of"]) == ("ddp", "the whole recipe")
    assert row["seconds"] == pytest.approx(3 * 25 * row["step_seconds"])
    assert "Not ranked: fsdp at 2x1" in prose("forecast", "--topology=4x1")


def test_a_report_keeps_forecasts_apart_from_measurements():
    imported([("1x1", 10, 0.3), ("1x2", 10, 0.3), ("2x2", 10, 0.5)])
    report = prose("report", "--forecast=8x2", "--plots=plots")
    assert "The fastest is ddp at 2x2" in report
    assert "The fastest forecast is ddp at 8x2" in report
    assert "its 80% interval" in Path("plots/01-throughput.svg").read_text()
    with pytest.raises(InputError, match="measurements alone"):
        cli("report", "--forecast=8x2", "--format=csv")


@pytest.mark.parametrize("seed", range(20))
def test_it_recovers_a_ring_that_it_was_not_told_of(seed):
    draw = random.Random(seed)
    fixed, each, network = (draw.uniform(0.01, 1) for _ in range(3))

    def point(nodes, batch):
        compute, ring = fixed + each * batch, network * (nodes - 1) / nodes
        alone = compute if nodes == 1 else None
        return Point(Topology(nodes=nodes, per_node=1), batch, math.hypot(compute, ring), alone)

    model = StepModel([point(nodes, batch) for nodes in (1, 2) for batch in (1, 4)], is_ring=True)
    true = point(draw.randint(3, 6), draw.uniform(1, 8))
    found = model.predict(true.topology, true.batch)
    assert found.seconds == pytest.approx(true.seconds, rel=0.05)


def test_on_published_step_times():
    header, *lines = reference_data("scaling/t4-step-times.csv").read_text().splitlines()
    rows = {
        (m, f"{n}x{d}", int(b)): float(t) for m, _, _, n, d, b, t in (x.split(",") for x in lines)
    }
    known = [line for line in lines if set(line.split(",")[3:5]) <= {"1", "2"}]
    Path("t.csv").write_text("\n".join([header, *known]))
    cli("import", "t.csv", "--name=t")
    found = {(r["model"], r["topology"], r["batch"]): r for r in forecast("2x4,4x4,8x4")}
    pairs = [(rows[key], row) for key, row in found.items() if key in rows]
    assert len(pairs) == 83
    assert median(abs(row["step_seconds"] / true - 1) for true, row in pairs) < 0.12
    ends = [(true, *row["step_seconds_interval"]) for true, row in pairs]
    assert fmean(low <= true <= high for true, low, high in ends) >= 0.8
    assert max(high / low for _, low, high in ends) < 1.8
