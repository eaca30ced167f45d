"""Decides what each of a sheet's columns holds, from its title and its values."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from epochbench.errors import InputError
from epochbench.importing import measures, names, titles, unused, wide
from epochbench.importing.cells import footnote, is_figure, is_missing, marks, without_marks
from epochbench.importing.markdown import Record
from epochbench.importing.sheet import Sheet
from epochbench.importing.titles import Column, unclear

_COUNTS = "topology", "nodes", "devices_per_node", "devices"
_NAMES = "model", "hardware", "strategy"
_BATCHES = "batch", "batch_per_device", "global_batch"
_MAY_COUNT_DEVICES = re.compile(
    r"(^|_)(gpus|devices|ranks|procs|processes|tasks|replicas|cards|accelerators|chips|world|nodes"
    r"|hosts|machines|instances|ntasks|nproc)(_|$)"
)
_MOST_DEVICES = 512  # a greater number is a card's name, such as 4090
_SUMMARY = re.compile(
    r"(?i)(grand )?totals?:?|sum|average|avg\.?|mean|median|std(ev|dev)?|min|max|best|warm.?up"
)

_Cells = dict[Column, list[str]]


class Row(NamedTuple):
    line: int
    cells: dict[str, str]  # by role
    others: dict[Column, str]  # the unused cells that would make it another run, and no repeat
    notes: dict[Column, str]  # the unused cells that are words
    footnotes: list[str]


@dataclass(frozen=True)
class Table:
    path: Path
    delimiter: str
    columns: dict[str, Column]  # by role
    settings: list[Column]
    time: Column
    rows: list[Row]
    unused: _Cells
    left_out: dict[str, list[int]]  # lines, by what they were taken for

    def reading(self) -> Iterator[str]:
        for role, column in self.columns.items():
            if role in titles.DURATIONS and "unit" not in self.columns:
                several = f" for {column.rounds}" if column.rounds > 1 else ""
                yield f"{column.title}: {role}, in {column.unit or 's'}{several}"
            else:
                yield f"{column.title}: {role}"
        yield from (f"{column.title}: setting" for column in self.settings)
        yield from (f"{column.title}: not used" for column in self.unused if column.title)


def read(sheet: Sheet, overrides: titles.Overrides, stated: set[str]) -> Table:
    """`stated` are the roles that the options fill."""
    columns = [titles.read(title, overrides) for title in sheet.header]
    summaries = [line for line, row in sheet.rows if _is_summary(columns, row)]
    records = [record for record in sheet.rows if record.line not in summaries]
    if not records:
        raise InputError("it has a header and no rows.")
    cells = _by_column(columns, records)
    cells = {_reconsidered(column, cells, stated): own for column, own in cells.items()}

    used = _by_role(cells)
    time = _time(cells, used, stated)
    cells = {(measures.with_captions(c, sheet) if c == time else c): cells[c] for c in cells}
    time = next(column for column in cells if column.title == time.title)
    used = {role: column for role, column in used.items() if role not in titles.TIMES}
    used[time.role or "time"] = time
    used = {role: used[role] for c in cells for role in used if used[role] == c}
    settings = _settings(cells, used)
    rest = {c: own for c, own in cells.items() if c not in [*used.values(), *settings] and any(own)}
    _require_no_hidden_count(used, rest, cells)
    _require_clear_devices(used, cells)
    unknown = [c for c in rest if not c.is_overridden and c.role in (None, "strategy")]
    for column in unknown:
        if not _describes_work(cells[column], cells, used):
            unused.require_harmless(column, cells[column], list(used))
    telling = [column for column in unknown if not unused.is_result(column, cells[column])]

    footnotes = dict(filter(None, map(footnote, [*sheet.elsewhere, *sheet.below])))
    rows = []
    for index, (line, raw) in enumerate(records):
        for cell in raw:
            if without_marks(cell) == "10" and any(
                m.isdigit() and m not in footnotes for m in marks(cell)
            ):
                raise InputError(
                    f"in row {line}, a raised digit after 10 may be a power. Write it out."
                )
        by_role = {role: cells[column][index] for role, column in used.items()}
        if settings:
            by_role["setting"] = ", ".join(_phrase(c, cells[c][index]) for c in settings)
        words = [c for c in unknown if cells[c][index] and not is_figure(cells[c][index])]
        rows.append(
            Row(
                line,
                by_role,
                others={column: cells[column][index] for column in telling},
                notes={c: cells[c][index] for c in words if c in telling},
                footnotes=[footnotes[m] for cell in raw for m in marks(cell) if m in footnotes],
            )
        )
    left_out = {"comments": sheet.commented, "summaries": summaries}
    left_out["the headers of tables with no known column of times"] = sheet.other_tables
    return Table(sheet.path, sheet.delimiter, used, settings, time, rows, rest, left_out)


def _is_summary(columns: Sequence[Column], row: Sequence[str]) -> bool:
    labels = (
        cell
        for index, (column, cell) in enumerate(zip(columns, row, strict=True))
        if index == 0 or column.role in ("repeat", "epoch_id", "strategy")
    )
    return any(map(_SUMMARY.fullmatch, labels))


def _by_column(columns: Sequence[Column], records: Sequence[Record]) -> _Cells:
    cells: _Cells = {}
    for index, column in enumerate(columns):
        own = [without_marks(row[index]) for _, row in records]
        if column in cells and column.role:
            raise InputError(f"it has two columns for {column.role}. Keep one.")
        if column.role in _NAMES or column.role in _COUNTS:
            own = _filled_down(own, records, index)
        cells[column._replace(title=f"column {index + 1}") if column in cells else column] = own
    return cells


def _filled_down(own: list[str], records: Sequence[Record], index: int) -> list[str]:
    """A merged cell is saved in its first row alone. Only the leading columns are merged."""
    filled: list[str] = []
    for cell, (_, row) in zip(own, records, strict=True):
        is_merged = not any(row[: index + 1]) or cell in ('"', "\N{DITTO MARK}")
        filled.append(filled[-1] if is_merged and filled else cell)
    return filled


def _reconsidered(column: Column, cells: _Cells, stated: set[str]) -> Column:
    """The column's role, now that its values are known."""
    own = cells[column]
    if column.is_overridden:
        return column
    taken = stated | {other.role for other in cells if other != column and other.word != "name"}
    if column.word == "name" and names.role_of(set(own)) in {"model", "hardware"} - taken:
        return column._replace(role=names.role_of(set(own)))
    is_score = column.role == "precision" and all(re.search(r"\d[.,]\d", cell) for cell in own)
    is_label = column.role == "repeat" and not all(
        re.fullmatch(r"(?i)(#|r|run|rep|trial|seed)?[ _-]?\d+(\.0+)?|[a-z]", c) for c in own
    )
    if is_score or is_label:
        return column._replace(role=None, word="score" if is_score else "run_name")
    if column.role == "device_ids" and not taken.isdisjoint({"topology", *_COUNTS[2:]}):
        return column._replace(role=None)
    if column.role or column.word == wide.VALUES:
        return column
    role = unused.role_by_values(column, own)
    if role == "topology" and not taken.isdisjoint(_COUNTS):
        return column
    return column if role in taken else column._replace(role=role)


