"""Marks where each phase of a timed step begins. It never waits for the device."""

import inspect
import time
from collections.abc import Iterator, Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from epochbench.accelerator import torch_private
from epochbench.accelerator.interface import StepClock
from epochbench.worker.events import Listener, Source
from epochbench.worker.split import stacks
from epochbench.worker.split.stacks import Line

_MOST_MARKS = 20_000  # a few thousand steps. On a GPU each mark is an event


class Phase(Enum):
    DATA = auto()
    FORWARD = auto()  # up to the backward pass, so with the loss
    BACKWARD = auto()
    REDUCTION = auto()  # from the last gradient to the end of the backward call
    COLLECTIVE = auto()
    BARRIER = auto()
    OPTIMIZER = auto()
    BETWEEN = auto()


class Mark(NamedTuple):
    step: int
    phase: Phase
    line: Line | None  # that called a collective
    host_time: float
    cpu_times: tuple[float, float] | None  # this thread's and the process's, around a backward pass


class Span(NamedTuple):
    step: int
    phase: Phase
    line: Line | None
    seconds: float  # on the device's clock
    reached: float  # the host's time when the device had finished all earlier spans
    left: float  # the host's time at the next mark
    lent_seconds: float  # in which a backward pass waited for the core that gloo's threads had

    @property
    def exposed_seconds(self) -> float:
        """Of the host's time, the part that no work of an earlier span hid."""
        return min(self.seconds, max(0, self.left - self.reached))


class Timeline(Listener):
    def __init__(self, source: Source) -> None:
        self.phase = Phase.BETWEEN
        self.is_open = False
        self.is_full = False
        self.marks: list[tuple[Any, ...]] = []  # the fields of `Mark`, which is slower to make
        self.input_sizes: list[int] = []  # the elements that the models got, in each step
        self.driving_lines: set[Line] = set()  # that run a pass or an update, like `trainer.fit()`
        self.has_ddp = False
        self._source = source
        self._shares_cores = source.group.size > 1 and not source.accelerator.has_streams
        self._epochs: list[tuple[int, StepClock]] = []  # each with the index of its first mark
        self._input_size = 0
        self._phase_before_batch = Phase.BETWEEN

    def enter(self, phase: Phase, line: Line | None = None) -> None:
        if self.is_open:
            self._clock.mark()
            cpu_times = None
            if self._shares_cores and Phase.BACKWARD in (self.phase, phase):
                cpu_times = time.thread_time(), time.process_time()
            self.phase = phase
            self.marks.append((len(self.input_sizes), phase, line, time.perf_counter(), cpu_times))

    def mark(self, index: int) -> Mark:
        return Mark(*self.marks[index])

    def before_steps(self) -> None:
        if not self.is_full:
            self._clock = self._source.accelerator.step_clock()
            self._epochs.append((len(self.marks), self._clock))
            self.is_open = True
            self.enter(Phase.BETWEEN)

    def before_batch(self) -> None:
        self._phase_before_batch = self.phase
        self.enter(Phase.DATA)

    def waited_for_data(self, seconds: float) -> None:
        if self.phase is Phase.DATA:
            self.enter(self._phase_before_batch)

    def before_forward(self, model: nn.Module, inputs: Any) -> None:
        self.has_ddp |= isinstance(model, DistributedDataParallel)
        if self.is_open and self.phase is Phase.BETWEEN:
            self.enter(Phase.FORWARD)
            if self._source.group.size > 1:
                self._input_size += _elements(inputs)

    def backward_starts_at(self, root: Tensor) -> None:
        if self.is_open and self._source.group.size > 1 and root.requires_grad:
            # It is queued first, so it runs before the callback in which an engine waits.
            root.register_hook(lambda _: torch_private.after_gradients(self._begin_reduction))

    def before_backward(self, loss: Tensor) -> None:
        self.enter(Phase.BACKWARD)
        self._note_driving_lines()

    def after_backward(self) -> None:
        self.enter(Phase.BETWEEN)

    def before_update(self, optimizer: Optimizer) -> None:
        self.enter(Phase.OPTIMIZER)
        self._note_driving_lines()

    def after_update(self, optimizer: Optimizer) -> None:
        self.enter(Phase.BETWEEN)

    def after_step(self) -> None:
        if self.is_open:
            self.input_sizes.append(self._input_size)
            self._input_size = 0
            self.enter(Phase.BETWEEN)
            self.is_full = len(self.marks) >= _MOST_MARKS
            self.is_open = not self.is_full

    def end_epoch(self) -> None:
        self.is_open = False

    def spans(self) -> Iterator[tuple[int, Span]]:
        """Each with the index of its mark. The device must have been synchronised."""
        for first, clock in self._epochs:
            reached = self.mark(first).host_time
            for index, seconds in enumerate(clock.intervals(), first):
                start, end = self.mark(index), self.mark(index + 1)
                lent = min(seconds, _lent_seconds(start, end))
                times = max(0, seconds), reached, end.host_time, max(0, lent)
                yield index, Span(start.step, start.phase, start.line, *times)
                reached += seconds

    def _begin_reduction(self) -> None:
        if self.phase is Phase.BACKWARD:
            self.enter(Phase.REDUCTION)

    def _note_driving_lines(self) -> None:
        if not self.input_sizes:
            self.driving_lines.update(stacks.user_lines(inspect.currentframe()))


def _lent_seconds(start: Mark, end: Mark) -> float:
    if not (start.phase is Phase.BACKWARD and start.cpu_times and end.cpu_times):
        return 0
    own, of_process = (
        after - before for before, after in zip(start.cpu_times, end.cpu_times, strict=True)
    )
    return min(end.host_time - start.host_time - own, of_process - own)


def _elements(inputs: Any) -> int:
    if isinstance(inputs, Tensor):
        return inputs.numel()
    if isinstance(inputs, (list, tuple)):
        return sum(map(_elements, inputs))
    return sum(map(_elements, inputs.values())) if isinstance(inputs, Mapping) else 0
