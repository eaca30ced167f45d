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
    cells = section.ranked
    if not cells:
        return None
    training = costs.Training.of(section.record)
    fastest, tied, too_noisy = costs.rank({cell: training.seconds(cell) for cell in cells})
    cheapest = min(cells, key=training.device_hours)
    time = f"{text.duration(training.seconds(fastest))} for {training.name}"
    cost = spent(training.device_hours(cheapest), price)
    if len(cells) == 1:
        return f"{fastest.name} takes {time}: {cost}."
    baseline = fastest.baseline
    if baseline and baseline is not fastest:
        time += f", {text.speedup(fastest.record.speedup)} times as fast as {baseline.name}"
    narrowly = ", though not beyond the noise" if tied or too_noisy else ""
    cheap = "It is also the cheapest" if cheapest is fastest else f"The cheapest is {cheapest.name}"
    return f"The fastest is {fastest.name}{narrowly}: {time}. {cheap}: {cost}."


def spent(device_hours: float, price: Price | None) -> str:
    money = f", costing {price.show(device_hours)}" if price else ""
    return text.device_time(device_hours) + money


def findings(section: Section) -> list[str]:
    cells = section.ranked
    if len(cells) < 2:
        return []
    training = costs.Training.of(section.record)
    ranking = costs.rank({cell: training.seconds(cell) for cell in cells})
    sentences = [*doubts(cells), _noise(ranking, cells)]
    sentences += _least(
        cells, "Lowest memory", lambda cell: cell.record.peak_memory_bytes, text.size
    )
    if section.record.imported or section.record.script:  # others get this in the recommendation
        sentences += _least(cells, "Least energy", training.energy_wh, "{:.3g} Wh".format)
    return [*sentences, *_scaling(cells), *_amdahl(cells), *_lost_efficiency(cells)]


def doubts(cells: Sequence[Cell]) -> Iterator[str]:
    """What a reader must know before drawing conclusions from these times."""
    for mark, meaning in DOUBTS.items():
        marked = sum(getattr(cell.record, mark) for cell in cells)
        if marked:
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
    known = costs.known(cells, value)
    if len(known) > 1:
        best = min(known, key=known.__getitem__)
        yield f"{title}: {best.name}, with {show(known[best])}."


def _noise(ranking: costs.Ranking, cells: Sequence[Cell]) -> str:
    if any(len(cell.record.times) < 2 for cell in cells):
        return "These figures have no spread, so a small difference may be noise."
    basis = "seeds" if ranking.best.seeds else "repeats"
    if any(cell.record.repeats < 2 for cell in cells):
        basis = "epochs, which is too small; use --repeats"
    verdicts = []
    if ranking.tied:
        verdicts.append(f"Tied with the fastest, within the noise: {_names(ranking.tied)}")
    if ranking.too_noisy:
        verdicts.append(f"Slower, but too noisy to rule out: {_names(ranking.too_noisy)}")
    verdict = ". ".join(verdicts) or "The fastest leads by more than the noise"
    return f"{verdict} (by the spread between {basis})."


def _names(cells: Sequence[Cell]) -> str:
    return ", ".join(cell.name for cell in cells)


def _amdahl(cells: Sequence[Cell]) -> Iterator[str]:
    cell = max(cells, key=lambda cell: (cell.devices, cell.record.speedup or 0))
    fraction = cell.serial_fraction or 0
    if 0 < fraction < 1:
        yield (
            f"With the serial fraction of {cell.name} (Karp-Flatt), Amdahl's law limits the "
            f"speedup to {text.figure(1 / fraction)}."
        )


def _scaling(cells: Sequence[Cell]) -> Iterator[str]:
    stops = []
    largest = 0
    for strategy, ladder in scaling.best_at_each_size(cells).items():
        records = [cell.record for cell in ladder]
        baseline = ladder[0].baseline
        if baseline and baseline.devices < ladder[0].devices:
            records.insert(0, baseline.record)
        for smaller, larger in itertools.pairwise(records):
            few = smaller.topology.devices
            many = larger.topology.devices
            largest = max(largest, many)
            gain = speedup(larger, smaller)
            if gain - 1 < scaling.WORTHWHILE_GAIN * (many / few - 1):
                stops.append(f"{strategy} from {few} to {many} devices ({gain:.2f} times as fast)")
                break
    if stops:
        yield f"Scaling flattens for {', '.join(stops)}."
    elif largest:
        yield f"More devices help at every size, up to {largest}."


def _lost_efficiency(cells: Sequence[Cell]) -> Iterator[str]:
    lossy = [cell for cell in cells if 0 < (cell.record.efficiency or 0) < _NOTABLE_LOSS]
    if not lossy:
        return
    # A profiled run can say why. The best of the largest is the likeliest to be used.
    cell = max(
        lossy,
        key=lambda cell: (cell.record.breakdown is not None, cell.devices, cell.record.efficiency),
    )
    record = cell.record
    breakdown = record.breakdown
    opening = f"Efficiency is {record.efficiency:.0%} for {cell.name}"
    if record.oversubscribed:
        yield f"{opening}, which has more threads than cores."
    elif breakdown:
        lost_us = {
            "exposed communication": breakdown.exposed_communication_us,
            "waiting for data": breakdown.data_us,
            "overhead between operators": max(0, breakdown.idle_us - breakdown.data_us),
        }
        largest_first = sorted(lost_us.items(), key=lambda loss: -loss[1])
        listed = ", ".join(f"{us / breakdown.span_us:.0%} on {name}" for name, us in largest_first)
        yield f"{opening}. Its profiled steps spend {listed}."
    elif not record.imported:
        yield f"{opening}. Run with --profiling to see which operators take the time."
