"""Times a script's steps, and apart from them the evaluations and checkpoints in between."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from epochbench.worker.script.events import Listener, Loader, Pass, Update
from epochbench.worker.script.watcher import Watcher
from epochbench.worker.steps import Steps

_TRAINING, _EVALUATION, _CHECKPOINT = range(3)


class Stopwatch(Listener):
    def __init__(self, watcher: Watcher) -> None:
        self._data_wait_seconds = 0.0
        self._watcher, self._clock = watcher, watcher.accelerator.step_clock()
        self._spans: list[tuple[int, int]] = []  # between two marks: the step, and its activity
        self._step, self._activity = 0, _TRAINING
        self._has_trained = False  # since the last mark
        self._is_between_updates = True
        self._has_other_batch = False

    @contextmanager
    def running(self) -> Iterator[None]:
        watcher = self._watcher
        watcher.accelerator.synchronize()
        watcher.group.barrier()
        self._began, cpu, began = time.time(), time.process_time(), time.perf_counter()
        self._clock.mark()
        with watcher.heard_by(self):
            yield
        watcher.accelerator.synchronize()
        self._seconds, self._cpu_seconds = time.perf_counter() - began, time.process_time() - cpu

    def end_step(self) -> None:
        self._mark(_TRAINING)
        self._step += 1

    def read(self, rates: list[float], losses: Tensor, tokens: int | None) -> tuple[Steps, Tensor]:
        """The steps without the pauses, and the seconds of evaluation and of checkpoints.

        A rank that does not pause waits as long in that step, so the longest counts for all.
        """
        table = torch.zeros(self._step, 3, dtype=torch.float64)
        for span, seconds in zip(self._spans, self._clock.intervals(), strict=True):
            table[span] += seconds
        own = table[:, _EVALUATION:]
        by_rank = self._watcher.group.gather(own.flatten().tolist(), list[float])
        pauses = torch.tensor(by_rank, dtype=torch.float64).amax(dim=0).view(own.shape)
        steps = (table.sum(dim=1) - pauses.sum(dim=1)).clamp(min=0)
        seconds = self._seconds - float(table.sum() - steps.sum())
        times = self._began, seconds, self._cpu_seconds * seconds / self._seconds, steps.tolist()
        return Steps(*times, rates, self._data_wait_seconds, losses, tokens), pauses.sum(dim=0)

    def before_fetch(self, loader: Loader) -> None:
        self._asked = time.perf_counter()
        if loader.trains:
            self._train()
        else:
            self._has_other_batch = True

    def after_fetch(self, loader: Loader) -> None:
        if loader.trains:
            self._data_wait_seconds += time.perf_counter() - self._asked

    def forward(self, model: nn.Module, inputs: tuple[Any, Any]) -> None:
        if torch.is_grad_enabled() and model.training:
            self._train()
        elif self._has_other_batch or (self._is_between_updates and not model.training):
            if not torch.is_grad_enabled():  # else it may be training in eval mode
                self._pause(_EVALUATION)
            elif self._activity == _TRAINING:
                self._train()

    def before_backward(self, one: Pass) -> None:
        self._train()

    def after_update(self, update: Update) -> None:
        self._is_between_updates = True

    def saving(self) -> None:
        self._pause(_CHECKPOINT)

    def _train(self) -> None:
        if self._activity != _TRAINING:
            self._mark(_TRAINING)
        self._has_trained, self._is_between_updates, self._has_other_batch = True, False, False

    def _pause(self, activity: int) -> None:
        """Straight after a step, it takes in what led up to it, such as gathering the weights."""
        if activity != self._activity and (self._has_trained or self._activity != _TRAINING):
            self._mark(activity)
        self._activity = activity

    def _mark(self, following: int) -> None:
        self._clock.mark()
        self._spans.append((self._step, self._activity))
        self._activity, self._has_trained = following, False
