"""Finds the tables in a CSV or Markdown file, each with the text around it."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from epochbench import files
from epochbench.errors import InputError
from epochbench.importing import captions, cells, markdown, names, titles, wide
from epochbench.importing.markdown import Heading, Record

LARGEST_MIB = 8

_LARGEST_MARKDOWN_LINES = 10_000
_HEADER_WITHIN_LINES = 50
_MOST_COLUMNS = 200
_MOST_TABLES = 200
_MARKDOWN_RULE = re.compile(r"(?m)^(?=.*\|)(?=.*-)[ \t|:>-]+$")
_RULE = re.compile(r"[-=+|:\s\u2500-\u257f]{6,}")
_OTHER_UNIT = re.compile(r"[(\[]?([$€£%]|[GM]i?B|k?Wh?)[)\]]?")
_SPACES = " "  # as a delimiter: columns that are lined up


@dataclass
class Sheet:
    path: Path
    delimiter: str
    header: list[str]
    rows: list[Record] = field(default_factory=list)  # as wide as the header
    headings: list[str] = field(default_factory=list)  # the outermost first
    above: list[str] = field(default_factory=list)  # the text since the last table or heading
    below: list[str] = field(default_factory=list)
    elsewhere: list[str] = field(default_factory=list)  # all of the file's text
    commented: list[int] = field(default_factory=list)  # lines that look like runs
    other_tables: list[int] = field(default_factory=list)  # the lines of headers without a time


class _Header(NamedTuple):
    """A line that reads as a header under one delimiter. The likeliest sorts first."""

    lacks_rows: bool
    has_other_delimiter: bool
    is_lined_up: bool
    line: int
    delimiter: str


def read(path: Path, overrides: titles.Overrides) -> list[Sheet]:
    text = _decode(files.read_bytes(path, limit_mib=LARGEST_MIB))
    text = re.sub("\r\n?", "\n", text)
    text = re.sub(r"(?m)^ *```.*", "", text)  # a code fence around the table
    # What a comment hides is no part of the page. Its lines stay, to keep the rows' numbers.
    text = re.sub(r"(?s)<!--.*?(?:-->|\Z)", lambda hidden: "\n" * hidden[0].count("\n"), text)

    # A header has a time and one more known title. Failing that, a time alone will do.
    for fewest_roles in (2, 1):
        finder = _Finder(path, overrides, fewest_roles)
        if _MARKDOWN_RULE.search(text):
            finder.read_markdown(text)
        if not finder.sheets:
            finder = _Finder(path, overrides, fewest_roles)
            finder.read_delimited(text)
        if finder.sheets:
            return [sheet for sheet in finder.sheets if sheet.rows] or finder.sheets[:1]
    raise InputError(
        f"{path} has no header row with a column of times, such as epoch_time, total_time, "
        "step_time or samples_per_second. Name yours with --column TITLE=ROLE, as in "
        "--column 'Dauer=epoch_time (min)'. Save a workbook as CSV first."
    )


def _decode(raw: bytes) -> str:
    """Excel saves CSV as Windows-1252. A binary file, such as a workbook, has no text."""
    with suppress(UnicodeDecodeError):
        return files.decode(raw)
    with suppress(UnicodeDecodeError):
        return raw.decode("cp1252")
    return ""


class _Finder:
    """Goes through a file once. A header or a title between rows begins another table."""

    def __init__(self, path: Path, overrides: titles.Overrides, fewest_roles: int) -> None:
        self.sheets: list[Sheet] = []
        self._path = path
        self._overrides = overrides
        self._fewest_roles = fewest_roles
        self._headings: list[Heading] = []
        self._text: list[str] = []  # since the last row or heading
        self._all_text: list[str] = []
        self._open: Sheet | None = None  # the table that further rows or notes belong to

    def read_markdown(self, text: str) -> None:
        if text.count("\n") > _LARGEST_MARKDOWN_LINES:
            limit = f"{_LARGEST_MARKDOWN_LINES:,} lines"
            raise InputError(f"{self._path} is over Markdown's limit of {limit}.")
        other_tables = []
        for part in markdown.parts(text):
            if isinstance(part, str):
                self._note(part)
            elif isinstance(part, Heading):
                self._close()
                outer = [heading for heading in self._headings if heading.level < part.level]
                self._headings = [*outer, part]
                self._all_text.append(part.text)
            elif self._is_header(part[0].cells):
                self._begin(part[0].cells, "|")
                self._read_rows(part[1:], "|")
            else:
                self._close()
                if any(cells.is_figure(cell) for _, row in part[1:] for cell in row):
                    other_tables.append(part[0].line)
        self._close()
        if self.sheets:
            self.sheets[0].other_tables = other_tables

    def read_delimited(self, text: str) -> None:
        lines = text.replace("\u2502", "|").replace("\u2503", "|").split("\n")
        headers = (self._first_header(lines, delimiter) for delimiter in f",;\t|{_SPACES}")
        best = min(filter(None, headers), default=None)
        if not best:
            return
        records = list(self._records(lines, best.delimiter))
        for record in records:
            if record.line < best.line:
                self._note(_as_text(record.cells))
            elif record.line == best.line:
                self._begin(record.cells, best.delimiter)
        self._read_rows((record for record in records if record.line > best.line), best.delimiter)
        self._close()

    def _first_header(self, lines: list[str], delimiter: str) -> _Header | None:
        try:
            first = list(self._records(lines[:_HEADER_WITHIN_LINES], delimiter))
        except InputError:
            return None
        for line, row in first:
            if not self._is_header(row):
                continue
            following = [other.cells for other in first if other.line > line and any(other.cells)]
            # A title such as `Time, by strategy` is followed by the header, and not by figures.
            nearby = [*row[1:], *(following[0] if following else [])]
            has_figures = any(map(cells.is_figure, nearby))
            if not has_figures and any(map(self._is_header, following[:3])):
                continue
            others = set(";\t|") - {delimiter}
            return _Header(
                lacks_rows=all(len(after) < 2 for after in following),
                has_other_delimiter=not others.isdisjoint(lines[line - 1].strip()),
                is_lined_up=delimiter == _SPACES,
                line=line,
                delimiter=delimiter,
            )
        return None

    def _records(self, lines: list[str], delimiter: str) -> Iterator[Record]:
        if delimiter == _SPACES:
            lines = [re.sub(r"(?<=\S) {2,}", "\t", line.strip()) for line in lines]
        elif delimiter == "|":
            lines = [re.sub(r"^\s*\|", "", line) for line in lines]
        if delimiter in (_SPACES, "|"):
            lines = ["-" if _RULE.fullmatch(line) else line for line in lines]
        reader = csv.reader(
            io.StringIO("\n".join(lines)),
            delimiter=delimiter.replace(_SPACES, "\t"),
            skipinitialspace=True,
        )
        try:
            for row in reader:
                if row != ["-"]:
                    yield Record(reader.line_num, list(map(cells.clean, row)))
        except csv.Error as error:
            raise InputError(f"{self._path}, row {reader.line_num}: {error}.") from None

    def _is_header(self, row: list[str]) -> bool:
        header = _titles(row[:_MOST_COLUMNS])
        if sum(map(bool, header)) < 2:
            return False
        roles = {titles.read(title, self._overrides).role for title in header} - {None}
        if not roles.isdisjoint(titles.TIMES):
            return len(roles) >= self._fewest_roles and not _has_times(row)
        says_times = captions.read(self._context()).roles or wide.VALUES in self._overrides
        is_likely = bool(says_times) or self._fewest_roles == 1
        return is_likely and wide.is_wide(header, self._overrides)

    def _context(self) -> list[str]:
        return [*(heading.text for heading in self._headings), *self._text]

    def _note(self, line: str) -> None:
        if line and not line.lower().startswith("sep="):
            self._text.append(line)
            self._all_text.append(line)

    def _begin(self, row: list[str], delimiter: str) -> None:
        if len(self.sheets) >= _MOST_TABLES:
            raise InputError(f"{self._path} has over {_MOST_TABLES} tables. Split it.")
        header = _titles(row)
        width = max(index for index, title in enumerate(header) if title) + 1
        footnotes = [line for line in self._text if cells.footnote(line)]
        if self._open:
            self._open.below += footnotes
        self._open = Sheet(
            self._path,
            delimiter,
            header[:width],
            headings=[heading.text for heading in self._headings],
            above=[line for line in self._text if line not in footnotes],
            elsewhere=self._all_text,
        )
        self.sheets.append(self._open)
        self._text = []

    def _close(self) -> None:
        if self._open:
            self._open.below += self._text
        self._open = None
        self._text = []

    def _read_rows(self, records: Iterable[Record], delimiter: str) -> None:
        follows_gap = False
        for line, row in records:
            sheet = self._open
            assert sheet
            if not any(row):
                follows_gap = True
                continue
            if _titles(row)[: len(sheet.header)] == sheet.header:
                if self._text or follows_gap:  # otherwise two files were joined
                    self._begin(row, delimiter)
            elif _is_comment(sheet, row, self._overrides):
                self._comment(sheet, line, row)
            elif _is_text(sheet, row, self._overrides):
                self._note(_as_text(row))
            elif not sheet.rows and _is_units(row):
                for index, unit in enumerate(row[: len(sheet.header)]):
                    if _is_time_unit(unit):
                        sheet.header[index] += f" ({unit.strip('()[]')})"
            elif self._is_next_header(sheet, row, follows_gap=follows_gap):
                self._begin(row, delimiter)
            else:
                self._add(sheet, Record(line, row))
            follows_gap = False

    def _is_next_header(self, sheet: Sheet, row: list[str], *, follows_gap: bool) -> bool:
        if _has_times(row) or not self._is_header(row):
            return False
        # In a transposed table, `Strategy, single, ddp` is a row.
        return follows_gap or bool(self._text) or not wide.is_wide(sheet.header, self._overrides)

    def _comment(self, sheet: Sheet, line: int, row: list[str]) -> None:
        text = _as_text(row)
        if len(row) >= len(sheet.header) and any(map(cells.is_figure, row[1:])):
            sheet.commented.append(line)
        elif names.models_in(text) or names.hardware_in(text) or captions.read([text]).units:
            self._note(text)
        else:
            self._all_text.append(text)

    def _add(self, sheet: Sheet, record: Record) -> None:
        if self._text:  # a title between rows
            shared_text = sheet.above if not sheet.rows else []
            self.sheets.append(
                replace(sheet, rows=[], above=shared_text + self._text, below=[], commented=[])
            )
            sheet = self._open = self.sheets[-1]
            self._text = []
        width = len(sheet.header)
        if any(record.cells[width:]):
            raise InputError(
                f"{self._path}, row {record.line}, has more cells than the header. If a number has "
                "a decimal comma, put it in quotes or separate the cells with semicolons."
            )
        if sheet.delimiter == _SPACES and len(record.cells) < width:
            raise InputError(
                f"{self._path}, row {record.line}, has fewer cells than the header. Write - in "
                "each empty cell."
            )
        sheet.rows.append(Record(record.line, (record.cells + [""] * width)[:width]))


def _titles(row: list[str]) -> list[str]:
    return [cells.without_marks(cell).replace("\n", " ") for cell in row]


def _as_text(row: list[str]) -> str:
    return ", ".join(filter(None, row)).lstrip("# ").replace("\n", " ")


def _has_times(row: list[str]) -> bool:
    return any(re.fullmatch(r"[\d.,: ]*\d[.,:]\d+ ?[a-z]{0,3}|\d{2,}", cell) for cell in row)


def _is_units(row: list[str]) -> bool:
    """Whether it is a header's second row."""
    has_unit = any(_is_time_unit(cell) or _OTHER_UNIT.fullmatch(cell) for cell in row)
    return has_unit and not any(map(cells.is_figure, row)) and not names.is_strategy(row[0])


def _is_time_unit(cell: str) -> bool:
    return bool(titles.unit(cell)) or titles.read(cell, {}).role in titles.TIMES


def _is_comment(sheet: Sheet, row: list[str], overrides: titles.Overrides) -> bool:
    """`#3` and `#N/A` are cells like any other, unless the column holds numbers."""
    if not row[0].startswith("#") or sheet.delimiter == "|":
        return False
    role = titles.read(sheet.header[0], overrides).role
    holds_text = role in (None, "hardware", "model", "strategy", "repeat")
    has_figure = any(map(cells.is_figure, row[1:]))
    return not (holds_text and has_figure and re.match(r"#(\d|N/A$)", row[0]))


def _is_text(sheet: Sheet, row: list[str], overrides: titles.Overrides) -> bool:
    """Whether it is a title or a note, and not a run that has only its name."""
    if cells.footnote(row[0]) and not _has_times(row[1:]):
        return True
    if any(row[1:]) or row[0].isdigit():
        return False
    role = titles.read(sheet.header[0], overrides).role
    if len(sheet.header) > 2 or len(row) == 1:
        return not (role == "strategy" and names.is_strategy(row[0]) and len(row) > 1)
    return role not in ("hardware", "model") and not names.is_strategy(row[0])
