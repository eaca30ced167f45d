"""Where the time of a step goes, and what is worth changing."""

from collections.abc import Sequence
from statistics import fmean
from typing import Literal, Self

from epochbench.record import Record
from epochbench.results.findings import SourceLine

Cause = Literal[
    "data",
    "own code",
    "garbage collection",
    "wait for the device",
    "barrier",
    "collective",
    "early all-reduce",
    "unequal inputs",
    "straggler",
    "communication",
]


class StepSplit(Record):
    """The seconds of one rank's mean step. They add up to that step."""

    data: float
    forward: float
    backward: float
    communication: float  # that no computation hid
    optimizer: float
    waiting: float  # for another rank
    own_code: float

    @classmethod
    def mean(cls, splits: Sequence[Self]) -> Self:
        parts = {name: fmean(getattr(split, name) for split in splits) for name in cls.model_fields}
        return cls(**parts)

    @property
    def seconds(self) -> float:
        return float(sum(seconds for _, seconds in self))


class Slowdown(Record):
    """One cause of lost time."""

    cause: Cause
    share: float  # of the step, that removing it would save
    line: SourceLine | None = None
    ranks: tuple[int, ...] = ()  # that are late because of it, unless all are

    @property
    def speedup(self) -> float:
        return 1 / (1 - self.share)
