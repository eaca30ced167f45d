"""A few sentences on a section, each derived from its figures."""

import itertools
from collections.abc import Callable, Iterator, Sequence

from epochbench import text
from epochbench.report import tables
from epochbench.report.analysis import costs, scaling
from epochbench.report.analysis.prices import Price
from epochbench.report.analysis.scaling import UNRANKED, Cell, Section
from epochbench.results.speedup import speedup

_NOTABLE_LOSS = 0.9  # of efficiency
DOUBTS = {
    "disturbed": "slowed by other load. Repeat them on a quiet machine",
    "oversubscribed": "oversubscribed (more threads than cores), so they do not show scaling",
}


def answer(section: Section, price: Price | None) -> str | None:
    if not (cells := section.ranked):
        return None
    training = costs.Training.of(section.record)
    fastest, *close = costs.rank({cell: training.seconds(cell) for cell in cells})
    cheapest = min(cells, key=training.device_hours)
    time = f"{text.duration(training.seconds(fastest))} for {training.name}"
    cost = spent(training.device_hours(cheapest), price)
    if len(cells) == 1:
        return f"{fastest.name} takes {time}: {cost}."
    if (baseline := fastest.baseline) and baseline is not fastest:
        time += f", {text.speedup(fastest.record.speedup)} times as fast as {baseline.name}"
    narrowly = ", though not beyond the noise" * any(close)
    cheap = "It is also the cheapest" if cheapest is fastest else f"The cheapest is {cheapest.name}"
    return f"The fastest is {fastest.name}{narrowly}: {time}. {cheap}: {cost}."


def spent(device_hours: float, price: Price | None) -> str:
    money = f", costing {price.show(device_hours)}" if price else ""
    return text.device_time(device_hours) + money


def findings(section: Section) -> list[str]:
    if len(cells := section.ranked) < 2:
        return []
    training = costs.Training.of(section.record)
    is_advised = not (section.record.imported or section.record.script)
    energy = _least(cells, "Least energy", training.energy_wh, "{:.3g} Wh".format)
    return [
        *doubts(cells),
        _noise(costs.rank({cell: training.seconds(cell) for cell in cells}), cells),
        *_least(cells, "Lowest memory", lambda c: c.record.peak_memory_bytes, text.size),
        *(() if is_advised else energy),  # the recommendation says it
        *_scaling(cells),
        *_amdahl(cells),
        *_lost_efficiency(cells),
    ]


def doubts(cells: Sequence[Cell]) -> Iterator[str]:
    """What a reader must know before drawing conclusions from these times."""
    for mark, meaning in DOUBTS.items():
        if marked := sum(getattr(cell.record, mark) for cell in cells):
            yield f"Caution: {marked} of these {len(cells)} cases were {meaning}."


def with_doubts(entry: str, cell: Cell) -> str:
    return ", ".join([entry, *(mark for mark in cell.marks if mark in (*DOUBTS, *UNRANKED))])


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
    basis = "seeds" if ranking.best.seeds else "repeats"
    if any(cell.record.repeats < 2 for cell in cells):
        basis = "epochs, which is too small; use --repeats"
    close = {
        "Tied with the fastest, within the noise": ranking.tied,
        "Slower, but too noisy to rule out": ranking.too_noisy,
    }
    verdicts = [
        f"{how}: {', '.join(c.name for c in found)}" for how, found in close.items() if found
    ]
    verdict = ". ".join(verdicts) or "The fastest leads by more than the noise"
    return f"{verdict} (by the spread between {basis})."


def _amdahl(cells: Sequence[Cell]) -> Iterator[str]:
    cell = max(cells, key=lambda cell: (cell.devices, cell.record.speedup or 0))
    if 0 < (fraction := cell.serial_fraction or 0) < 1:
        yield (
            f"With the serial fraction of {cell.name} (Karp-Flatt), Amdahl's law limits the "
            f"speedup to {text.figure(1 / fraction)}."
        )


def _scaling(cells: Sequence[Cell]) -> Iterator[str]:
    stops, largest = [], 0
    for strategy, ladder in scaling.best_at_each_size(cells).items():
        rows = [cell.record for cell in ladder]
        if (baseline := ladder[0].baseline) and baseline.devices < ladder[0].devices:
            rows.insert(0, baseline.record)
        for smaller, larger in itertools.pairwise(rows):
            few, many = smaller.topology.devices, larger.topology.devices
            gain, largest = speedup(larger, smaller), max(largest, many)
            if gain - 1 < scaling.WORTHWHILE_GAIN * (many / few - 1):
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
    elif not record.imported:
        yield f"{opening}. Run with --profiling to see where the time goes."
