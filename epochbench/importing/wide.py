"""Turns a table with a column for each size, strategy or run into one with a row for each."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from epochbench.errors import InputError
from epochbench.importing import cells, names, sizes, titles
from epochbench.importing.markdown import Record

VALUES = "cells"  # the title of the figures, where the header gives none
TITLES = "titles"  # the title of what tells the columns apart, where that is not known


class _Split(NamedTuple):
    """`2 GPUs (s)` is the value `2 GPUs` and the rest `(s)`."""

    value: str
    rest: str


class _Spread(NamedTuple):
    title: str  # of the new column, which holds what the titles held
    values: dict[int, str]  # by the index of the column
    measure: str  # the title of the figures


def is_wide(header: Sequence[str], overrides: titles.Overrides) -> bool:
    return _spread(header, overrides) is not None


def as_long(
    header: list[str], rows: list[Record], overrides: titles.Overrides
) -> tuple[list[str], list[Record]]:
    """An empty cell is a combination that was not run."""
    has_time_row = any(titles.read(row[0], overrides).role in titles.TIMES for _, row in rows[:20])
    if (
        has_time_row
        and is_wide(header, overrides)
        and len({row[0] for _, row in rows}) == len(rows)
    ):
        return _transposed(header, rows)
    spread = _spread(header, overrides)
    if not spread:
        return header, rows
    if len(set(spread.values.values())) < len(spread.values):
        raise InputError(
            "several of its columns have one title. If the line above tells them apart, make a "
            "table of each group."
        )
    kept = [index for index in range(len(header)) if index not in spread.values]
    long_rows = [
        Record(line, [*(row[other] for other in kept), value, row[index]])
        for line, row in rows
        for index, value in spread.values.items()
        if not cells.is_missing(row[index])
    ]
    kept_titles = [_corner(header[index])[0] if index == 0 else header[index] for index in kept]
    return [*kept_titles, spread.title, spread.measure], long_rows


def _transposed(header: list[str], rows: list[Record]) -> tuple[list[str], list[Record]]:
    """For a table whose titles run down its first column."""
    first, *others = zip(header, *(row for _, row in rows), strict=True)
    return list(first), [Record(rows[0].line, list(column)) for column in others]


def _corner(title: str) -> tuple[str, str]:
    r"""`strategy \ GPUs` is the title of the rows, and that of the columns."""
    parts = re.split(r" ?\\ ?| / ", title, maxsplit=1)
    is_corner = len(parts) == 2 and titles.read(title, {}).role is None
    return (parts[0], parts[1]) if is_corner else (title, "")


def _spread(header: Sequence[str], overrides: titles.Overrides) -> _Spread | None:
    columns = [titles.read(title, overrides) for title in header]
    has_times = any(column.role in titles.TIMES for column in columns)
    unknown = {
        index: column.title
        for index, column in enumerate(columns)
        if column.title and not column.role and not column.is_overridden
    }
    splitters: dict[str, Callable[[str], _Split | None]] = {
        "topology": _size,
        "repeat": _numbered("run|trial|rep|repeat|seed|try"),
        "epoch_id": _numbered("epoch|ep"),
        "strategy": _named(names.is_strategy),
        "hardware": _named(lambda name: names.role_of({name}) == "hardware"),
        "model": _named(lambda name: names.role_of({name}) == "model"),
    }
    row_title, column_title = _corner(header[0])
    if not row_title or titles.read(row_title, overrides).role:  # or `ddp,1,100` would be a header
        splitters[column_title or TITLES] = _number
    for title, split in splitters.items():
        by_measure: defaultdict[str, dict[int, str]] = defaultdict(dict)
        for index, whole in unknown.items():
            parts = split(whole)
            measure = parts and _measure(parts.rest)
            if parts and measure:
                by_measure[measure][index] = parts.value
        groups = [(measure, values) for measure, values in by_measure.items() if len(values) > 1]
        # Beside a column of times, `run 1` and `run 2` are the runs of which it is the mean.
        if groups and not has_times:
            measure, values = min(groups, key=lambda group: _preference(group[0]))
            return _Spread(title, values, measure)
    return None


def _measure(rest: str) -> str | None:
    """The title for the figures, or None if they are no times."""
    rest = rest.strip(" _-:,@")
    if not rest:
        return VALUES
    if titles.unit(rest):
        return f"{VALUES} ({titles.unit(rest)})"
    return rest if titles.read(rest, {}).role in titles.TIMES else None


def _preference(measure: str) -> int:
    role = titles.read(measure, {}).role
    return titles.TIMES.index(role) if role in titles.TIMES else len(titles.TIMES)


def _size(title: str) -> _Split | None:
    size = sizes.find(title)
    if not size.counts:
        return None
    if _measure(size.rest):
        words = (f"{count} {_SIZE_WORDS[role]}" for role, count in size.counts.items())
        return _Split(", ".join(words), size.rest)
    name, unit = _without_unit(title)
    return _Split(name, unit) if names.role_of({sizes.find(name).rest}) else None


_SIZE_WORDS = {"nodes": "nodes", "devices_per_node": "devices per node", "devices": "devices"}


def _without_unit(title: str) -> _Split:
    match = re.fullmatch(r"(.+?) ?([(\[].*[)\]])", title)
    return _Split(match[1], match[2]) if match and _measure(match[2]) else _Split(title, "")


def _numbered(words: str) -> Callable[[str], _Split | None]:
    def split(title: str) -> _Split | None:
        match = re.search(rf"(?<![a-z])(?:{words})[ _#]*(\d+)(?!\d)", title, re.IGNORECASE)
        if not match:
            return None
        return _Split(match[1], title[: match.start()] + title[match.end() :])

    return split


def _named(is_name: Callable[[str], bool]) -> Callable[[str], _Split | None]:
    def split(title: str) -> _Split | None:
        """The name may come before the measure or after it: `DDP time (s)`, `time_ddp`."""
        gaps = [gap.start() for gap in re.finditer(r"[ _]", title[:80])]
        candidates = [_Split(title[:gap], title[gap:]) for gap in gaps]
        candidates += [_Split(title[gap:].strip(" _()"), title[:gap]) for gap in reversed(gaps)]
        for name, rest in candidates:
            if _measure(rest) and is_name(name):
                return _Split(name, rest)
        is_other_figure = re.search(r"(?i)speed.?up|effic|mem|cost|loss|%", title)
        return _Split(title, "") if is_name(title) and not is_other_figure else None

    return split


def _number(title: str) -> _Split | None:
    return _Split(title, "") if re.fullmatch(r"[1-9]\d{0,5}", title) else None
