"""The report's advice: which strategy, topology and batch to use, and how to set that up."""

from collections.abc import Callable, Iterator, Sequence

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
    """One for each model, data set and hardware, over all batches and ways of running it."""
    choices: dict[tuple[object, ...], list[Section]] = {}
    known: dict[tuple[object, ...], Fingerprint] = {}
    for section in sorted(sections, key=lambda section: not section.fingerprint):
        record = section.record
        if not (record.imported or record.script):
            task = record.model, record.preset, record.precision, record.memory_limit, record.device
            key = *task, record.hardware, record.data
            if section.fingerprint:
                known.setdefault(key, section.fingerprint)
            choices.setdefault((*key, section.fingerprint or known.get(key)), []).append(section)
    for (*what, _, data, _), found in choices.items():
        # A batch that fitted nowhere has no hardware or data to its name.
        unmeasured = choices.get((*what, None, None, None), []) if data else []
        cells = [cell for section in (*found, *unmeasured) for cell in section.cells]
        too_large = [cell for cell in cells if cell.record.status == "oom"]
        valid = [cell for section in found for cell in section.valid]
        if any(section.ranked for section in found) and len(valid) + len(too_large) > 1:
            yield from _advice(valid, too_large, prices, is_of_one_section=len(found) == 1)


def _advice(
    timed: Sequence[Cell], too_large: Sequence[Cell], prices: Prices, *, is_of_one_section: bool
) -> Iterator[Block]:
    """What one section has said of its own cases is not said again."""
    cells = [cell for cell in timed if not cell.record.caveat]
    record = max(
        (cell.record for cell in cells),
        key=lambda record: (record.recipe_samples or 0, costs.Training.of(record).samples),
    )
    training, price = costs.Training.of(record), prices.get(record.hardware or "")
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
    rows, points = [], []
    winners: list[Cell] = []
    for goal, (cost, show) in goals.items():
        spent = {cell: found for cell in cells if (found := cost(cell)) is not None}
        if len(spent) < len(cells):
            points.append(f"No advice on the {goal}: it was not measured in every case.")
            continue
        best, tied, too_noisy = costs.rank(spent)
        if _is_tight(best) and (roomy := [cell for cell in tied if not _is_tight(cell)]):
            safer = min(roomy, key=spent.__getitem__)
            best, tied = safer, [best, *(cell for cell in tied if cell is not safer)]
        if best not in winners:
            winners.append(best)
        where = best.strategy, str(best.record.topology), _batch(best)
        rows.append([goal, *where, show(spent[best]), _headroom(best), tables.verdict(best)])
        if goal == "least time" and is_of_one_section:
            continue
        close = {f"Tied for the {goal}, within the noise": tied}
        close[f"Too noisy to rule out for the {goal}"] = too_noisy
        for how, near in close.items():
            # The same choice may have run for other epochs or steps too.
            if others := [cell for cell in near if _name(cell) != _name(best)]:
                points.append(f"{how}: {_names(others)}.")
    header = ["for the", "strategy", "topology", "batch", "cost", "memory headroom", ""]
    yield Table(header, rows, text_columns=4)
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
        if drawbacks := "; ".join(_drawbacks(cell, cells)):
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
    return room is not None and room[1] < _TIGHT_HEADROOM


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
    """For each device, and then how a step is taken."""
    record = cell.record
    if not record.global_batch:
        return "max" if record.largest_batch else "unknown"
    shares = cell.devices // record.ranks_per_batch
    sharer = "group" if record.ranks_per_batch > 1 else "device"
    each = record.global_batch / shares
    size = f"{each:.10g}" + f" a {sharer} ({record.global_batch} in all)" * (shares > 1)
    method = (phrase for name, phrase in record.phrases("method").items() if name != "memory_limit")
    return ", ".join([size, *method])


def _headroom(cell: Cell) -> str:
    room = _room(cell)
    return f"{text.size(room[0])} ({room[1]:.0%})" if room else "unknown"


def _room(cell: Cell) -> tuple[int, float] | None:
    """The headroom, in bytes and as a share of the device's memory."""
    record = cell.record
    if record.peak_memory_bytes is None or record.memory_capacity_bytes is None:
        return None
    room = record.memory_headroom_bytes
    if room is None:  # not every saved run has it
        room = record.memory_capacity_bytes - record.peak_memory_bytes
    return room, room / record.memory_capacity_bytes
