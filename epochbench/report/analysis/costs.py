"""What each case would spend on the whole recipe, and which of them spends least."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from epochbench import text
from epochbench.report.analysis.scaling import Cell
from epochbench.results.case_record import CaseRecord
from epochbench.results.speedup import speedup_interval

# As ratios of a cost to the lowest cost.
_ALWAYS_A_TIE = 1.02
_NEVER_A_TIE = 1.25  # the interval of two or three times is wide enough to tie anything


class Training(NamedTuple):
    """The amount of training that costs are given for."""

    samples: float  # or epochs, where a table gives no samples
    name: str

    @classmethod
    def of(cls, record: CaseRecord) -> "Training":
        if record.times_tokens:
            return cls(1e9, "a billion tokens")
        if record.recipe_samples:
            return cls(record.recipe_samples, "the whole recipe")
        if record.projected_total_seconds:
            return cls(
                record.projected_total_seconds * _samples_per_second(record), "the whole recipe"
            )
        if record.epochs and "recipe_samples" not in record.null_reasons:
            samples = record.samples_offered or record.samples_per_epoch or 1
            return cls(record.epochs * samples, text.count(record.epochs, "epoch"))
        return cls(1e6, "a million samples") if record.samples_per_epoch else cls(1, "an epoch")

    def seconds(self, cell: Cell) -> float:
        return self.samples / _samples_per_second(cell.record)

    def device_hours(self, cell: Cell) -> float:
        return cell.devices * self.seconds(cell) / 3600

    def energy_wh(self, cell: Cell) -> float | None:
        energy = cell.record.energy_wh
        seconds = cell.record.total_seconds
        return energy / seconds * self.seconds(cell) if energy is not None and seconds else None


def _samples_per_second(record: CaseRecord) -> float:
    assert record.epoch_seconds
    return (record.samples_per_epoch or 1) / record.epoch_seconds


def known(cells: Iterable[Cell], cost: Callable[[Cell], float | None]) -> dict[Cell, float]:
    """The cost of each cell for which it was measured."""
    costs = {cell: cost(cell) for cell in cells}
    return {cell: value for cell, value in costs.items() if value is not None}


class Ranking(NamedTuple):
    best: Cell
    tied: list[Cell]
    too_noisy: list[Cell]  # far behind, and yet within the noise


def rank(costs: Mapping[Cell, float]) -> Ranking:
    """Each cost is taken to be as noisy as its case's time."""
    best = min(costs, key=costs.__getitem__)
    within_noise = []
    for cell in costs:
        if cell is best:
            continue
        interval = speedup_interval(best.record, cell.record)
        noise = (interval[1] / interval[0]) ** 0.5 if interval else 1
        if costs[cell] <= costs[best] * max(noise, _ALWAYS_A_TIE):
            within_noise.append(cell)
    tied = [cell for cell in within_noise if costs[cell] <= costs[best] * _NEVER_A_TIE]
    return Ranking(best, tied, [cell for cell in within_noise if cell not in tied])
