"""Finds a variable whose value on the ranks gives another step than one process's value does."""

import math
from dataclasses import dataclass

from epochbench.worker.verify.replay.moving.other_values import extrapolated, is_counter
from epochbench.worker.verify.replay.moving.trials import Trials
from epochbench.worker.verify.state import Variables, changed, only, values


@dataclass(frozen=True)
class Effect:
    name: str
    state: Variables  # the ranks', with which it shows
    reader_knows_the_ranks: bool = False


def find_effect(
    trials: Trials,
    start: Variables,
    expected: Variables,
    own: Variables,
    moved: list[str],
    to_the_end: float,
) -> Effect | None:
    """All variables are swapped at once, as a cache and its size only make sense together.

    Counters are also tried at values up to `to_the_end` times as far from their start.
    """
    try:
        is_now = trials.differ(expected, own)
    except Exception:  # what has a row for each sample of a rank's batch is that batch's own
        own = own | only(expected, [n for n in moved if _shapes(own, n) != _shapes(expected, n)])
        is_now = trials.may_differ(expected, own)
    if is_now:
        return _named(trials, expected, own)
    # A counter may act only later, as a threshold does, or let other variables act.
    counters = [n for n in moved if is_counter(own.get(n)) and is_counter(expected.get(n))]
    differing = [name for name in changed(expected, own) if name in counters]
    all_times = [to_the_end] if to_the_end > 1 else []
    at_the_end = extrapolated(start, expected, differing, to_the_end)
    if all_times and differing and trials.may_differ(expected, at_the_end):
        all_times = [to_the_end / 2**power for power in range(math.ceil(math.log2(to_the_end)))]
    for times in all_times:
        for names in dict.fromkeys(map(tuple, filter(None, [counters, differing]))):
            pair = [extrapolated(start, state, names, times) for state in (expected, own)]
            if trials.surely_differ(*pair):
                return _named(trials, *pair)
    return None


def _named(trials: Trials, expected: Variables, own: Variables) -> Effect:
    names = changed(expected, own)
    acting = (n for n in names if trials.surely_differ(expected, expected | only(own, [n])))
    return Effect(next(acting, names[0]), own, trials.reader_knows_the_ranks(expected, own))


def _shapes(state: Variables, name: str) -> list[object]:
    return [tensor.shape for tensor in values.tensors(state.get(name))]
