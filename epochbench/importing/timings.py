"""Reads the tables' rows as cases with their times."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from epochbench.errors import FailureStatus, InputError
from epochbench.importing.columns import Table, unclear
from epochbench.importing.keys import Given, Key, Keys
from epochbench.importing.numbers import MISSING, Numbers
from epochbench.importing.titles import RATES

MOST_CASES = 10_000

_FAILURES: dict[FailureStatus, str] = {
    "oom": r"\boom\b|out.?of.?memory",
    "timeout": r"time.?out|timed.?out|time.?limit|\bhung\b",
    "crashed": r"crash|fail|error|killed|cancel|\bdnf\b",
}
# A time that rises in every row, and by this much in all, is likely a running total.
_CUMULATIVE_GROWTH = 1.5


class Timing(NamedTuple):
    source: str
    rounds: list[float]
    epochs: int | None  # if each epoch has a row
    final_loss: float | None
    failure: tuple[FailureStatus, str] | None


class _Row(NamedTuple):
    table: Table
    line: int
    seconds: float | None
    loss: float | None
    failure: tuple[FailureStatus, str] | None


_Rows = dict[int | None, _Row]  # by epoch id, or one under None


def read(tables: list[Table], given: Given) -> dict[Key, Timing]:
    keys = Keys(tables, given)
    cases: defaultdict[Key, _Rows] = defaultdict(dict)
    for table in tables:
        roles = table.time.role or "", "final_loss"
        cells = (row.get(role, "") for row in table.rows.values() for role in roles)
        numbers = Numbers(cells, table.delimiter, given.decimal)
        for line, row in table.rows.items():
            with _naming_row(table, line):
                key = keys.of(table, row, numbers)
                epoch = numbers.count(row["epoch_id"]) if "epoch_id" in row else None
                _require_new(cases[key], epoch, table, line)
                cases[key][epoch] = _row(table, line, key, numbers)
            if len(cases) > MOST_CASES:
                raise InputError(f"one import takes up to {MOST_CASES:,} cases. Split the table.")
    _require_clear_epochs([rows for rows in cases.values() if None not in rows])
    return {key: _timing(rows) for key, rows in cases.items()}


@contextmanager
def _naming_row(table: Table, line: int) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{table.path}, row {line}: {error}") from None


def _require_new(rows: _Rows, epoch: int | None, table: Table, line: int) -> None:
    # A row for a whole run clashes with any other row of its case.
    first = next(iter(rows.values()), None) if epoch is None else rows.get(epoch, rows.get(None))
    if not first:
        return
    if first.table is not table:
        raise InputError(
            f"it repeats the case in {first.table.path}, row {first.line}. Keep one, or tell them "
            "apart with a column such as hardware."
        )
    differing = [title for title, cells in table.unused.items() if cells[line] != cells[first.line]]
    advice = f", or say with --column what {' or '.join(differing)} holds" if differing else ""
    raise InputError(f"it repeats the case that begins in row {first.line}. Keep one{advice}.")


def _row(table: Table, line: int, key: Key, numbers: Numbers) -> _Row:
    row = table.rows[line]
    role = table.time.role or ""
    cell = row[role]
    for words, status in itertools.product((cell, row.get("status", "")), _FAILURES):
        if re.search(_FAILURES[status], words.lower()):
            return _Row(table, line, None, None, (status, f"the source says: {words}"))
    if cell.lower() in MISSING:
        reason = "the source gives no time: the run never finished"
        return _Row(table, line, None, None, ("crashed", reason))
    if role in RATES:
        samples = 1 if role == "steps_per_second" else key.global_batch or 1
        devices = key.topology.devices if role.endswith("per_device") else 1
        seconds = samples / (numbers.rate(cell) * devices)
    else:
        seconds = numbers.seconds(cell, table.time.unit or "s")
    if "epoch_id" not in row and role in ("time", "total_time", "cumulative_time"):
        if key.epochs is None:
            raise InputError(
                "its time could be one epoch's or the whole run's. Give the run's --epochs, or "
                f"--column '{table.time.title}=epoch_time'."
            )
        seconds /= key.epochs
    loss_cell = row.get("final_loss", "")
    loss = None if loss_cell.lower() in MISSING else numbers.number(loss_cell)
    return _Row(table, line, seconds, loss, None)


def _ordered(rows: _Rows) -> list[_Row]:
    return [rows[epoch] for epoch in sorted(rows, key=lambda epoch: epoch or 0)]


def _require_clear_epochs(cases: list[_Rows]) -> None:
    """For the cases that have a row for each epoch."""
    if not cases:
        return
    first = _ordered(cases[0])[0]
    time_column = first.table.time
    epoch_column = first.table.columns["epoch_id"]
    has_one_row_each = all(len(rows) == 1 for rows in cases)
    has_later_epochs = any(epoch and epoch > 1 for rows in cases for epoch in rows)
    with _naming_row(first.table, first.line):
        may_count_epochs = epoch_column.word == "epoch" and not epoch_column.is_overridden
        if may_count_epochs and has_one_row_each and has_later_epochs:
            why = "could count a run's epochs, or name one"
            raise unclear(epoch_column, why, "epochs", "epoch_id")
        if _may_be_cumulative(cases, time_column.role, has_later_epochs=has_later_epochs):
            why = "could be each epoch's time, or the time so far"
            raise unclear(time_column, why, "epoch_time", "cumulative_time")


def _may_be_cumulative(cases: list[_Rows], role: str | None, *, has_later_epochs: bool) -> bool:
    if role not in ("time", "total_time"):
        return False
    series = [[row.seconds for row in _ordered(rows) if row.seconds] for rows in cases]
    series = [times for times in series if len(times) > 1]
    if not series:
        return role == "total_time" and has_later_epochs
    growth = 1 if role == "total_time" else _CUMULATIVE_GROWTH
    return all(times == sorted(times) and times[-1] >= growth * times[0] for times in series)


def _timing(rows: _Rows) -> Timing:
    ordered = _ordered(rows)
    table, line, *_ = ordered[0]
    rounds = [row.seconds for row in ordered if row.seconds]
    failure = next((row.failure for row in ordered if row.failure), None)
    if table.time.role == "cumulative_time" and None not in rows and not failure:
        rounds = [now - before for before, now in itertools.pairwise([0, *rounds])]
        has_every_epoch = rows.keys() in (set(range(len(rows))), set(range(1, len(rows) + 1)))
        if not has_every_epoch or min(rounds) <= 0:
            with _naming_row(table, line):
                raise InputError("a cumulative time must rise, and have a row for every epoch.")
    loss = next((row.loss for row in reversed(ordered) if row.loss is not None), None)
    epochs = None if None in rows else len(rows)
    return Timing(table.path.name, [] if failure else rounds, epochs, loss, failure)
