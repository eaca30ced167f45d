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
_MOST_DEVICES = 512  # a greater number is a card's name, such as 4090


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
            if role in titles.DURATIONS:
                yield f"{column.title}: {role}, in {column.unit or 's'}"
            else:
                yield f"{column.title}: {role}"
        for title in self.unused:
            yield f"{title}: not used"


def unclear(column: Column, why: str, *roles: str) -> InputError:
    options = " or ".join(f"--column {shlex.quote(f'{column.title}={role}')}" for role in roles)
    return InputError(f"the column {column.title!r} {why}. Say what it holds with {options}.")


def read(sheet: Sheet, overrides: titles.Overrides, *, has_batch: bool) -> Table:
    columns = [titles.read(title, overrides) for title in sheet.header]
    rows, commented = _without_comments(sheet, columns)
    if not rows:
        raise InputError("it has a header and no rows.")
    for column in columns:
        if column.role and columns.count(column) > 1:
            raise InputError(f"it has two columns for {column.role}. Keep one.")
    cells = {column: [row[index] for row in rows.values()] for index, column in enumerate(columns)}

    used = _by_role(cells)
    has_batch = has_batch or any(role in used for role in _BATCHES)
    time = _time([used[role] for role in titles.TIMES if role in used], has_batch=has_batch)
    used = {
        role: column for role, column in used.items() if role not in titles.TIMES or column == time
    }
    unused = [column for column in cells if column.title and column not in used.values()]
    _require_no_hidden_count(used, unused, cells)
    _require_clear_devices(used, cells)

    used_cells = {
        line: {role: cells[column][index] for role, column in used.items()}
        for index, line in enumerate(rows)
    }
    unused_cells = {column.title: dict(zip(rows, cells[column], strict=True)) for column in unused}
    return Table(sheet.path, sheet.delimiter, used, time, used_cells, unused_cells, commented)


def _without_comments(
    sheet: Sheet, columns: Sequence[Column]
) -> tuple[dict[int, list[str]], list[int]]:
    """`#3` and `#N/A` are cells like any other, unless the column holds numbers."""
    time_indices = [index for index, column in enumerate(columns) if column.role in titles.TIMES]
    holds_text = columns[0].role in (None, "hardware", "model", "strategy")
    rows = {}
    commented = []
    for line, row in sheet.rows.items():
        has_time = any(row[index].lstrip("# ")[:1].isdigit() for index in time_indices)
        is_cell = holds_text and has_time and re.match(r"#(\d|N/A$)", row[0])
        if is_cell or not row[0].startswith("#") or sheet.delimiter == "|":
            rows[line] = row
        elif has_time:
            commented.append(line)
    return rows, commented


def _by_role(cells: dict[Column, list[str]]) -> dict[str, Column]:
    """Chooses one column for each role."""
    known = [column for column in cells if column.role]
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
    return {column.role: column for column in known if column.role and column in used.values()}


def _outranks(first: Column, second: Column) -> bool:
    """Whether `first` may be used in place of `second`, though their values differ."""
    has_order = second.role in ("strategy", "final_loss", "status", *titles.TIMES)
    is_preferred = titles.preference(first) < titles.preference(second)
    return is_preferred and (has_order or first.is_overridden)


def _may_be_loader_workers(column: Column) -> bool:
    return column.word.endswith("workers") and not column.is_overridden


def _time(candidates: list[Column], *, has_batch: bool) -> Column:
    need_batch = "step_time", "steps_per_second"
    usable = [column for column in candidates if has_batch or column.role not in need_batch]
    if not usable:
        raise InputError(
            "it times steps, which say nothing without their batch. Give --batch and "
            "--batch-mode, or name a column batch_per_device or global_batch."
        )
    return max(usable, key=lambda column: column.is_overridden)


def _require_no_hidden_count(
    used: dict[str, Column], unused: Iterable[Column], cells: dict[Column, list[str]]
) -> None:
    """Refuses to leave out a column that may count devices."""
    counted = used.keys() & set(_COUNTS)
    if "topology" in counted or len(counted) > 1:
        return
    for column in unused:
        values = _whole_numbers(cells[column])
        if column.is_overridden or not values or 0 in values:
            continue
        # Where no column counts devices, any that runs 1, 2, 4 may. Row numbers run 1, 2, 3.
        numbers_rows = values == list(range(1, len(values) + 1))
        looks_like_count = not counted and {1, 2} <= set(values) and not numbers_rows
        if looks_like_count or _MAY_COUNT_DEVICES.search(column.word):
            roles = "devices", "devices_per_node", "nodes", "unused"
            raise unclear(column, "may count devices", *roles)


def _require_clear_devices(used: dict[str, Column], cells: dict[Column, list[str]]) -> None:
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
