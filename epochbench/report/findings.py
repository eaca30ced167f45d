"""A few sentences on a section, each derived from its figures."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from epochbench import text
from epochbench.report import tables
from epochbench.report.analysis import costs, scaling
from epochbench.report.analysis.scaling import Cell, Section

# Scaling flattens where the added devices give less than this share of what they could.
_WORTHWHILE_GAIN = 0.25
_NOTABLE_LOSS = 0.9  # of efficiency
DOUBTS = {
    "disturbed": "slowed by other load. Repeat them on a quiet machine",
    "oversubscribed": "oversubscribed (more threads than cores), so they do not show scaling",
}


def findings(section: Section) -> list[str]:
    cells = section.ranked
    if len(cells) < 2:
        return []
    ranking = costs.rank({cell: costs.epoch_seconds(cell, cells[0]) for cell in cells})
    fastest = ranking.best
    hours, energy = (partial(cost, like=fastest) for cost in (costs.device_hours, costs.energy_wh))
    return [
        *doubts(cells),
        f"Fastest: {fastest.name}, at {text.duration(fastest.record.epoch_seconds or 0)} an epoch.",
        _noise(ranking, cells),
        *_least(cells, "Lowest memory", lambda c: c.record.peak_memory_bytes, text.size),
        *_least(cells, "Least device time", hours, lambda h: f"{text.device_time(h)} an epoch"),
        *_least(cells, "Least energy", energy, "{:.3g} Wh".format),
        *_scaling(cells),
        *_lost_efficiency(cells),
        *left_out(section.valid),
    ]


def doubts(cells: Sequence[Cell]) -> Iterator[str]:
    """What a reader must know before drawing conclusions from these times."""
    for mark, meaning in DOUBTS.items():
        if marked := sum(getattr(cell.record, mark) for cell in cells):
            yield f"Caution: {marked} of these {len(cells)} cases were {meaning}."


def left_out(cells: Sequence[Cell]) -> Iterator[str]:
    caveats = ((cell.name, cell.record.caveat) for cell in cells if cell.record.caveat)
    for caveat, names in tables.grouped(caveats).items():
        yield f"Not ranked: {', '.join(names)} ({caveat.rstrip('.')})."


def _least(
    cells: Sequence[Cell],
    title: str,
    value: Callable[[Cell], float | None],
    show: Callable[[float], str],
) -> Iterator[str]:
    known = {cell: found for cell in cells if (found := value(cell)) is not None}
    if len(known) > 1:
        best = min(known, key=known.__getitem__)
        yield f"{title}: {best.name}, with {show(known[best])}."


def _noise(ranking: costs.Ranking, cells: Sequence[Cell]) -> str:
    if any(len(cell.record.times) < 2 for cell in cells):
        return "These figures have no spread, so a small difference may be noise."
    basis = "repeats"
    if any(cell.record.repeats < 2 for cell in cells):
        basis = "epochs, which is too small; use --repeats"
    tied, verdicts = ", ".join(cell.name for cell in ranking.tied), []
    if tied:
        verdicts.append(f"Tied with it, within the noise: {tied}")
    if ranking.too_noisy:
        verdicts.append(f"Too noisy to rule out: {text.count(ranking.too_noisy, 'slower case')}")
    verdict = ". ".join(verdicts) or "Its lead is larger than the noise"
    return f"{verdict} (by the spread between {basis})."


def _scaling(cells: Sequence[Cell]) -> Iterator[str]:
    stops, largest = [], 0
    for strategy, ladder in scaling.best_at_each_size(cells).items():
        rows = [cell.record for cell in ladder]
        if (baseline := ladder[0].baseline) and baseline.devices < ladder[0].devices:
            rows.insert(0, baseline.record)
        for smaller, larger in itertools.pairwise(rows):
            few, many = smaller.topology.devices, larger.topology.devices
            gain, largest = scaling.speedup(larger, smaller), max(largest, many)
            if gain - 1 < _WORTHWHILE_GAIN * (many / few - 1):
                stops.append(f"{strategy} from {few} to {many} devices ({gain:.2f} times as fast)")
                break
    if stops:
        yield f"Scaling flattens for {', '.join(stops)}."
    elif largest:
        yield f"More devices help at every size, up to {largest}."


def _lost_efficiency(cells: Sequence[Cell]) -> Iterator[str]:
    if not (lossy := [cell for cell in cells if 0 < (cell.record.efficiency or 0) < _NOTABLE_LOSS]):
        return
    # The best of the largest runs is the one that a reader is likeliest to use.
    cell = max(
        lossy, key=lambda c: (c.record.breakdown is not None, c.devices, c.record.efficiency)
    )
    record = cell.record
    opening = f"Efficiency is {cell.record.efficiency:.0%} for {cell.name}"
    if record.oversubscribed:
        yield f"{opening}, which has more threads than cores."
    elif parts := record.breakdown:
        losses = {
            "exposed communication": parts.exposed_communication_us,
            "waiting for data": parts.data_us,
            "overhead between operators": max(0, parts.idle_us - parts.data_us),
        }
        shares = sorted(losses.items(), key=lambda loss: -loss[1])
        listed = ", ".join(f"{us / parts.span_us:.0%} on {name}" for name, us in shares)
        yield f"{opening}. Its profiled steps spend {listed}."
    else:
        yield f"{opening}. Run with --profiling to see where the time goes."
