"""The report's advice: which strategy, topology and batch to use, and how to set that up."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from epochbench import text
from epochbench.report import findings, tables
from epochbench.report.analysis import costs
from epochbench.report.analysis.prices import Prices
from epochbench.report.analysis.scaling import Cell, Section
from epochbench.report.blocks import Block, Code, Heading, Note, Points, Table
from epochbench.results.fingerprint import Fingerprint

_TIGHT_HEADROOM = 0.1
_FEW_STEPS = 10
_NOTABLY_HIGHER_LOSS = 0.1  # of the lowest
_GIVEN = (
    "make_model(), make_optimizer(weights), dataset, epochs, and a loss(model, batch) that "
    "returns a tensor"
)


def blocks(sections: Sequence[Section], prices: Prices) -> Iterator[Block]:
    """Advice for each model, data set and hardware, over all batches and ways of running it."""
    groups = _by_task(sections)
    for task, group in groups.items():
        # A batch that fitted nowhere has no hardware, data or fingerprint in its record.
        unmeasured_task = task._replace(hardware=None, data=None, fingerprint=None)
        unmeasured = groups.get(unmeasured_task, []) if task.data else []
        cells = [cell for section in (*group, *unmeasured) for cell in section.cells]
        too_large = [cell for cell in cells if cell.record.status == "oom"]
        valid = [cell for section in group for cell in section.valid]
        if any(section.ranked for section in group) and len(valid) + len(too_large) > 1:
            yield from _advice(valid, too_large, prices, is_of_one_section=len(group) == 1)


class _Task(NamedTuple):
    """What the cases that one piece of advice chooses between have in common."""

    settings: tuple[object, ...]
    hardware: str | None
    data: str | None
    fingerprint: Fingerprint | None


def _by_task(sections: Sequence[Section]) -> dict[_Task, list[Section]]:
    """A section with no fingerprint joins the first that has one and is otherwise alike."""
    groups: dict[_Task, list[Section]] = {}
    first_fingerprints: dict[_Task, Fingerprint] = {}
    for section in sorted(sections, key=lambda section: not section.fingerprint):
        record = section.record
        if record.imported or record.script:
            continue
        settings = record.model, record.preset, record.precision, record.memory_limit, record.device
        task = _Task(settings, record.hardware, record.data, fingerprint=None)
        if section.fingerprint:
            first_fingerprints.setdefault(task, section.fingerprint)
        fingerprint = section.fingerprint or first_fingerprints.get(task)
        groups.setdefault(task._replace(fingerprint=fingerprint), []).append(section)
    return groups


def _advice(
    timed: Sequence[Cell], too_large: Sequence[Cell], prices: Prices, *, is_of_one_section: bool
) -> Iterator[Block]:
    """If all cases are of one section, that section's findings are not repeated."""
    cells = [cell for cell in timed if not cell.record.caveat]
    record = max(
        (cell.record for cell in cells),
        key=lambda record: (record.recipe_samples or 0, costs.Training.of(record).samples),
    )
    training = costs.Training.of(record)
    price = prices.get(record.hardware or "")
    goals: dict[str, tuple[Callable[[Cell], float | None], Callable[[float], str]]] = {
        "least time": (training.seconds, text.duration),
        "fewest device-hours": (training.device_hours, lambda hours: findings.spent(hours, price)),
        "least energy": (training.energy_wh, "{:.3g} Wh".format),
    }
    within = f", within {text.size(record.memory_limit)} a device" if record.memory_limit else ""
    yield Heading(f"Recommendation for {record.model} on {record.hardware}{within}")
    yield Note(
        f"In {record.precision}, from {text.count(len(cells), 'timed case')}, each scaled "
        f"to {training.name} ({training.samples:,.0f} samples)."
    )
    rows = []
    points = []
    winners: list[Cell] = []
    for goal, (cost, show) in goals.items():
        spent = costs.known(cells, cost)
        if len(spent) < len(cells):
            points.append(f"No advice on the {goal}: it was not measured in every case.")
            continue
        best, tied, too_noisy = costs.rank(spent)
        roomy = [cell for cell in tied if not _is_tight(cell)]
        if _is_tight(best) and roomy:
            safer = min(roomy, key=spent.__getitem__)
            tied = [best, *(cell for cell in tied if cell is not safer)]
            best = safer
        if best not in winners:
            winners.append(best)
        where = best.strategy, str(best.record.topology), _batch(best)
        rows.append([goal, *where, show(spent[best]), _headroom(best), tables.verdict(best)])
        if goal == "least time" and is_of_one_section:
            continue
        rivals = {
            f"Tied for the {goal}, within the noise": tied,
            f"Too noisy to rule out for the {goal}": too_noisy,
        }
        for label, close in rivals.items():
            # The same choice may have run for other epochs or steps too.
            others = [cell for cell in close if _name(cell) != _name(best)]
            if others:
                points.append(f"{label}: {_names(others)}.")
    header = ["for the", "strategy", "topology", "batch", "cost", "memory headroom", ""]
    caption = f"The best measured case of {record.model} for each goal, over {training.name}."
    yield Table(header, rows, 4, caption)
    if not is_of_one_section:
        points = [*findings.doubts(cells), *points, *findings.left_out(timed)]
    yield Points([*points, *_cautions(winners, cells, too_large)])
    for winner in winners:
        yield from _setup(winner)