def _by_role(cells: _Cells) -> dict[str, Column]:
    """Chooses one column for each role."""
    known = [column for column in cells if column.role and column.role != "setting"]
    unambiguous = [column for column in known if not _may_be_loader_workers(column)]
    roles = {column.role for column in unambiguous}
    if roles & {"topology", "devices"} or roles >= {"nodes", "devices_per_node"}:
        known = unambiguous  # other columns count the devices, so `workers` are a loader's

    used: dict[str, Column] = {}
    for column in sorted(known, key=titles.preference):
        largest = max(_whole_numbers(cells[column]), default=0)
        if column.word == "gpu" and not column.is_overridden and 0 < largest <= _MOST_DEVICES:
            raise unclear(column, "holds numbers", "devices", "hardware", "unused")
        first = used.setdefault(column.role or "", column)
        if cells[first] != cells[column] and not _outranks(first, column):
            why = f"and {first.title!r} are two columns for {column.role}, and they differ"
            if column.role == "devices":
                raise unclear(column, why, "devices_per_node", "unused")
            raise unclear(column, why, "unused")
    return used


def _settings(cells: _Cells, used: dict[str, Column]) -> list[Column]:
    """The columns that divide a model's rows into pieces of work."""
    work = [cells[used[role]] for role in ("model", "hardware") if role in used]
    return [
        column
        for column, own in cells.items()
        if column.role in ("setting", "model", "hardware")
        and column not in used.values()
        and (column.is_overridden or not _is_determined(own, work))
    ]


