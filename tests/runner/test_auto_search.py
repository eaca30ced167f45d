"""The search of --strategy auto, driven by tables."""

import itertools
import os
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.written import make_case

from epochbench.plan.choice import Choice
from epochbench.runner.auto import search
from epochbench.runner.auto.candidates import pass_counts
from epochbench.runner.auto.search import Candidate, Outcome, Request, Trait

ENGINES = {"ddp": (1, 1), "zero": (0.9, 0.6), "fsdp": (0.8, 0.3)}  # speed, and memory


def grid(memory=0.1):
    return [
        Candidate(
            f"{engine} {passes}",
            {"engine": Trait(engine, 0.5), "passes": Trait(passes)},
            ENGINES[engine][0] / passes**0.1,
            memory * (ENGINES[engine][1] + 1 / passes),
        )
        for engine, passes in itertools.product(ENGINES, (1, 2, 4, 8, 16, 32))
    ]


def run(candidates, outcome_of, budget=16):
    by_name, outcomes = {candidate.name: candidate for candidate in candidates}, []
    while request := search.next_trial(candidates, outcomes, budget):
        outcomes.append(replace(outcome_of(by_name[request.name]), is_long=request.is_long))
    return outcomes


def ok(name, speed, memory=None, is_long=False):
    return Outcome(name, "ok", speed, memory, is_long)


def test_it_finds_an_engine_that_the_estimates_rank_last():
    def measure(one):
        return ok(one.name, 100 * one.speed * (2 if "fsdp" in one.name else 1))

    outcomes = run(grid(), measure, budget=8)
    assert outcomes[0].name == "ddp 1"
    assert search.winner(outcomes) == "fsdp 1"


def test_it_learns_that_the_forecast_of_memory_is_too_low():
    def measure(one):
        memory = 3 * one.memory_share
        return ok(one.name, one.speed, memory) if memory <= 1 else Outcome(one.name, "oom")

    assert search.winner(run(grid(memory=0.55), measure, budget=12)) == "fsdp 4"


def test_an_engine_that_always_crashes_does_not_use_up_the_trials():
    def measure(one):
        return Outcome(one.name, "failed") if "ddp" in one.name else ok(one.name, one.speed)

    outcomes = run(grid(), measure, budget=6)
    assert search.winner(outcomes) == "zero 1"
    assert sum(outcome.status == "failed" for outcome in outcomes) <= 2


def test_what_is_far_from_fitting_is_never_tried_unless_all_is():
    candidates = grid(memory=1.4)
    tried = {outcome.name for outcome in run(candidates, lambda one: Outcome(one.name, "oom"), 99)}
    assert tried == {one.name for one in candidates if one.memory_share <= 1.5}
    assert run(grid(memory=100), lambda one: Outcome(one.name, "oom")) == [
        Outcome("fsdp 32", "oom")
    ]


def test_the_plain_candidate_is_tried_first():
    candidates = [replace(one, is_plain=one.name == "fsdp 8") for one in grid()]
    assert search.next_trial(candidates, [], 5) == Request("fsdp 8")


def test_close_rivals_get_long_trials_and_those_decide():
    candidates = [one for one in grid() if one.name.endswith(" 1")]
    outcomes = [ok("ddp 1", 100), ok("zero 1", 95), ok("fsdp 1", 50)]
    for name, speed in ("ddp 1", 90), ("zero 1", 96):
        assert search.next_trial(candidates, outcomes, 16) == Request(name, is_long=True)
        outcomes.append(ok(name, speed, is_long=True))
    assert search.next_trial(candidates, outcomes, 16) is None
    assert search.winner(outcomes) == "zero 1"


@pytest.mark.parametrize(("plain_speed", "is_repeated"), [(70, True), (30, False)])
def test_a_gain_over_the_plain_candidate_is_measured_again(plain_speed, is_repeated):
    candidates = [replace(one, is_plain=one.name == "ddp 1") for one in grid()[:2]]
    outcomes = run(candidates, lambda one: ok(one.name, plain_speed if one.is_plain else 100))
    assert [outcome.name for outcome in outcomes[2:]] == ["ddp 2", "ddp 1"] * is_repeated


@pytest.mark.parametrize(
    ("speed", "memory", "winner"), [(99, 0.5, "lean"), (97, 0.5, "fast"), (99, 0.89, "fast")]
)
def test_a_tie_goes_to_notably_more_headroom(speed, memory, winner):
    assert search.winner([ok("fast", 100, 0.9), ok("lean", speed, memory)]) == winner


@settings(max_examples=20)
@given(st.lists(st.sampled_from([0, -1]) | st.floats(1e-3, 1e6), min_size=18, max_size=18),
       st.integers(1, 25))  # fmt: skip
def test_any_table_ends_within_the_budget_with_the_fastest_trial(speeds, budget):
    candidates = grid()
    table = {
        one.name: ok(one.name, speed) if speed > 0 else Outcome(one.name, ("oom", "failed")[speed])
        for one, speed in zip(candidates, speeds, strict=True)
    }
    outcomes = run(candidates, lambda one: table[one.name], budget)
    assert 1 <= len(outcomes) <= budget
    assert len({(outcome.name, outcome.is_long) for outcome in outcomes}) == len(outcomes)
    winner = search.winner(outcomes)
    assert (table[winner].speed if winner else 0) == max(outcome.speed for outcome in outcomes)


@given(st.integers(1, 100_000))
def test_the_numbers_of_passes_divide_the_batch_down_to_one_sample(samples):
    counts = pass_counts(samples)
    assert (counts[0], len(counts) < 30) == (1, True)
    assert samples // counts[-1] == 1
    assert not any(samples % count for count in counts)


@given(st.sampled_from(["global", "per-device"]), st.sampled_from([1, 2, 4]),
       st.none() | st.integers(4, 99), st.integers(256, 9999))  # fmt: skip
def test_a_choice_keeps_the_global_batch_and_the_steps(mode, tp_size, steps, samples):
    auto = make_case(strategy="auto", topology="2x2", batch_mode=mode, steps=steps)
    micro_batch = auto.micro_batch * tp_size // 2
    choice = Choice(strategy="fsdp_tp", micro_batch=micro_batch, grad_accum=2, tp_size=tp_size)
    case = choice.applied_to(auto)
    assert Choice.of(case) == choice
    assert case.global_batch == auto.global_batch
    assert case.steps_per_epoch(samples) == auto.steps_per_epoch(samples)


def test_on_the_h100_runs_it_reaches_what_random_trials_do_not(monkeypatch):
    folder = os.environ.get("EPOCHBENCH_REFERENCE_DATA")
    if not folder:
        pytest.skip("needs EPOCHBENCH_REFERENCE_DATA")
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    from perf import search_replay as perf

    tables = perf.read(Path(folder, "search/h100-layouts.csv"))
    shares = [
        perf.replay([perf.candidate(billions, layout) for layout in table], table, 16)[0]
        for (billions, _), table in tables.items()
    ]
    assert fmean(shares) >= 0.95
    assert fmean(perf.random_trials(table, 10) for table in tables.values()) < 0.8
