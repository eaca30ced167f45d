"""Reads each row of a table as one run, or one epoch of a run."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from epochbench.errors import InputError
from epochbench.importing import captions, measures, names, statuses, unused
from epochbench.importing.cells import is_figure, is_missing
from epochbench.importing.columns import Row, Table
from epochbench.importing.keys import Given, Key, Keys
from epochbench.importing.measures import Measure
from epochbench.importing.numbers import Numbers
from epochbench.importing.titles import RATES, WHOLE_RUN, option
from epochbench.results.case_record import NoTime

Failure = tuple[NoTime, str]


class Reading(NamedTuple):
    table: Table
    row: Row
    key: Key
    epoch: int | None
    seconds: float | None = None
    loss: float | None = None
    failure: Failure | None = None


@contextmanager
def naming(table: Table, row: Row) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{table.path}, row {row.line}: {error}") from None


def read(table: Table, keys: Keys, numbers: Numbers) -> Iterator[Reading]:
    measured = []
    for row in table.rows:
        with naming(table, row):
            failure = _failure(table, row)
            measured.append((row, failure, [] if failure else _measures(table, row)))
    # A run that failed belongs with the others, whose cells may have said what is timed.
    roles = (measure.role for _, _, found in measured for measure in found)
    usual_role = next(roles, table.time.role or "epoch_time")
    for row, failure, found in measured:
        with naming(table, row):
            epoch = numbers.count(row.cells["epoch_id"]) if "epoch_id" in row.cells else None
            if failure:
                key = keys.of(table, row.cells, usual_role, numbers)
                yield Reading(table, row, key, epoch, failure=failure)
            for measure in found:
                key = keys.of(table, row.cells, measure.role, numbers)
                seconds = _seconds(table, measure, key, numbers)
                losses = measures.figures(row.cells.get("final_loss", ""))
                loss = numbers.number(losses[-1]) if losses and not is_missing(losses[-1]) else None
                yield Reading(table, row, key, epoch, seconds, loss)


def numbers_of(tables: list[Table], given: Given) -> Numbers:
    """For the tables of one file."""
    figures = [
        measures.without_ratio(figure)
        for table in tables
        for row in table.rows
        for figure in measures.figures(_time_cell(table, row))
    ]
    figures += [row.cells.get("final_loss", "") for table in tables for row in table.rows]
    others = []
    for table in tables:
        for column, cells in table.unused.items():
            if unused.shows_decimal_mark(column):
                others += cells
    return Numbers(figures, tables[0].delimiter, given.decimal, others)


def _time_cell(table: Table, row: Row) -> str:
    return row.cells[table.time.role or "time"]


def _failure(table: Table, row: Row) -> Failure | None:
    cell = _time_cell(table, row)
    status = row.cells.get("status", "")
    exit_code = row.cells.get("exit_code", "0")
    if status in ("0", "1") and table.columns["status"].word not in ("status", "state"):
        status = "yes" if status == "1" else "no"  # under a title such as `success`
    for words in cell, status:
        ending = statuses.read(words)
        if ending and ending != "passed":
            return ending, f"the source says: {words}"
    failed = row.cells.get("failed", "")
    if not (is_missing(failed) or failed.lower() in ("0", "false", "no", "n")):
        title = table.columns["failed"].title
        ending = statuses.read(title)
        return "oom" if ending == "oom" else "crashed", f"the source says: {title} is {failed}"
    if cell.startswith((">", "≥")) and table.time.role not in RATES:
        return "timeout", f"the source gives only a bound: {cell}"
    if exit_code not in ("0", "0:0", "0.0"):
        return "crashed", f"the source gives the exit code {exit_code or 'of no run that ended'}"
    if is_missing(cell):
        for words in *row.notes.values(), *row.footnotes:
            ending = statuses.read(words)
            if ending and ending != "passed":
                return ending, f"the source says: {words}"
        return "crashed", "the source gives no time: the run never finished"
    if "status" in row.cells and statuses.read(status) is None:
        # Where only failures are marked, an empty status is a success.
        marked = (statuses.read(other.cells["status"]) for other in table.rows)
        if not is_missing(status) or "passed" in marked:
            raise InputError(
                f"the status {status!r} is not known as a success. Write ok or failed, or take "
                f"every row as a success with {option(table.columns['status'], 'unused')}."
            )
    _require_no_doubt(row)
    return None


def _require_no_doubt(row: Row) -> None:
    for column, note in row.notes.items():
        if statuses.casts_doubt(note):
            raise InputError(
                f"the column {column.title!r} says {note[:60]!r}, so this time may not be a whole "
                f"run's. Write - for the time, or keep it with {option(column, 'unused')}."
            )
    for note in row.footnotes:
        statement = captions.read([note])
        changes_meaning = statement.units or statement.roles or statement.scale
        names_other_work = names.models_in(note) or names.hardware_in(note)
        if statuses.casts_doubt(note) or changes_meaning or names_other_work:
            raise InputError(
                f"its footnote, {note[:60]!r}, may change what its figure means. Put that in the "
                "table's cells, or delete the mark."
            )


def _measures(table: Table, row: Row) -> list[Measure]:
    """Several lines in a cell of times are repeats."""
    figures = measures.figures(_time_cell(table, row))
    if len(figures) > 1:
        has_other_lines = sum("\n" in cell for cell in row.cells.values()) > 1
        if has_other_lines or not all(map(is_figure, figures)):
            raise InputError("its cells have several lines. Give each run a row of its own.")
    unit = row.cells.get("unit", "")
    return [
        measures.read(figure, table.time, unit) for figure in figures or [_time_cell(table, row)]
    ]


def _seconds(table: Table, measure: Measure, key: Key, numbers: Numbers) -> float:
    """The time of one epoch, step, sample or token."""
    figure, role, unit = measure
    if role in RATES:
        in_a_round = key.global_batch if role.startswith("samples") else 1
        devices = key.topology.devices if role.endswith("per_device") else 1
        return (in_a_round or 1) / (numbers.rate(figure) * devices)
    seconds = numbers.seconds(figure, unit) / table.time.rounds
    if role == "device_time":
        seconds /= key.topology.devices
    if "epoch_id" in table.columns or role not in WHOLE_RUN:
        return seconds
    if key.epochs is None:
        raise InputError(
            "its time could be one epoch's or the whole run's. Give the run's --epochs, or "
            f"{option(table.time, 'epoch_time')}."
        )
    return seconds / key.epochs
