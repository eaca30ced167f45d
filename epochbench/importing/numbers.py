"""Numbers and durations as people type them."""

import math
import re
from collections.abc import Iterable

from epochbench.errors import InputError

MISSING = {"", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "n/a", "#n/a", "na", "nan", "null", "none"}

_NUMBER = r"\d[\d.,]*(?:e[-+]?\d+)?|[.,]\d+"
_SECONDS_IN = {
    unit: seconds
    for units, seconds in {
        "us µs μs": 1e-6,
        "ms": 1e-3,
        "s sec secs second seconds": 1,
        "m min mins minute minutes": 60,
        "h hr hrs hour hours": 3600,
        "d day days": 86_400,
    }.items()
    for unit in units.split()
}


class Numbers:
    """Reads one file's numbers. A clear cell, such as `1,5`, settles what `1,234` means."""

    def __init__(self, cells: Iterable[str], delimiter: str, decimal: str | None = None) -> None:
        marks = {_evident_mark(_tidy(cell)) for cell in cells} - {None}
        self._decimal = decimal or (marks.pop() if len(marks) == 1 else None)
        self._decimal_is_given = decimal is not None
        # Semicolons come from places where a point may separate thousands.
        self._point_is_decimal = delimiter != ";" and not marks

    def number(self, cell: str) -> float:
        text = _tidy(cell)
        if not re.fullmatch(rf"[-+]?(?:{_NUMBER})", text):
            raise InputError(f"{cell!r} is not a number.")
        return self._read(text, _evident_mark(text))

    def count(self, cell: str) -> int:
        value = self.number(cell)
        if not (value.is_integer() and 0 <= value < 1e9):
            raise InputError(f"{cell!r} is not a whole number.")
        return int(value)

    def rate(self, cell: str) -> float:
        value = self.number(cell)
        if not 1e-6 <= value <= 1e9:
            raise InputError(f"{cell!r} cannot be a throughput. Write - for a run that has none.")
        return value

    def seconds(self, cell: str, unit: str = "s") -> float:
        """`59.01`, `59.01 s`, `1m41.687s`, `1:41.687`, `1:02:03`, or Slurm's `1-02:03:04`.

        In a column of hours, `1:30` is hours and minutes.
        """
        text = _tidy(cell)
        mark = _evident_mark(text)
        parts = _duration_parts(text, unit)
        if not parts or any(unit not in _SECONDS_IN for _, unit in parts):
            raise InputError(f"{cell!r} is not a time. Write it like 59.01 s, 1m41.7s or 1:41.7.")
        seconds = sum(self._read(number, mark) * _SECONDS_IN[unit] for number, unit in parts)
        if not 1e-9 <= seconds <= 1e9:
            raise InputError(f"{cell!r} cannot be a time. Write - for a run that has none.")
        return seconds

    def _read(self, text: str, evident: str | None) -> float:
        mark = self._decimal if self._decimal_is_given else evident or self._decimal
        if mark is None and ("," in text or ("." in text and not self._point_is_decimal)):
            raise InputError(
                f"in {text!r} the separator could be for decimals or thousands. Say which is "
                "decimal with --decimal . or --decimal ,"
            )
        mark = mark or "."
        thousands = "," if mark == "." else "."
        whole, _, fraction = text.partition(mark)
        is_grouped = re.fullmatch(rf"[-+]?\d{{1,3}}(?:[{thousands}]\d{{3}})+", whole)
        # A misplaced separator must make `float` fail.
        plain = whole.replace(thousands, "" if is_grouped else "?")
        try:
            value = float(f"{plain}.{fraction}" if fraction else plain)
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise InputError(f"{text!r} is not a number with {mark!r} as its decimal mark.")
        return value


def _duration_parts(text: str, column_unit: str) -> list[tuple[str, str]]:
    """Each number with its unit: `1m41s` is [("1", "m"), ("41", "s")]. Empty for other text."""
    clock = re.fullmatch(r"(?:(?:(\d+)-)?(\d+):)?(\d+):([0-5]\d(?:[.,]\d+)?)", text)
    if clock:
        ends_in_minutes = clock[2] is None and column_unit in ("h", "d")
        return list(zip(clock.groups("0"), "ddhm" if ends_in_minutes else "dhms", strict=True))
    if re.fullmatch(_NUMBER, text):
        return [(text, column_unit)]
    parts = re.findall(rf"({_NUMBER})([a-zµμ]+)", text)
    return parts if text == "".join(number + unit for number, unit in parts) else []


def _tidy(cell: str) -> str:
    """Lower case, without the spaces in `1 234` and `59 s`, or a spreadsheet's leading quote."""
    text = cell.lower().replace("\N{MINUS SIGN}", "-")[:200]
    text = re.sub(r"(?<=\d)[ '\N{RIGHT SINGLE QUOTATION MARK}](?=\d{3}(?!\d))", "", text)
    return re.sub(r"(?<=[a-z]) | (?=[a-zµμ])", "", text).lstrip("'")


def _evident_mark(text: str) -> str | None:
    """The decimal mark, if this one cell shows it."""
    marks = re.findall("[.,]", text)
    if not marks:
        return None
    if len(marks) > 1 and len(set(marks)) == 1:  # 1,234,567
        return "." if marks[0] == "," else ","
    could_be_thousands = re.fullmatch(r"[-+]?[1-9]\d{0,2}[.,]\d{3}[a-z]*", text)
    return None if could_be_thousands else str(marks[-1])
