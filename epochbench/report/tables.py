"""The tables of cases that pytest's summary and every report show, and the remarks below them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import stdev

from epochbench import text
from epochbench.plan.settings import SCALING
from epochbench.report import search, split
from epochbench.report.analysis.scaling import UNRANKED, Cell
from epochbench.report.blocks import Block, Points, Table
from epochbench.results.case_record import CaseRecord
from epochbench.results.metrics import METRICS

COLUMNS = {name: metric.column for name, metric in METRICS.items() if metric.column}
_Row = dict[str, str | None]  # by title
_MEANINGS = {
    "GPU busy": "the share of the time in which a kernel ran, however small",
    "CPU busy": "the ranks' processor time, over what their threads could take",
    "MFU": "the model's FLOP/s over the devices' peak",
}


def shown(record: CaseRecord, name: str) -> str | None:
    """A metric as its column shows it."""
    value = getattr(record, name)
    if value is None:
        return None
    column = COLUMNS[name]
    return column.show(value, *(getattr(record, needed) for needed in column.needs))


def verdict(cell: Cell) -> str:
    record = cell.record
    if not record.rounds:
        return record.status
    marks = (mark for mark in cell.marks if mark not in UNRANKED)
    return ", ".join(filter(None, [record.verification, *marks]))


def too_large(baseline: Cell) -> str:
    return (
        f"single ran out of memory, so speedup and efficiency are against {baseline.name}, the "
        "smallest run that fitted."
    )


def scaling(cells: Sequence[Cell]) -> str:
    """Strong or weak. A script's baseline is neither, and the script may be both."""
    modes = dict.fromkeys(cell.record.batch_mode for cell in cells)
    return " and ".join(SCALING[mode] for mode in modes if mode in SCALING)


def batch(record: CaseRecord) -> str:
    size = "the largest batch" if record.largest_batch else f"batch {record.batch}"
    return f"{size} a device" if record.batch_mode == "per-device" else size


def blocks(
    cells: Sequence[Cell], *, in_report: bool, more: Callable[[Cell], _Row] = lambda _: {}
) -> Iterator[Block]:
    places = ["always", "on request"]
    if in_report:
        places.append("report")
    main = [_figures(cell, places) | more(cell) for cell in cells]
    record = next((cell.record for cell in cells if cell.record.rounds), cells[0].record)
    setting = ", ".join(filter(None, [scaling(cells), batch(record) if record.batch else ""]))
    caption = f"Time and scaling of {subject(record)}" + (f" ({setting})" if setting else "")
    caption += f", for each strategy and topology. {_baselines(cells)}"
    yield _table(cells, main, [verdict(cell) for cell in cells], caption.strip())

    remarks = grouped((cell.name, remark) for cell in cells for remark in _remarks(cell.record))
    points = []
    for remark, names in remarks.items():
        holds_for_all = len(names) == len(cells) and len(cells) > 2
        cases = "All cases" if holds_for_all else ", ".join(names)
        points.append(f"{cases}: {remark}")
    points += _checks(cells)
    if in_report and not cells[0].record.imported:
        points += _legend(cells, main)
    if points:
        yield Points(points)

    # Quick runs only check the set-up.
    trusted = [c for c in cells if not (c.record.preset == "quick" and c.record.follows_preset)]
    yield from split.blocks(trusted, subject(record))

    details = {cell: _figures(cell, ["details"]) | _shares(cell.record) for cell in cells}
    details = {cell: row for cell, row in details.items() if any(row.values())}
    if details:
        shown_parts = {
            "where the time of the profiled steps went": any(c.record.breakdown for c in details),
            "the times projected from the timed steps, with their 80% interval": any(
                cell.record.projected_total_seconds for cell in details
            ),
        }
        parts = " and ".join(part for part, is_shown in shown_parts.items() if is_shown)
        caption = f"For {subject(record)}, {parts or 'further figures'}."
        yield _table(list(details), list(details.values()), [""] * len(details), caption)
    for cell in cells:
        yield from search.blocks(cell)


def subject(record: CaseRecord) -> str:
    """What a caption is about."""
    return f"{record.model} on {record.hardware}" if record.hardware else record.model


def _baselines(cells: Sequence[Cell]) -> str:
    names = {cell.baseline.name for cell in cells if cell.baseline}
    if len(names) > 1:
        return "Speedup and efficiency are against each strategy's smallest run."
    return f"Speedup and efficiency are against {min(names)}." if names else ""


