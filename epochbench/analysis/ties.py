"""Which cases the noise cannot tell from the best one."""

from collections.abc import Mapping
from typing import NamedTuple

from epochbench.analysis.scaling import Cell, speedup_interval

_ALWAYS_A_TIE = 1.02
_NEVER_A_TIE = 1.25  # the interval of two or three times is wide enough to tie anything


class Ranking(NamedTuple):
    best: Cell
    tied: list[Cell]
    too_noisy: int  # how many are far behind, and yet within the noise


def rank(costs: Mapping[Cell, float]) -> Ranking:
    """Each cost is taken to be as noisy as its case's time."""
    best = min(costs, key=costs.__getitem__)
    within_noise = []
    for cell in (cell for cell in costs if cell is not best):
        interval = speedup_interval(best.row, cell.row)
        noise = (interval[1] / interval[0]) ** 0.5 if interval else 1
        if costs[cell] <= costs[best] * max(noise, _ALWAYS_A_TIE):
            within_noise.append(cell)
    tied = [cell for cell in within_noise if costs[cell] <= costs[best] * _NEVER_A_TIE]
    return Ranking(best, tied, len(within_noise) - len(tied))
