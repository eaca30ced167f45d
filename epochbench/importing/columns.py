"""Decides what each of a sheet's columns holds, from its title and its values."""

import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from epochbench.errors import InputError
from epochbench.importing import titles
from epochbench.importing.sheet import Sheet
from epochbench.importing.titles import Column

_COUNTS = "topology", "nodes", "devices_per_node", "devices"
_BATCHES = "batch", "batch_per_device", "global_batch"
_MAY_COUNT_DEVICES = re.compile(
    r"(^|_)(gpus|devices|ranks|procs|processes|tasks|replicas|cards|accelerators|chips|world|nodes"
    r"|hosts|machines|instances|ntasks|nproc)(_|$)"
)
_MOST_DEVICES = 512  # and a greater number is a card's name, such as 4090


@dataclass(frozen=True)
class Table:
    path: Path
    delimiter: str
    columns: dict[str, Column]  # by role
    time: Column
    rows: dict[int, dict[str, str]]  # by line, and then by role
    unused: dict[str, dict[int, str]]  # by title, and then by line
    commented: list[int]  # the lines that look like runs, and were left out

    def reading(self) -> Iterator[str]:
        for role, column in self.columns.items():
            unit = f", in {column.unit or 's'}" * (role in titles.DURATIONS)
            yield f"{column.title}: {role}{unit}"
        yield from (f"{title}: not used" for title in self.unused)


def unclear(column: Column, why: str, *roles: str) -> InputError:
    options = " or ".join(f"--column {shlex.quote(f'{column.title}={role}')}" for role in roles)
    return InputError(f"the column {column.title!r} {why}. Say what it holds with {options}.")


def read(sheet: Sheet, told: titles.Told, *, has_batch: bool) -> Table:
    columns = [titles.read(title, told) for title in sheet.header]
    rows, commented = _without_comments(sheet, columns)
    if not rows:
        raise InputError("it has a header and no rows.")
    cells = {column: [row[n] for row in rows.values()] for n, column in enumerate(columns)}
    if repeated := [c for c in columns if c.role and columns.count(c) > 1]:
        raise InputError(f"it has two columns for {repeated[0].role}. Keep one.")
    used = _by_role(cells)
    has_batch = has_batch or not used.keys().isdisjoint(_BATCHES)
    time = _time([used[role] for role in titles.TIMES if role in used], has_batch=has_batch)
    used = {role: c for role, c in used.items() if role not in titles.TIMES or c == time}
    unused = [column for column in cells if column.title and column not in used.values()]
    _require_no_hidden_count(used, unused, cells)
    _require_clear_devices(used, cells)
    return Table(
        sheet.path,
        sheet.delimiter,
        used,
        time,
        {line: {role: cells[c][n] for role, c in used.items()} for n, line in enumerate(rows)},
        {column.title: dict(zip(rows, cells[column], strict=True)) for column in unused},
        commented,
    )


def _without_comments(
    sheet: Sheet, columns: Sequence[Column]
) -> tuple[dict[int, list[str]], list[int]]:
    """`#3` and `#N/A` are cells like any other, unless the column holds numbers."""
    times = [n for n, column in enumerate(columns) if column.role in titles.TIMES]
    holds_text = columns[0].role in (None, "hardware", "model", "strategy")
    rows, commented = {}, []
    for line, row in sheet.rows.items():
        has_time = any(row[n].lstrip("# ")[:1].isdigit() for n in times)
        is_cell = holds_text and has_time and re.match(r"#(\d|N/A$)", row[0])
        if is_cell or not row[0].startswith("#") or sheet.delimiter == "|":
            rows[line] = row
        elif has_time:
            commented.append(line)
    return rows, commented


def _by_role(cells: dict[Column, list[str]]) -> dict[str, Column]:
    known = [column for column in cells if column.role]
    others = {column.role for column in known if not _may_be_a_loaders(column)}
    if others & {"topology", "devices"} or others >= {"nodes", "devices_per_node"}:
        known = [column for column in known if not _may_be_a_loaders(column)]
    used: dict[str, Column] = {}
    for column in sorted(known, key=titles.preference):
        counts = _whole(cells[column])
        if column.word == "gpu" and not column.is_told and 0 < max(counts or [0]) <= _MOST_DEVICES:
            raise unclear(column, "holds numbers", "devices", "hardware", "unused")
        first = used.setdefault(column.role or "", column)
        has_order = column.role in ("strategy", "final_loss", "status", *titles.TIMES)
        outranks = titles.preference(first) < titles.preference(column)
        if cells[first] != cells[column] and not (outranks and (has_order or first.is_told)):
            roles = ["devices_per_node"] * (column.role == "devices")
            why = f"and {first.title!r} are two columns for {column.role}, and they differ"
            raise unclear(column, why, *roles, "unused")
    return {column.role: column for column in known if column.role and column in used.values()}


def _may_be_a_loaders(column: Column) -> bool:
    return column.word.endswith("workers") and not column.is_told


def _time(found: list[Column], *, has_batch: bool) -> Column:
    usable = [c for c in found if has_batch or c.role not in ("step_time", "steps_per_second")]
    if not usable:
        raise InputError(
            "it times steps, which say nothing without their batch. Give --batch and "
            "--batch-mode, or name a column batch_per_device or global_batch."
        )
    return max(usable, key=lambda column: column.is_told)


def _require_no_hidden_count(
    used: dict[str, Column], unused: Iterable[Column], cells: dict[Column, list[str]]
) -> None:
    counted = used.keys() & set(_COUNTS)
    if "topology" in counted or len(counted) > 1:
        unused = ()
    for column in (column for column in unused if not column.is_told):
        values = _whole(cells[column])
        # With no count at all, any column that runs 1, 2, 4 may be it.
        is_like_one = (
            not counted and {1, 2} <= set(values) and values != [*range(1, len(values) + 1)]
        )
        if values and 0 not in values and (is_like_one or _MAY_COUNT_DEVICES.search(column.word)):
            raise unclear(column, "may count devices", *_COUNTS[:0:-1], "unused")


def _require_clear_devices(used: dict[str, Column], cells: dict[Column, list[str]]) -> None:
    column = used.get("devices")
    if not column or column.is_told or not (devices := _whole(cells[column])):
        return
    nodes = _whole(cells[used["nodes"]]) if "nodes" in used else []
    most = {n: max(d for d, m in zip(devices, nodes, strict=True) if m == n) for n in set(nodes)}
    grows = len(most) > 1 and most[max(most)] > most[min(most)]
    if column.word in ("devices", "gpus", "workers") and len(most) > 1 and not grows:
        why = "could count all devices, or those of one node"
        raise unclear(column, why, "devices", "devices_per_node", "unused")
    # itwinai's epoch files call their devices so, and a baseline on one device shows it too.
    is_shown = grows or "epoch_id" in used or (1 in devices and len(set(devices)) > 1)
    if _may_be_a_loaders(column) and (0 in devices or not (is_shown or column.word == "workers")):
        raise unclear(column, "could count devices, or a loader's workers", "devices", "unused")


def _whole(cells: Sequence[str]) -> list[int]:
    """Empty unless all are whole numbers."""
    return list(map(int, cells)) if all(re.fullmatch(r"[0-9]{1,6}", c) for c in cells) else []
