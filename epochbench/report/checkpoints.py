"""The report's section on checkpoints."""

from collections.abc import Iterator, Sequence

from epochbench import text
from epochbench.report import tables
from epochbench.report.analysis import intervals
from epochbench.report.blocks import Block, Heading, Note, Points, Table
from epochbench.results.checkpoints.record import CheckpointRecord, OtherDevices

_HOUR_SECONDS = 3600


def blocks(
    records: Sequence[CheckpointRecord],
    run: str | None = None,
    failure_hours: float = intervals.DEFAULT_FAILURE_HOURS,
) -> Iterator[Block]:
    if not records:
        return
    yield Heading(f"Checkpoints, from the run {run}" if run else "Checkpoints")
    cells = [_cells(record, failure_hours * _HOUR_SECONDS) for record in records]
    header = list(dict.fromkeys(name for row in sorted(cells, key=len)[::-1] for name in row))
    rows = [[row.get(name, "-") for name in header] for row in cells]
    yield Table(header, rows, 2, "What each case's checkpoint costs, and whether it resumes.")
    if "save every" in header:
        kinds = ", ".join(dict.fromkeys(r.file_system for r in records if r.file_system))
        yield Note(
            f"The file system is {kinds}. The interval and the time lost are Young's and Daly's, "
            f"for a failure every {failure_hours:g} hours. `epochbench report --failure-hours` "
            "takes another."
        )
    ids_by_remark = tables.grouped((r.id, remark) for r in records for remark in _remarks(r))
    points = [
        f"{', '.join(ids) if len(ids) < 4 else text.count(len(ids), 'case')}: {remark}"
        for remark, ids in ids_by_remark.items()
    ]
    if points:
        yield Points(points)


def _cells(record: CheckpointRecord, failure_seconds: float) -> dict[str, str]:
    cells = {"case": record.id, "resume": record.verification or record.status}
    save, load, size = record.save_seconds, record.load_seconds, record.checkpoint_bytes
    if not (save and load and size):
        return cells
    interval = intervals.best_interval(save, failure_seconds)
    return cells | {
        "size": text.file_size(size),
        "save": text.duration(save),
        "writes": text.rate(size / save / 1e9),
        "load": text.duration(load),
        "reads": text.rate(size / load / 1e9),
        "async stall": text.duration(record.stall_seconds) if record.stall_seconds else "-",
        "save every": text.duration(interval),
        "time lost": f"{intervals.share_lost(interval, save, load, failure_seconds):.2%}",
        "on other devices": _answer(record.other_devices),
    }


def _answer(other: OtherDevices | None) -> str:
    if other is None or other.resumes is None:
        return "-"
    return f"{'yes' if other.resumes else 'no'} ({other.topology})"


def _remarks(record: CheckpointRecord) -> Iterator[str]:
    if record.verification_reason:
        yield f"{record.verification}: {record.verification_reason}"
    elif record.reason:
        yield f"{record.status}: {text.plain(record.reason)}"
    yield from record.remarks
    other = record.other_devices
    if other and other.resumes is False:
        yield f"it does not resume at {other.topology}: {other.reason}"
    elif other and other.resumes is None:
        yield f"it is not known whether it resumes at {other.topology}: {other.reason}"
