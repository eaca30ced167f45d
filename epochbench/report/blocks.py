"""The parts that a report is made of, which each format renders in its own way."""

from collections.abc import Sequence
from dataclasses import dataclass

from epochbench.analysis.scaling import Race, Section


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Note:
    text: str


@dataclass(frozen=True)
class Points:
    items: Sequence[str]


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: int


@dataclass(frozen=True)
class Code:
    lines: Sequence[str]


@dataclass(frozen=True)
class Plots:
    subject: Section | Race


Block = Heading | Note | Points | Table | Code | Plots
