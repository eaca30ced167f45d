"""The report's advice: which strategy, topology and batch to use, and how to set that up."""

from collections.abc import Callable, Iterator, Sequence

from epochbench import text
from epochbench.analysis import costs, ties
from epochbench.analysis.scaling import Cell, Section
from epochbench.report.blocks import Block, Code, Heading, Note, Points, Table

_TIGHT_HEADROOM = 0.1

Cost = Callable[[Cell, Cell], float | None]

_GOALS: dict[str, tuple[Cost, Callable[[float], str]]] = {
    "least time": (costs.epoch_seconds, lambda seconds: f"{text.duration(seconds)} an epoch"),
    "fewest device-hours": (costs.device_hours, "{:.3g} h an epoch".format),
    "least energy": (costs.energy_wh, "{:.3g} Wh in all".format),
}


def blocks(sections: Sequence[Section]) -> Iterator[Block]:
    """One for each model, data set and hardware, over all batches and ways of running it."""
    choices: dict[tuple[object, ...], list[Section]] = {}
    for section in sections:
        info = (section.valid or section.cells)[0].row.info
        if not info.imported:
            task = info.model, info.preset, info.precision, info.memory_limit, info.device
            choices.setdefault((*task, info.hardware, info.data), []).append(section)
    for key, found in choices.items():
        # A batch that fitted nowhere has no hardware or data to its name.
        unmeasured = choices.get((*key[:-2], None, None), []) if key[-1] else []
        cells = [cell for section in (*found, *unmeasured) for cell in section.cells]
        too_large = [cell for cell in cells if cell.row.info.status == "oom"]
        valid = [cell for section in found for cell in section.valid]
        if valid and len(valid) + len(too_large) > 1:
            yield from _advice(valid, too_large)


def _advice(cells: Sequence[Cell], too_large: Sequence[Cell]) -> Iterator[Block]:
    like = max(cells, key=lambda cell: cell.row.info.samples_per_epoch or 0)
    info = like.row.info
    within = f", within {text.size(info.memory_limit)} a device" if info.memory_limit else ""
    yield Heading(f"Recommendation for {info.model} on {info.hardware}{within}")
    yield Note(
        f"In {info.precision}, from {len(cells)} timed case{'s' * (len(cells) > 1)}, each scaled "
        f"to epochs of {info.samples_per_epoch or 0:,} samples."
    )
    rows, points = [], []
    winners: list[Cell] = []
    for goal, (cost, show) in _GOALS.items():
        spent = {cell: found for cell in cells if (found := cost(cell, like)) is not None}
        if len(spent) < len(cells):
            points.append(f"No advice on the {goal}: it was not measured in every case.")
            continue
        best, tied, too_noisy = ties.rank(spent)
        winners += [best] * (best not in winners)
        where = best.strategy, str(best.row.topology), _batch(best)
        rows.append([goal, *where, show(spent[best]), _headroom(best), ", ".join(best.marks)])
        if tied:
            points.append(f"Tied for the {goal}, within the noise: {_names(tied)}.")
        if too_noisy:
            points.append(f"Too noisy to rule out for the {goal}: {_names(too_noisy)}.")
    header = ["for the", "strategy", "topology", "batch", "cost", "memory headroom", ""]
    yield Table(header, rows, text_columns=4)
    yield Points([*points, *_cautions(winners, too_large)])
    for winner in winners:
        yield from _setup(winner)


def _cautions(winners: Sequence[Cell], too_large: Sequence[Cell]) -> Iterator[str]:
    if too_large:
        yield f"Out of memory: {_names(too_large)}."
    for cell in winners:
        peak, capacity = cell.row.info.peak_memory_bytes, cell.row.info.memory_capacity_bytes
        if peak and capacity and peak > (1 - _TIGHT_HEADROOM) * capacity:
            yield f"{_name(cell)} is near the limit of memory. Longer samples may not fit."
    if any(cell.row.repeats < 2 for cell in winners):
        yield "Without --repeats the noise is understated, and more may be tied than is shown."
    yield (
        "This is the cost of an epoch, and not of reaching a loss: a larger global batch makes "
        "fewer updates, and can change convergence."
    )


def _setup(cell: Cell) -> Iterator[Block]:
    info = cell.row.info
    if info.setup_code:
        yield Note(f"To set up {_name(cell)}, given your model and make_optimizer:")
        yield Code(info.setup_code.splitlines())


def _name(cell: Cell) -> str:
    return f"{cell.name} with batch {_batch(cell)}"


def _names(cells: Sequence[Cell]) -> str:
    return "; ".join(map(_name, cells))


def _batch(cell: Cell) -> str:
    """For each device, and then how a step is taken."""
    info = cell.row.info
    if not info.global_batch:
        return "max" if info.largest_batch else "unknown"
    each = info.global_batch / cell.devices
    ways = {
        f"{each:.10g}" + f" a device ({info.global_batch} in all)" * (cell.devices > 1): True,
        f"in {info.grad_accum} parts": info.grad_accum > 1,
        "checkpointed": info.activation_checkpointing,
        "compiled": info.compile,
    }
    return ", ".join(way for way, applies in ways.items() if applies)


def _headroom(cell: Cell) -> str:
    peak, capacity = cell.row.info.peak_memory_bytes, cell.row.info.memory_capacity_bytes
    if peak is None or capacity is None:
        return "unknown"
    return f"{text.size(capacity - peak)} ({1 - peak / capacity:.0%})"
