"""Gathers the tables' rows into cases, each with its repeats and their epochs."""

import itertools
from collections import defaultdict
from statistics import fmean
from typing import NamedTuple

from epochbench.errors import InputError
from epochbench.importing import keys, rows
from epochbench.importing.columns import Table
from epochbench.importing.keys import Given, Key, Keys
from epochbench.importing.origins import FILE, HEADING
from epochbench.importing.rows import Failure, Reading, naming
from epochbench.importing.titles import unclear

MOST_CASES = 10_000

# A time that rises in every row, and by this much in all, is likely a running total.
_CUMULATIVE_GROWTH = 1.5
# Rows that are further apart than this are repeats only if a column says so.
_WIDEST_REPEATS = 1.5


class Timing(NamedTuple):
    source: str
    rounds: list[float]  # of all repeats
    repeats: list[float]  # the mean round of each
    epochs: int | None  # if each epoch has a row
    final_loss: float | None
    failure: Failure | None
    remarks: list[str]


_Run = list[Reading]  # one row, or a row for each epoch in their order


def read(tables: list[Table], given: Given) -> dict[Key, Timing]:
    all_keys = Keys(tables, given)
    readings: list[Reading] = []
    for _, of_file in itertools.groupby(tables, key=lambda table: table.path):
        own = list(of_file)
        numbers = rows.numbers_of(own, given)
        for table in own:
            readings += rows.read(table, all_keys, numbers)
    settled = keys.settled([reading.key for reading in readings], given)
    cases: defaultdict[Key, list[Reading]] = defaultdict(list)
    for reading in readings:
        cases[settled[reading.key]].append(reading)
    if len(cases) > MOST_CASES:
        raise InputError(f"one import takes up to {MOST_CASES:,} cases. Split the table.")
    runs = {key: _runs(own) for key, own in cases.items()}
    _require_clear_epochs([run for own in runs.values() for run in own if run[0].epoch is not None])
    return {key: _timing(own) for key, own in runs.items()}


def _runs(readings: list[Reading]) -> list[_Run]:
    """The second row for an epoch, or for a whole run, belongs to a second repeat."""
    runs: defaultdict[tuple[object, ...], _Run] = defaultdict(list)
    first_rows: dict[int | None, Reading] = {}
    occurrences: defaultdict[tuple[object, ...], int] = defaultdict(int)
    for reading in readings:
        if (reading.epoch is None) != (readings[0].epoch is None):
            raise _repeats(reading, readings[0], "Only one of them has a row for each epoch.")
        _require_repeat(reading, first_rows.setdefault(reading.epoch, reading))
        label = reading.row.cells.get("repeat")
        occurrences[label, reading.epoch] += 1
        runs[label, occurrences[label, reading.epoch]].append(reading)
    return [sorted(run, key=lambda reading: reading.epoch or 0) for run in runs.values()]


def _require_repeat(reading: Reading, first: Reading) -> None:
    table = reading.table
    left_out = {column.title for column in table.unused if column.is_overridden}
    origin = HEADING if first.table.path == table.path else FILE
    if first.table is not table and origin not in left_out:
        advice = (
            f"If they are repeats, give --column {origin}=unused. Otherwise say what the {origin} "
            f"names, as in --column {origin}=hardware."
        )
        raise _repeats(reading, first, advice)
    for column, cell in reading.row.others.items():
        if cell != first.row.others.get(column, cell) and reading.seconds and first.seconds:
            with naming(table, reading.row):
                why = f"tells this row from row {first.row.line}, which is otherwise the same case"
                raise unclear(column, why, "setting", "strategy", "hardware", "unused")
    times = sorted(filter(None, [reading.seconds, first.seconds]))
    label = reading.row.cells.get("repeat")
    is_labelled = label != first.row.cells.get("repeat")
    if times and times[-1] > _WIDEST_REPEATS * times[0] and not is_labelled:
        advice = (
            f"Its time differs by a factor of {times[-1] / times[0]:.2g}. Add a column that tells "
            "them apart: run for repeats, or model, hardware or setting for other work."
        )
        raise _repeats(reading, first, advice)


def _repeats(reading: Reading, first: Reading, advice: str) -> InputError:
    return InputError(
        f"{reading.table.path}, row {reading.row.line}: it repeats the case in {first.table.path}, "
        f"row {first.row.line}. {advice}"
    )


def _require_clear_epochs(runs: list[_Run]) -> None:
    """For the runs that have a row for each epoch."""
    if not runs:
        return
    first = runs[0][0]
    time_column = first.table.time
    epoch_column = first.table.columns["epoch_id"]
    has_one_row_each = all(len(run) == 1 for run in runs)
    has_later_epochs = any((reading.epoch or 0) > 1 for run in runs for reading in run)
    with naming(first.table, first.row):
        may_count_epochs = epoch_column.word == "epoch" and not epoch_column.is_overridden
        is_whole_run = time_column.role in ("time", "total_time")
        if may_count_epochs and has_one_row_each and has_later_epochs and is_whole_run:
            why = "could count a run's epochs, or name one"
            raise unclear(epoch_column, why, "epochs", "epoch_id")
        if _may_be_cumulative(runs, time_column.role, has_later_epochs=has_later_epochs):
            why = "could be each epoch's time, or the time so far"
            raise unclear(time_column, why, "epoch_time", "cumulative_time")


def _may_be_cumulative(runs: list[_Run], role: str | None, *, has_later_epochs: bool) -> bool:
    if role not in ("time", "total_time"):
        return False
    series = [[reading.seconds for reading in run if reading.seconds] for run in runs]
    series = [times for times in series if len(times) > 1]
    if not series:
        return role == "total_time" and has_later_epochs
    growth = 1 if role == "total_time" else _CUMULATIVE_GROWTH
    return all(times == sorted(times) and times[-1] >= growth * times[0] for times in series)


def _timing(runs: list[_Run]) -> Timing:
    """A repeat that failed is left out, with a remark, if another has a time."""
    failures = [next((row.failure for row in run if row.failure), None) for run in runs]
    passed = [run for run, failure in zip(runs, failures, strict=True) if not failure]
    first = (passed or runs)[0]
    source = first[0].table.path.name
    epochs = None if first[0].epoch is None else len(first)
    if not passed:
        return Timing(source, [], [], epochs, None, failures[0], [])
    for run in passed:
        if len(run) != len(first):
            raise _repeats(run[0], first[0], "The repeats have different numbers of epochs.")
    rounds = list(map(_rounds, passed))
    last_losses = [[row.loss for row in run if row.loss is not None][-1:] for run in passed]
    losses = list(itertools.chain(*last_losses))
    remarks = [f"a repeat is left out, as {failure[1]}" for failure in failures if failure]
    remarks += [
        f"the source notes: {n}" for run in passed for row in run for n in row.row.footnotes
    ]
    return Timing(
        source,
        rounds=list(itertools.chain(*rounds)),
        repeats=list(map(fmean, rounds)),
        epochs=epochs,
        final_loss=fmean(losses) if losses else None,
        failure=None,
        remarks=list(dict.fromkeys(remarks)),
    )


def _rounds(run: _Run) -> list[float]:
    first = run[0]
    times = [reading.seconds or 0 for reading in run]
    if first.table.time.role != "cumulative_time" or first.epoch is None:
        return times
    rounds = [now - before for before, now in itertools.pairwise([0, *times])]
    has_every_epoch = first.epoch <= 1 and run[-1].epoch == first.epoch + len(run) - 1
    if not has_every_epoch or min(rounds) <= 0:
        with naming(first.table, first.row):
            raise InputError("a cumulative time must rise, and have a row for every epoch.")
    return rounds
