"""The one clock around training steps."""

import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from torch import Tensor

from epochbench.results import segments
from epochbench.results.result import RankEpoch
from epochbench.worker.events import Listener, Source

Window = AbstractContextManager[None]  # a meter's, which is open while the clock runs


class Activity(IntEnum):
    """What a rank spends its time on. Only a script does the last two between its steps."""

    TRAINING = 0
    EVALUATION = 1
    CHECKPOINT = 2


@dataclass(frozen=True, kw_only=True)
class Steps:
    """One rank's run of steps, as its clock saw them."""

    began: float  # wall-clock
    seconds: float
    cpu_seconds: float
    step_seconds: list[float]
    learning_rates: list[float]
    data_wait_seconds: float
    losses: Tensor
    tokens: int | None

    def summary(self) -> RankEpoch:
        losses = self.losses.double()
        return RankEpoch(
            seconds=self.seconds,
            sum_of_steps_seconds=sum(self.step_seconds),
            median_step_seconds=statistics.median(self.step_seconds),
            data_wait_seconds=self.data_wait_seconds,
            mean_loss=losses.mean().item(),
            loss_error=losses.std(correction=0).item() / len(losses) ** 0.5,
            tokens=self.tokens,
            segments=segments.of_steps(self.step_seconds),
        )


class Stopwatch(Listener):
    """Times one run of steps. It never waits for the device between them."""

    def __init__(self, source: Source) -> None:
        self.activity = Activity.TRAINING  # since the last mark
        self._source = source
        self._clock = source.accelerator.step_clock()
        self._spans: list[tuple[int, Activity]] = []  # between two marks, with the step's index
        self._learning_rates: list[Any] = []  # one for each step. They may be on the device
        self._data_wait_seconds = 0.0

    @contextmanager
    def running(self, windows: Sequence[Window] = ()) -> Iterator[None]:
        """From a device synchronisation and a barrier to a device synchronisation."""
        source = self._source
        source.accelerator.synchronize()
        with ExitStack() as stack:
            for window in windows:
                stack.enter_context(window)
            stack.enter_context(source.listening(self))
            source.group.barrier()
            self._began = time.time()
            cpu_at_start = time.process_time()
            start = time.perf_counter()
            self._clock.mark()
            for listener in source.listeners:
                listener.before_steps()
            yield
            source.synchronize()
            self._seconds = time.perf_counter() - start
            self._cpu_seconds = time.process_time() - cpu_at_start

    def begin(self, activity: Activity) -> None:
        self._clock.mark()
        self._spans.append((len(self._learning_rates), self.activity))
        self.activity = activity

    def waited_for_data(self, seconds: float) -> None:
        self._data_wait_seconds += seconds

    def after_step(self) -> None:
        self.begin(Activity.TRAINING)
        self._learning_rates.append(self._source.optimizer.param_groups[0].get("lr"))

    def seconds_by_activity(self) -> list[list[float]]:
        """A row for each step, and a column for each `Activity`."""
        table = [[0.0] * len(Activity) for _ in self._learning_rates]
        for (step, activity), seconds in zip(self._spans, self._clock.intervals(), strict=True):
            table[step][activity] += seconds
        return table

    def read(self, losses: Tensor, tokens: int | None) -> Steps:
        return Steps(
            began=self._began,
            seconds=self._seconds,
            cpu_seconds=self._cpu_seconds,
            step_seconds=[sum(row) for row in self.seconds_by_activity()],
            learning_rates=[float(rate or 0) for rate in self._learning_rates],
            data_wait_seconds=self._data_wait_seconds,
            losses=losses,
            tokens=tokens,
        )
