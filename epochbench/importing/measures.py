"""Reads the time or the throughput in a cell, by the units in it and around it."""

import re
from typing import NamedTuple

from epochbench.errors import InputError
from epochbench.importing import captions, cells, titles, wide
from epochbench.importing.sheet import Sheet
from epochbench.importing.titles import Column, unclear

_FIGURE = r"\d[\d.,]*"
# A spread, or a speedup in brackets. Neither changes the figure before it.
_SPREAD = re.compile(
    rf"\s*\(?(?:±|\+/?-|\$?\\pm\$?)\s*{_FIGURE}(?: ?%)?\)?"
    rf"|\s*[(\[](?:(?:sd|std|n)[ =:]*)?[-+x]?{_FIGURE} ?[x\N{{MULTIPLICATION SIGN}}%]?[)\]]"
    r"|\s*\((?:baseline|ref|reference|best)\)",
    re.IGNORECASE,
)
_WITH_RATIO = re.compile(r"(.*\d(?: ?[kKM](?![a-z]))?) ?([^\W\d]+(?: ?/ ?| per )[\w/ ]+)")
_OPEN_WORDS = "time", "duration", "runtime", "elapsed", "elapsed_time", "throughput", wide.VALUES


class Measure(NamedTuple):
    figure: str  # a number, or a duration with its own units
    role: str
    unit: str


def with_captions(column: Column, sheet: Sheet) -> Column:
    """Fills in what the title leaves open from the text around the table."""
    own_text = [line for line in sheet.below if not cells.footnote(line)]
    statement = captions.read([*sheet.headings, *sheet.above, *own_text])
    if column.is_overridden and (column.unit or column.role in titles.RATES):
        return column
    if _is_open(column) and len(statement.roles) == 1:
        (role,) = statement.roles
        is_rate = role in titles.RATES
        if not column.role or is_rate == (column.role in titles.RATES):
            column = column._replace(role=role)
    if statement.scale and not column.is_overridden:
        why = f"may be scaled, as the text beside it says {statement.scale!r}"
        raise unclear(column, f"{why}. If so, convert it", column.role or "epoch_time")
    if column.role in titles.RATES:
        if statement.is_per_device and f"{column.role}_per_device" in titles.RATES:
            return column._replace(role=f"{column.role}_per_device")
        return column
    if column.unit:
        return column
    units = statement.units
    if not units:
        general = (line for line in sheet.elsewhere if re.search(r"(?i)\b(all|every)\b", line))
        units = captions.read(general).units
    if not units:
        others = (line for line in sheet.elsewhere if not cells.footnote(line))
        units = captions.read(others).units | {"s"}
    if len(units) > 1 and not _has_own_units(column, sheet):
        roles = (f"{column.role or 'epoch_time'} ({unit})" for unit in sorted(units))
        raise unclear(column, "has no unit, and the file's text leaves it open", *roles)
    return column._replace(unit=min(units))


def _has_own_units(column: Column, sheet: Sheet) -> bool:
    index = sheet.header.index(column.title)
    return not any(re.fullmatch(_FIGURE, row[index]) for _, row in sheet.rows)


def _is_open(column: Column) -> bool:
    """Whether the title leaves open what is timed."""
    return column.word in _OPEN_WORDS and not column.is_overridden


def figures(cell: str) -> list[str]:
    """One for each line: `12.3 ± 0.4` is `12.3`."""
    text = _SPREAD.sub("", cell[:500].replace("$", ""))
    return [line.lstrip("~≈ ") for line in text.split("\n") if line.strip()]


def without_ratio(figure: str) -> str:
    """`410 img/s` is `410`."""
    match = _WITH_RATIO.fullmatch(figure)
    return match[1] if match else figure


def read(figure: str, column: Column, row_unit: str) -> Measure:
    """The cell's own unit comes first, then its row's, and then its column's."""
    role = column.role
    unit = column.unit or "s"
    with_ratio = _WITH_RATIO.fullmatch(figure)
    own_unit = row_unit
    if with_ratio:
        figure, own_unit = with_ratio.groups()
    if titles.unit(own_unit) and role not in titles.RATES:
        unit = titles.unit(own_unit) or unit
    elif not cells.is_missing(own_unit):
        stated = titles.read(own_unit, {})
        if stated.role not in titles.TIMES:
            raise InputError(f"{own_unit!r} is no unit of a time or a throughput, such as ms/step.")
        if not (_is_open(column) or _agree(stated.role, role)):
            raise InputError(f"{own_unit!r} is not a unit of {column.title!r}, which is {role}.")
        keeps_per_device = role == f"{stated.role}_per_device"
        role = role if keeps_per_device else stated.role
        unit = stated.unit or unit
    if not role:
        roles = "epoch_time", "total_time", "step_time (ms)", "samples_per_second"
        raise unclear(
            column, "stands for the table's figures, and nothing says what they are", *roles
        )
    return Measure(figure, role, unit)


def _agree(first: str | None, second: str | None) -> bool:
    is_step = {first, second} == {"step_time", "steps_per_second"}  # tqdm switches between them
    return first == second or is_step or second == f"{first}_per_device"
