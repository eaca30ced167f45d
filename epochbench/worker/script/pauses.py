"""Tells a script's evaluations and checkpoints from its training, so that they are timed apart."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from epochbench.worker.group import Group
from epochbench.worker.script.events import ScriptListener
from epochbench.worker.script.loaders import Loader
from epochbench.worker.stopwatch import Activity, Steps, Stopwatch


class WithoutPauses(NamedTuple):
    steps: Steps
    evaluation_seconds: float
    checkpoint_seconds: float
    paused_steps: set[int]


class Pauses(ScriptListener):
    def __init__(self, stopwatch: Stopwatch) -> None:
        self._stopwatch = stopwatch
        self._has_trained = False  # since the stopwatch's last mark
        self._is_between_updates = True
        self._has_other_batch = False

    def take_out(self, steps: Steps, group: Group) -> WithoutPauses:
        """A rank that does not pause waits as long in that step, so the longest counts for all."""
        table = torch.tensor(self._stopwatch.seconds_by_activity(), dtype=torch.float64)
        own = table[:, Activity.EVALUATION :]
        by_rank = group.gather(own.flatten().tolist(), list[float])
        longest = torch.tensor(by_rank, dtype=torch.float64).amax(dim=0).view(own.shape)
        step_seconds = (table.sum(dim=1) - longest.sum(dim=1)).clamp(min=0)
        seconds = steps.seconds - float(table.sum() - step_seconds.sum())
        training = replace(
            steps,
            seconds=seconds,
            cpu_seconds=steps.cpu_seconds * seconds / steps.seconds,
            step_seconds=step_seconds.tolist(),
        )
        evaluation_seconds, checkpoint_seconds = longest.sum(dim=0).tolist()
        paused_steps = set(longest.sum(dim=1).nonzero().flatten().tolist())
        return WithoutPauses(training, evaluation_seconds, checkpoint_seconds, paused_steps)

    def before_fetch(self, loader: Loader) -> None:
        if loader.trains:
            self._train()
        else:
            self._has_other_batch = True

    def before_forward(self, model: nn.Module, inputs: Any) -> None:
        if torch.is_grad_enabled() and model.training:
            self._train()
        elif self._has_other_batch or (self._is_between_updates and not model.training):
            if not torch.is_grad_enabled():  # else it may be training in eval mode
                self._pause(Activity.EVALUATION)
            elif self._stopwatch.activity == Activity.TRAINING:
                self._train()

    def before_backward(self, loss: Tensor) -> None:
        self._train()

    def after_update(self, optimizer: Optimizer) -> None:
        self._is_between_updates = True

    def after_step(self) -> None:
        self._has_trained = False

    def before_saving(self) -> None:
        self._pause(Activity.CHECKPOINT)

    def _train(self) -> None:
        if self._stopwatch.activity != Activity.TRAINING:
            self._stopwatch.begin(Activity.TRAINING)
        self._has_trained = True
        self._is_between_updates = False
        self._has_other_batch = False

    def _pause(self, activity: Activity) -> None:
        stopwatch = self._stopwatch
        if stopwatch.activity == Activity.TRAINING and not self._has_trained:
            # Straight after a step, a pause includes what led up to it, such as gathering weights.
            stopwatch.activity = activity
        elif stopwatch.activity != activity:
            stopwatch.begin(activity)
            self._has_trained = False
