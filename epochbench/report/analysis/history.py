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
_NOISE_IN_MEDIANS = 3  # two standard deviations of the difference between two runs


class Change(NamedTuple):
    cell: Cell
    ratio: float  # this run's time over the time of the run before
    other_changes: Sequence[str]


class History(NamedTuple):
    name: str
    cells: Sequence[Cell]  # oldest first
    changes: Sequence[Change]
    is_judged: bool  # whether there are enough times to estimate the noise


def of(section: Section) -> list[History]:
    cases: defaultdict[str, list[Cell]] = defaultdict(list)
    has_seeds = len({cell.record.seed for cell in section.every_cell}) > 1
    for cell in section.every_cell:
        if cell.record.rounds and not cell.record.caveat:
            name = f"{cell.name}, seed {cell.record.seed}" if has_seeds else cell.name
            cases[name].append(cell)
    return [_history(name, cells) for name, cells in cases.items() if len(cells) > 1]


def _history(name: str, cells: Sequence[Cell]) -> History:
    times = {cell: cell.run.time for cell in cells if cell.run and cell.run.time}
    if len(times) == len(cells):
        cells = sorted(cells, key=times.__getitem__)
    is_long = len(cells) >= _RUNS_THAT_SHOW_NOISE
    is_judged = is_long or all(len(cell.record.times) > 1 for cell in cells)
    return History(name, cells, list(_changes(cells, is_long)), is_judged)


def _changes(cells: Sequence[Cell], is_long: bool) -> Iterator[Change]:
    """By `compare`'s rule. A long history also shows the noise between runs, which is larger."""
    pairs = list(itertools.pairwise(cells))
    ratios = [comparison.time_ratio(old.record, new.record) for old, new in pairs]
    noise = math.exp(_NOISE_IN_MEDIANS * median(abs(math.log(ratio)) for ratio, _ in ratios))
    for (old, new), (ratio, interval) in zip(pairs, ratios, strict=True):
        if is_long:
            low, high = interval or (ratio, ratio)
            interval = min(low, ratio / noise), max(high, ratio * noise)
        verdict = comparison.time_verdict(ratio, interval, comparison.USUAL_THRESHOLD)
        if verdict in ("slower", "faster") and old.run and new.run:
            other_changes = comparison.changes(old.run, new.run)
            if old.record.hosts != new.record.hosts:
                other_changes.append(f"it ran on {', '.join(new.record.hosts or '?')}")
            if old.record.disturbed or new.record.disturbed:
                other_changes.append("other load disturbed a run")
            yield Change(new, ratio, other_changes)