def _cautions(
    winners: Sequence[Cell], cells: Sequence[Cell], too_large: Sequence[Cell]
) -> Iterator[str]:
    if too_large:
        yield f"Out of memory: {_names(too_large)}."
    for cell in winners:
        drawbacks = "; ".join(_drawbacks(cell, cells))
        if drawbacks:
            yield f"{_name(cell)}: {drawbacks}."
    yield (
        "These costs are for equal samples. A larger global batch makes fewer updates, which can "
        "change convergence."
    )


def _drawbacks(cell: Cell, cells: Sequence[Cell]) -> Iterator[str]:
    record = cell.record
    if _is_tight(cell):
        yield "it is near the limit of memory, so longer samples may not fit"
    if record.steps_per_epoch and record.steps_per_epoch < _FEW_STEPS:
        yield f"it was timed on only {text.count(record.steps_per_epoch, 'step')} an epoch"
    losses = {
        other: other.record.final_loss
        for other in cells
        if (other.record.epochs, other.record.steps) == (record.epochs, record.steps)
        and other.record.final_loss is not None
    }
    if cell in losses:
        best = min(losses, key=losses.__getitem__)
        if losses[cell] - losses[best] > _NOTABLY_HIGHER_LOSS * abs(losses[best]):
            yield (
                f"it ended at a loss of {losses[cell]:.3g}, where {_name(best)} reached "
                f"{losses[best]:.3g}"
            )


def _is_tight(cell: Cell) -> bool:
    room = _room(cell)
    return room is not None and room.share < _TIGHT_HEADROOM


def _setup(cell: Cell) -> Iterator[Block]:
    record = cell.record
    if record.setup_code:
        yield Note(f"To set up {_name(cell)}, given {_GIVEN}:")
        yield Code(record.setup_code.splitlines())


def _name(cell: Cell) -> str:
    return f"{cell.name} with batch {_batch(cell)}"


def _names(cells: Sequence[Cell]) -> str:
    return "; ".join(dict.fromkeys(map(_name, cells)))


def _batch(cell: Cell) -> str:
    """Such as "32 a device (64 in all)", followed by the settings of how a step is taken."""
    record = cell.record
    if not record.global_batch:
        return "max" if record.largest_batch else "unknown"
    dp_size = cell.devices // record.ranks_per_batch
    size = f"{record.global_batch / dp_size:.10g}"
    if dp_size > 1:
        holder = "group" if record.ranks_per_batch > 1 else "device"
        size += f" a {holder} ({record.global_batch} in all)"
    method = (phrase for name, phrase in record.phrases("method").items() if name != "memory_limit")
    winner = record.search and record.search.winner
    return ", ".join([size, *method]) + (f", as {winner.name}" if winner else "")


def _headroom(cell: Cell) -> str:
    room = _room(cell)
    return f"{text.size(room.size_bytes)} ({room.share:.0%})" if room else "unknown"


class _Room(NamedTuple):
    size_bytes: int
    share: float  # of the device's memory


def _room(cell: Cell) -> _Room | None:
    record = cell.record
    if record.peak_memory_bytes is None or record.memory_capacity_bytes is None:
        return None
    room = record.memory_headroom_bytes
    if room is None:  # not every saved run has it
        room = record.memory_capacity_bytes - record.peak_memory_bytes
    return _Room(room, room / record.memory_capacity_bytes)
