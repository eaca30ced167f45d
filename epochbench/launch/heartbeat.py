"""A rank's progress, in memory that it shares with its agent.

Reporting is then a store to memory: the training process has no second thread and does no I/O.
"""

import math
import mmap
import time
from enum import IntEnum

from epochbench.record import Record

SIZE_BYTES = 64
_TICKS, _STAGE, _EPOCH, _STEP, _STEPS, _LOSS, _BORN = range(7)


class Stage(IntEnum):
    STARTING = 0
    LOADING_DATA = 1
    SETTING_UP = 2
    CHECKING = 3
    WARMING_UP = 4
    TRAINING = 5
    FINISHING = 6
    PROFILING = 7
    COMMUNICATING = 8
    SAVING = 9
    RESUMING = 10
    WRITING = 11
    READING = 12

    def __str__(self) -> str:
        return self.name.lower().replace("_", " ")


class Progress(Record):
    ticks: int
    stage: Stage
    epoch: int
    step: int
    steps: int
    loss: float | None

    @property
    def is_stepping(self) -> bool:
        """Past the first step, which may compile and tune for minutes."""
        return self.stage is Stage.TRAINING or (self.stage is Stage.WARMING_UP and self.step > 0)


class Heartbeat:
    def __init__(self, fd: int) -> None:
        self._cells = memoryview(mmap.mmap(fd, SIZE_BYTES)).cast("d")

    def begin(self) -> None:
        self._cells[_BORN] = time.monotonic()
        self._cells[_LOSS] = math.nan

    @property
    def age_seconds(self) -> float:
        return time.monotonic() - self._cells[_BORN]

    def tick(self) -> None:
        self._cells[_TICKS] += 1

    def enter(self, stage: Stage, *, epoch: int = 0, steps: int = 0) -> None:
        cells = self._cells
        cells[_STEP], cells[_STEPS], cells[_EPOCH], cells[_STAGE] = 0, steps, epoch, stage
        self.tick()

    def finish_step(self) -> None:
        self._cells[_STEP] += 1
        self.tick()

    def show_loss(self, loss: float) -> None:
        self._cells[_LOSS] = loss

    def read(self) -> Progress:
        cells = self._cells
        return Progress(
            ticks=int(cells[_TICKS]),
            stage=Stage(int(cells[_STAGE])),
            epoch=int(cells[_EPOCH]),
            step=int(cells[_STEP]),
            steps=int(cells[_STEPS]),
            loss=None if math.isnan(cells[_LOSS]) else cells[_LOSS],
        )
