"""Where each case's step goes, beside its baseline's, and what is worth changing."""

from collections.abc import Iterator, Sequence

from epochbench import text
from epochbench.report.analysis.scaling import Cell
from epochbench.report.blocks import Block, Points, Table
from epochbench.results.case_record import CaseRecord
from epochbench.results.split import Cause, Slowdown, StepSplit

TITLES = {name: name.replace("_", " ") for name in StepSplit.model_fields}
_MOST_RANKS = 4  # that are named

# The fact, and then the change to make.
_SENTENCES: dict[Cause, tuple[str, str]] = {
    "data": (
        "it waited for data",
        "Give the DataLoader more num_workers, or prepare the samples once",
    ),
    "own code": (
        "this line held up training",
        "Run it less often, or in a background thread",
    ),
    "garbage collection": (
        "Python collected garbage",
        "Collect less often, and call gc.freeze() before the loop",
    ),
    "wait for the device": (
        "this line waited for the device, which then sat idle",
        "Read the value every few steps instead",
    ),
    "barrier": (
        "the ranks waited at this barrier",
        "Remove it, as the gradients' all-reduce already keeps them in step",
    ),
    "collective": (
        "the ranks were in this collective",
        "Call it less often, or on fewer and larger tensors",
    ),
    "early all-reduce": (
        "gradients were all-reduced before the last micro-batch",
        "Put all micro-batches but the last under model.no_sync()",
    ),
    "unequal inputs": (
        "the ranks' inputs had unequal lengths, so some waited",
        "Give the ranks samples of similar length in each step",
    ),
    "straggler": (
        "a straggler kept the other ranks waiting",
        "Check its share of the work, and its device with pytest bench/test_devices.py",
    ),
    "communication": (
        "communication was not hidden by computation",
        "Use a larger batch or gradient accumulation, and check the links with pytest "
        "bench/test_links.py",
    ),
}


def blocks(cells: Sequence[Cell], subject: str) -> Iterator[Block]:
    measured = [cell for cell in cells if cell.record.step_split]
    if measured:
        yield _table(measured, subject)
    findings = list(_findings(measured))
    if findings:
        yield Points(findings)


def _findings(cells: Sequence[Cell]) -> Iterator[str]:
    """One that several cases share is given once, with the figures of the largest case."""
    shared: dict[object, list[tuple[Cell, Slowdown]]] = {}
    for cell in sorted(cells, key=lambda cell: -cell.devices):
        for slowdown in cell.record.slowdowns:
            shared.setdefault((slowdown.cause, slowdown.line), []).append((cell, slowdown))
    for (cell, slowdown), *others in shared.values():
        cases = f"{cell.name} (and {text.count(len(others), 'other')})" if others else cell.name
        yield text.plain(f"{cases}: {describe(slowdown)}")


def describe(slowdown: Slowdown) -> str:
    fact, change = _SENTENCES[slowdown.cause]
    line = f"{slowdown.line.file}:{slowdown.line.number}" if slowdown.line else ""
    where = " on ".join(filter(None, [line, _ranks(slowdown.ranks)]))
    sentence = (
        f"{fact} for {slowdown.share:.0%} of the step. Without that it would be "
        f"{slowdown.speedup:.2f} times as fast. {change}."
    )
    return f"{where}: {sentence}" if where else sentence


def _ranks(ranks: Sequence[int]) -> str:
    named = ", ".join(f"rank {rank}" for rank in ranks[:_MOST_RANKS])
    return f"{named} and {len(ranks) - _MOST_RANKS} more" if len(ranks) > _MOST_RANKS else named


def _table(cells: Sequence[Cell], subject: str) -> Table:
    rows, by_id = [], {cell.record.id: cell for cell in cells}
    for cell in cells:
        split = mean(cell.record)
        times = [split.seconds, *(seconds for _, seconds in split)]
        rows.append([cell.name, *(f"{seconds * 1e3:,.1f}" for seconds in times)])
        baseline = cell.baseline or by_id.get(cell.record.baseline or "")
        rows += _lost_efficiency(cell, baseline)
    caption = (
        f"Where a step of {subject} goes, in milliseconds, as a mean over the ranks. Communication "
        "is the part that no computation hid, and waiting is for another rank. The efficiency that "
        "each part loses is in percentage points."
    )
    return Table(["time in ms", "step", *TITLES.values()], rows, 1, caption)


def mean(record: CaseRecord) -> StepSplit:
    return StepSplit.mean(record.step_split or ())


def _lost_efficiency(cell: Cell, baseline: Cell | None) -> list[list[str]]:
    """At full efficiency, each part would take the baseline's device time for each sample."""
    efficiency = cell.record.efficiency
    if not (baseline and baseline is not cell and baseline.record.step_split and efficiency):
        return []
    own, ideal = mean(cell.record), mean(baseline.record)
    # lost = the part's share of this step - efficiency * its share of the baseline's step
    lost = [
        getattr(own, name) / own.seconds - efficiency * getattr(ideal, name) / ideal.seconds
        for name in TITLES
    ]
    return [["  efficiency lost", *(f"{round(100 * part)}%" for part in (sum(lost), *lost))]]
