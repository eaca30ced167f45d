"""Numbers and durations as people type them."""

import math
import re
from collections.abc import Iterable

from epochbench.errors import InputError

_NUMBER = r"\d[\d.,]*(?:e[-+]?\d+)?|[.,]\d+"
_SECONDS_IN = {
    unit: seconds
    for units, seconds in {
        "us µs μs": 1e-6,
        "ms msec millisecond milliseconds": 1e-3,
        "s sec secs second seconds": 1,
        "m min mins minute minutes": 60,
        "h hr hrs hour hours": 3600,
        "d day days": 86_400,
    }.items()
    for unit in units.split()
}


class Numbers:
    """Reads one file's numbers. A clear cell, such as `1,5`, settles what `1,234` means.

    The `cells` that are read as figures are heard first, and then the file's `others`.
    """

    def __init__(
        self,
        cells: Iterable[str],
        delimiter: str,
        decimal: str | None = None,
        others: Iterable[str] = (),
    ) -> None:
        figures = [_tidy(cell) for cell in cells]
        marks = _evident_marks(figures)
        if not marks:
            marks = _evident_marks(_tidy(cell.strip("$€£% ")) for cell in others)
            if delimiter == "," and "," in marks:  # "0,1" may as well be a list
                marks.add(".")
        # Beside 640, the figure 2.469 is more likely to be thousands than a 250th as large.
        has_hundreds = any(re.fullmatch(r"[1-9]\d\d[a-z]*", figure) for figure in figures)
        if not marks and has_hundreds and delimiter != ";" and "." not in "".join(figures):
            marks = {"."}
        self._decimal = decimal or (next(iter(marks)) if len(marks) == 1 else None)
        self._decimal_is_given = decimal is not None
        # Semicolons come from places where a point may separate thousands.
        self._point_is_decimal = delimiter != ";" and not marks and not has_hundreds

    def number(self, cell: str) -> float:
        text = _tidy(cell)
        if not re.fullmatch(rf"[-+]?(?:{_NUMBER})", text):
            raise InputError(f"{cell!r} is not a number.")
        return self._read(text, _evident_mark(text))

    def count(self, cell: str) -> int:
        is_grouped = re.fullmatch(r"[1-9]\d{0,2}[.,](?!000)\d{3}", cell)  # a count has no fraction
        value = self.number(re.sub("[.,]", "", cell) if is_grouped else cell)
        if not (value.is_integer() and 0 <= value < 1e9):
            raise InputError(f"{cell!r} is not a whole number.")
        return int(value)

    def rate(self, cell: str) -> float:
        factor = {"k": 1e3, "K": 1e3, "M": 1e6}.get(cell[-1:], 1)
        value = factor * self.number(cell[:-1].rstrip() if factor > 1 else cell)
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
            raise InputError(
                f"{cell!r} is not a time. Write it like 59.01 s, 1m41.7s or 1:41.7, or write - for "
                "a run that has none."
            )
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
    text = re.sub(r"^(\d+)days?,?(?=\d+:)", r"\1-", text)  # Python's and pandas' timedelta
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


def _evident_marks(texts: Iterable[str]) -> set[str]:
    """Of the texts that are numbers or times. A date or a version shows nothing."""
    number = r"(?:\d+|\d{1,3}(?:,\d{3})+|\d{1,3}(?:\.\d{3})+)(?:[.,]\d+)?(?:e[-+]?\d+)?"
    figure = re.compile(rf"[-+]?(?:\d+[-:a-z]+){{0,3}}(?:{number}|[.,]\d+)[a-zµμ]*")
    return {mark for text in texts if figure.fullmatch(text) and (mark := _evident_mark(text))}


def _evident_mark(text: str) -> str | None:
    """The decimal mark, if this one cell shows it."""
    marks = re.findall("[.,]", text)
    if not marks:
        return None
    if len(marks) > 1 and len(set(marks)) == 1:  # 1,234,567
        return "." if marks[0] == "," else ","
    could_be_thousands = re.fullmatch(r"[-+]?[1-9]\d{0,2}[.,]\d{3}[a-z]*", text)
    return None if could_be_thousands else str(marks[-1])
