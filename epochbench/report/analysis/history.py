"""How the time of a case moved from run to run on one kind of hardware."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import median
from typing import NamedTuple

from epochbench.report.analysis import comparison
from epochbench.report.analysis.scaling import Cell, Section

_RUNS_THAT_SHOW_NOISE = 5
_USUAL_STEPS = 3  # two standard deviations of the difference between two runs


class Change(NamedTuple):
    cell: Cell
    ratio: float  # of its time to that of the run before
    beside: Sequence[str]  # what else changed


class History(NamedTuple):
    name: str
    cells: Sequence[Cell]  # oldest first
    changes: Sequence[Change]
    is_judged: bool  # whether anything shows its noise


def of(section: Section) -> list[History]:
    cases: defaultdict[str, list[Cell]] = defaultdict(list)
    has_seeds = len({cell.record.seed for cell in section.every_cell}) > 1
    for cell in section.every_cell:
        if cell.record.rounds and not cell.record.caveat:
            cases[cell.name + f", seed {cell.record.seed}" * has_seeds].append(cell)
    return [_history(name, cells) for name, cells in cases.items() if len(cells) > 1]


def _history(name: str, cells: Sequence[Cell]) -> History:
    times = {cell: cell.run.time for cell in cells if cell.run and cell.run.time}
    if len(times) == len(cells):
        cells = sorted(cells, key=times.__getitem__)
    is_long = len(cells) >= _RUNS_THAT_SHOW_NOISE
    is_judged = is_long or all(len(cell.record.times) > 1 for cell in cells)
    return History(name, cells, list(_changes(cells, is_long)), is_judged)


def _changes(cells: Sequence[Cell], is_long: bool) -> Iterator[Change]:
    """By `compare`'s rule. A machine varies more between runs than within one, so that counts."""
    pairs = list(itertools.pairwise(cells))
    steps = [comparison.time_ratio(old.record, new.record) for old, new in pairs]
    usual = math.exp(_USUAL_STEPS * median(abs(math.log(ratio)) for ratio, _ in steps))
    for (old, new), (ratio, interval) in zip(pairs, steps, strict=True):
        if is_long:
            low, high = interval or (ratio, ratio)
            interval = min(low, ratio / usual), max(high, ratio * usual)
        verdict = comparison.time_verdict(ratio, interval, comparison.USUAL_THRESHOLD)
        if verdict in ("slower", "faster") and old.run and new.run:
            beside = comparison.changes(old.run, new.run)
            if old.record.hosts != new.record.hosts:
                beside.append(f"it ran on {', '.join(new.record.hosts or '?')}")
            beside += ["other load disturbed a run"] * (
                old.record.disturbed or new.record.disturbed
            )
            yield Change(new, ratio, beside)
