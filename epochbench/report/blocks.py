"""The parts that a report is made of, which each format renders in its own way."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from epochbench.report.analysis.hardware import SharedCase
from epochbench.report.analysis.history import History
from epochbench.report.analysis.scaling import Section

if TYPE_CHECKING:  # it imports NumPy, which a run would wait for before starting its agents
    from epochbench.report.analysis.forecast import Series

_Entries = Mapping[tuple[str, str], str]  # by row and column


class Heading(NamedTuple):
    text: str


class Answer(NamedTuple):
    text: str


class Note(NamedTuple):
    text: str


class Points(NamedTuple):
    items: Sequence[str]


class Terms(NamedTuple):
    meanings: Mapping[str, str]  # by term


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: int
    caption: str  # what it shows
    number: int | None = None  # in a report. Only then is the caption shown

    @classmethod
    def grid(
        cls, corner: str, entries: _Entries, absent: str, caption: str, text_columns: int = 1
    ) -> "Table":
        rows = dict.fromkeys(row for row, _ in entries)
        columns = dict.fromkeys(column for _, column in entries)
        lines = [[row, *(entries.get((row, column), absent) for column in columns)] for row in rows]
        return cls([corner, *columns], lines, text_columns, caption)

    def is_text(self, column: int) -> bool:
        """Text is aligned to the left. A column without a title holds verdicts."""
        return column < self.text_columns or not self.header[column]


class Code(NamedTuple):
    lines: Sequence[str]


class Throughput(NamedTuple):
    """The main plot."""

    section: Section
    forecasts: Sequence["Series"] = ()


class Histories(NamedTuple):
    cases: Sequence[History]


class Plots(NamedTuple):
    subject: Throughput | Histories | Section | SharedCase


Block = Heading | Answer | Note | Points | Terms | Table | Code | Plots