def _is_determined(own: Sequence[str], by: Sequence[Sequence[str]]) -> bool:
    """Whether rows that agree in the columns `by` also agree in `own`."""
    keys = list(zip(*by, strict=True)) or [()] * len(own)
    return len(set(zip(keys, own, strict=True))) == len(set(keys))


def _describes_work(own: Sequence[str], cells: _Cells, used: dict[str, Column]) -> bool:
    """Whether it only follows the model or the hardware, as a count of parameters does."""
    work = [cells[used[role]] for role in ("model", "hardware") if role in used]
    return len(set(own)) > 1 and _is_determined(own, work)


def _phrase(column: Column, cell: str) -> str:
    return cell if column.title == "heading" else f"{column.title}={cell or 'none'}"


def _outranks(first: Column, second: Column) -> bool:
    """Whether `first` may be used in place of `second`, though their values differ."""
    has_order = second.role in (*_NAMES, "final_loss", "repeat", *titles.TIMES)
    is_preferred = titles.preference(first) < titles.preference(second)
    return is_preferred and (has_order or first.is_overridden)


def _may_be_loader_workers(column: Column) -> bool:
    return column.word.endswith("workers") and not column.is_overridden


def _time(cells: _Cells, used: dict[str, Column], stated: set[str]) -> Column:
    """The first column of times that can be read with what else is known."""
    candidates = [used[role] for role in titles.TIMES if role in used]
    if not candidates:
        return next(column for column in cells if column.word == wide.VALUES)
    known = stated | used.keys()

    def lacks_something(column: Column) -> bool:
        if column.role in ("step_time", "steps_per_second"):
            return known.isdisjoint(_BATCHES)
        is_whole_run = column.role in titles.WHOLE_RUN
        is_empty = all(map(is_missing, cells[column]))
        return is_empty or (is_whole_run and known.isdisjoint({"epochs", "epoch_id"}))

    def rank(column: Column) -> tuple[bool, ...]:
        return not column.is_overridden, column.role == "device_time", lacks_something(column)

    return min(candidates, key=rank)


def _require_no_hidden_count(
    used: dict[str, Column], rest: Iterable[Column], cells: _Cells
) -> None:
    """Refuses to leave out a column that may count devices."""
    counted = used.keys() & set(_COUNTS)
    if "topology" in counted or "device_ids" in used or len(counted) > 1:
        return
    for column in rest:
        values = _whole_numbers(cells[column])
        if column.is_overridden or column.role in titles.TIMES or not values or 0 in values:
            continue
        # Where no column counts devices, any that runs 1, 2, 4 may. Row numbers run 1, 2, 3.
        numbers_rows = values == list(range(1, len(values) + 1))
        looks_like_count = not counted and {1, 2} <= set(values) and not numbers_rows
        if looks_like_count or _MAY_COUNT_DEVICES.search(column.word):
            roles = "devices", "devices_per_node", "nodes", "unused"
            raise unclear(column, "may count devices", *roles)


def _require_clear_devices(used: dict[str, Column], cells: _Cells) -> None:
    column = used.get("devices")
    if not column or column.is_overridden:
        return
    devices = _whole_numbers(cells[column])
    if not devices:
        return

    nodes = _whole_numbers(cells[used["nodes"]]) if "nodes" in used else []
    most_devices: dict[int, int] = {}  # by the number of nodes
    for node_count, device_count in zip(nodes, devices, strict=False):
        most_devices[node_count] = max(device_count, most_devices.get(node_count, 0))
    nodes_vary = len(most_devices) > 1
    grows_with_nodes = nodes_vary and most_devices[max(nodes)] > most_devices[min(nodes)]
    if column.word in ("devices", "gpus", "workers") and nodes_vary and not grows_with_nodes:
        why = "could count all devices, or those of one node"
        raise unclear(column, why, "devices", "devices_per_node", "unused")

    # itwinai's files, which have an epoch_id, call their devices `num_workers`.
    has_baseline = 1 in devices and len(set(devices)) > 1
    counts_devices = (
        grows_with_nodes or has_baseline or "epoch_id" in used or column.word == "workers"
    )
    if _may_be_loader_workers(column) and (0 in devices or not counts_devices):
        raise unclear(column, "could count devices, or a loader's workers", "devices", "unused")


def _whole_numbers(cells: Sequence[str]) -> list[int]:
    """Empty unless every cell is a whole number."""
    if all(re.fullmatch(r"[0-9]{1,6}", cell) for cell in cells):
        return [int(cell) for cell in cells]
    return []
