"""Finds the tables in a CSV or Markdown file, as people and spreadsheets save one."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

from epochbench import files
from epochbench.errors import InputError
from epochbench.importing import titles

LARGEST_MIB = 8

_LARGEST_MARKDOWN_LINES = 10_000
_HEADER_WITHIN_LINES = 50
_MOST_COLUMNS = 200
_MARKDOWN_RULE = re.compile(r"(?m)^(?=.*\|)(?=.*-)[ \t|:-]+$")

_Records = list[tuple[int, list[str]]]  # the header first, each with its line


@dataclass(frozen=True)
class Sheet:
    path: Path
    delimiter: str
    header: list[str]
    rows: dict[int, list[str]]  # by line, and as wide as the header


def read(path: Path, overrides: titles.Overrides) -> list[Sheet]:
    text = _decode(files.read_bytes(path, limit_mib=LARGEST_MIB))
    text = re.sub("\r\n?", "\n", text)
    text = re.sub(r"(?m)^ *```.*", "", text)  # a code fence around the table

    if _MARKDOWN_RULE.search(text):
        tables = [table for table in _markdown(path, text) if _is_header(table[0][1], overrides)]
        if tables:
            return [_sheet(path, "|", records) for records in tables]

    lines = text.split("\n", _HEADER_WITHIN_LINES)
    for skipped, line in enumerate(lines[:_HEADER_WITHIN_LINES]):
        for delimiter in ",;\t|":
            if _is_header(line.split(delimiter), overrides):
                rest = "\n".join(lines[skipped:])
                return [_sheet(path, delimiter, _csv(path, rest, delimiter, skipped))]
    raise InputError(
        f"{path} has no header row. It needs a column such as epoch_time, total_time, step_time or "
        "samples_per_second, and one such as strategy, hardware or nodes. Name others with "
        "--column TITLE=ROLE. Save a workbook as CSV first."
    )


def _decode(raw: bytes) -> str:
    """Excel saves CSV as Windows-1252. A binary file, such as a workbook, has no text."""
    with suppress(UnicodeDecodeError):
        return files.decode(raw)
    with suppress(UnicodeDecodeError):
        return raw.decode("cp1252")
    return ""


def _is_header(cells: list[str], overrides: titles.Overrides) -> bool:
    roles = {titles.read(_clean(cell), overrides).role for cell in cells[:_MOST_COLUMNS]} - {None}
    return len(roles) > 1 and not roles.isdisjoint(titles.TIMES)


def _clean(cell: str) -> str:
    """Removes colour codes and invisible characters, and narrows full-width characters."""
    visible = re.sub(r"\x1b\[[\d;]*m|[\0\u200b\u200e\u200f\u2060\ufeff\xad]", "", cell)
    narrow = re.sub("[\uff01-\uff5e]", lambda wide: unicodedata.normalize("NFKC", wide[0]), visible)
    return " ".join(unicodedata.normalize("NFC", narrow).split())


def _csv(path: Path, text: str, delimiter: str, skipped: int) -> _Records:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        return [(skipped + reader.line_num, list(map(_clean, row))) for row in reader]
    except csv.Error as error:
        raise InputError(f"{path}, row {skipped + reader.line_num}: {error}.") from None


def _markdown(path: Path, text: str) -> Iterator[_Records]:
    if text.count("\n") > _LARGEST_MARKDOWN_LINES:
        raise InputError(f"{path} is over Markdown's limit of {_LARGEST_MARKDOWN_LINES:,} lines.")
    records: _Records = []
    for token in MarkdownIt().enable("table").disable("code").parse(text):
        if token.type == "tr_open" and token.map:
            records.append((token.map[1], []))
        elif token.type == "inline" and records:
            parts = (part for part in token.children or () if part.type != "html_inline")
            records[-1][1].append(_clean("".join(part.content for part in parts)))
        elif token.type == "table_close":
            yield records
            records = []


def _sheet(path: Path, delimiter: str, records: _Records) -> Sheet:
    header = records[0][1]
    width = max(index for index, title in enumerate(header) if title) + 1
    rows = {}
    for line, cells in records[1:]:
        if not any(cells) or cells == header:
            continue
        if re.fullmatch(r"(grand )?totals?:?|sum|average|mean", cells[0], re.IGNORECASE):
            raise InputError(f"{path}, row {line}, is a summary and not a run. Delete it.")
        if any(cells[width:]) and not cells[0].startswith("#"):
            raise InputError(
                f"{path}, row {line}, has more cells than the header. If a number has a decimal "
                "comma, put it in quotes or separate the cells with semicolons."
            )
        rows[line] = (cells + [""] * width)[:width]
    return Sheet(path, delimiter, header[:width], rows)
