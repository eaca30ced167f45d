"""Which cases the noise cannot tell from the best one."""

from collections.abc import Mapping
from typing import NamedTuple

from epochbench.analysis.scaling import Cell, speedup_interval

_ALWAYS_A_TIE = 1.02
_NEVER_A_TIE = 1.25  # the interval of two or three times is wide enough to tie anything


class Ranking(NamedTuple):
    best: Cell
    tied: list[Cell]
    too_noisy: list[Cell]  # far behind, and yet within the noise


def rank(costs: Mapping[Cell, float]) -> Ranking:
    """Each cost is taken to be as noisy as its case's time."""
    best = min(costs, key=costs.__getitem__)
    ranking = Ranking(best, [], [])
    for cell in (cell for cell in costs if cell is not best):
        interval = speedup_interval(best.row, cell.row)
        noise = (interval[1] / interval[0]) ** 0.5 if interval else 1
        if costs[cell] <= costs[best] * max(noise, _ALWAYS_A_TIE):
            is_near = costs[cell] <= costs[best] * _NEVER_A_TIE
            (ranking.tied if is_near else ranking.too_noisy).append(cell)
    return ranking