def grouped(remarks: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    """From (case, remark) to each remark once, with its cases."""
    cases: dict[str, list[str]] = {}
    for name, remark in remarks:
        cases.setdefault(text.plain(remark), []).append(text.plain(name))
    return cases


def _checks(cells: Sequence[Cell]) -> Iterator[str]:
    """One line for each set of checks that ran."""
    checked = [cell for cell in cells if cell.record.verification not in (None, "baseline")]
    ran = grouped((cell.name, ", ".join(cell.record.verification_checks)) for cell in checked)
    for checks, names in ran.items():
        if checks:
            label = f"Checks of {', '.join(names)}" if len(ran) > 1 else "Checks"
            yield f"{label}: {checks}."


def _legend(cells: Sequence[Cell], rows: Sequence[_Row]) -> Iterator[str]:
    present = {title for row in rows for title, entry in row.items() if entry}
    seeds = max(len(cell.seeds) for cell in cells)
    if seeds:
        yield f"Figures are means over up to {seeds} seeds, with their standard deviation."
    meanings = [f"{title} is {what}" for title, what in _MEANINGS.items() if title in present]
    if meanings:
        yield "; ".join(meanings) + "."
    usual = (column.title for column in COLUMNS.values() if column.where in ("always", "report"))
    absent = [title for title in usual if title not in present]
    if absent:
        yield f"Not measured: {', '.join(absent)}."


def _figures(cell: Cell, places: Sequence[str]) -> _Row:
    record = cell.record
    figures: _Row = {}
    for name, column in COLUMNS.items():
        if column.where in places:
            figures[column.title] = shown(record, name)
            if name == "final_loss":
                figures |= _evaluation(cell)
    if "always" in places and cell.seeds:
        spreads = {"epoch_seconds": text.duration, "final_loss": "{:.2g}".format}
        for name, show in spreads.items():
            title = COLUMNS[name].title
            values = [getattr(seed, name) for seed in cell.seeds]
            figures[title] = _with_spread(figures[title], values, show)
    return {record.round_name if title == "epoch" else title: figures[title] for title in figures}


def _with_spread(
    mean: str | None, values: Sequence[float | None], show: Callable[[float], str]
) -> str | None:
    known = [value for value in values if value is not None]
    if not mean or len(known) < 2 or None in values:
        return mean
    return f"{mean} ± {show(stdev(known))}"


def _evaluation(cell: Cell) -> _Row:
    taken = {column.title for column in COLUMNS.values()} | {"loss", "strategy", "topology", ""}
    row: _Row = {}
    for name, value in (cell.record.evaluation or {}).items():
        title = f"eval {name}" if name in taken else name
        mean = "nan" if value is None else f"{value:#.4g}"
        by_seed = [(seed.evaluation or {}).get(name) for seed in cell.seeds]
        row[text.plain(title)] = _with_spread(mean, by_seed, "{:.2g}".format)
    return row


def _table(cells: Sequence[Cell], rows: Sequence[_Row], verdicts: list[str], caption: str) -> Table:
    # The fullest row sets the order of the columns.
    fullest_first = sorted(rows, key=len)[::-1]
    every_title = dict.fromkeys(title for row in fullest_first for title in row)
    titles = [title for title in every_title if any(row.get(title) for row in rows)]
    lines = []
    for cell, row, last_column in zip(cells, rows, verdicts, strict=True):
        figures = [row.get(title) or "-" for title in titles]
        lines.append([cell.strategy, str(cell.record.topology), *figures, last_column])
    return Table(["strategy", "topology", *titles, ""], lines, 2, caption)


def _shares(record: CaseRecord) -> dict[str, str]:
    breakdown = record.breakdown
    if not breakdown:
        return {}
    times = {
        "compute": breakdown.compute_us,
        "exposed communication": breakdown.exposed_communication_us,
        "data": breakdown.data_us,
        "idle": breakdown.idle_us,
    }
    shares = {name: f"{us / breakdown.span_us:.0%}" for name, us in times.items()}
    return shares | {"largest part": breakdown.bottleneck}


def _remarks(record: CaseRecord) -> Iterator[str]:
    yield from filter(None, [record.reason, *record.remarks])
    if record.caveat and f"WARNING: {record.verification_reason}" not in record.remarks:
        yield record.caveat
    why = record.null_reasons.get("speedup")
    if why:
        yield f"no speedup: {why}"
