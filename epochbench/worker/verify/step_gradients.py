"""Reads the gradients of a workload's step: those that a rank computes, and those applied."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from epochbench.accelerator.torch_private import whole
from epochbench.engines.objective import Objective
from epochbench.engines.strategy import ShowGradient
from epochbench.results.findings import Finding
from epochbench.worker.events import Gradients, Source
from epochbench.worker.rank import Rank
from epochbench.worker.verify.gradients import Projection
from epochbench.worker.verify.passes import Observer, Passes, plain_name

UNREADABLE = Finding.not_verified(
    "unreadable gradients",
    "the engine's gradients cannot be read. Give the strategy a `showing_gradients`, as Zero has",
)


@dataclass
class StepGradients:
    applied: Projection
    loss: float = 0  # this rank's, as the workload gave it
    scale: float = 0  # the sum of what its backward passes started from: 1, or a scaler's scale


class GradientReader(Observer):
    def __init__(self, source: Source, rank: Rank, passes: Passes, tolerance: float) -> None:
        self._source = source
        self._rank = rank
        self._passes = passes
        self._tolerance = tolerance
        self._names = [plain_name(name) for name, _ in rank.strategy.objective.named_parameters()]
        self._previous: Projection | None = None
        self._in_forward = False

    @contextmanager
    def step(self, show: ShowGradient | None = None) -> Iterator[StepGradients]:
        """Surrounds one step, and then fills in what it yielded. All ranks do this together."""
        self._step = step = StepGradients(Projection(self._names))
        self._own = Projection(self._names)
        self._hooked: set[int] = set()

        def read(name: str, gradient: Tensor | None) -> None:
            step.applied.replace(plain_name(name), gradient)
            if show:
                show(plain_name(name), gradient)

        with ExitStack() as self._hooks, self._passes.observed_by(self):
            self._hook_weights()
            with self._rank.strategy.showing_gradients(read):
                yield step
        if step.scale:
            # The checks take the mean over all ranks, and a pipeline's stages add up instead.
            stages = self._rank.case.pp_size
            step.loss *= stages / step.scale
            self._own.scale(stages / step.scale)
        self._tell_listeners(step)

    def _tell_listeners(self, step: StepGradients) -> None:
        applied, own = step.applied, self._own
        has_own = bool(own.known.any())
        if self._rank.case.pp_size > 1:  # a stage may be frozen as a whole
            has_own = bool(self._source.group.largest(has_own))
        was_read = applied.known.any() and has_own and step.scale
        if self._source.group.largest(not (was_read and applied.is_finite and own.is_finite)):
            return
        if self._previous:  # what the optimizer once held and now lacks gets no update
            applied.known |= self._previous.known
        gradients = Gradients(
            step=self._source.steps,
            own=own,
            applied=applied,
            tolerance=self._tolerance,
            clip_norm=self._rank.workload.clip_norm,
            previous=self._previous,
        )
        for listener in self._source.listeners:
            listener.read_gradients(gradients)
        self._previous = applied

    def before_forward(self, objective: Objective, batch: Any) -> None:
        self._in_forward = True

    def after_forward(self, batch: Any, loss: Tensor) -> None:
        self._in_forward = False
        if loss.requires_grad:
            loss.register_hook(partial(self._backward_begins, loss.item()))

    def after_gathering(self) -> None:
        self._hook_weights()

    def _backward_begins(self, loss: float, gradient: Tensor) -> None:
        scale = gradient.item()
        self._step.scale += scale
        self._step.loss += loss * scale

    def _hook_weights(self) -> None:
        for name, weight in self._rank.strategy.objective.named_parameters():
            if weight.requires_grad and id(weight) not in self._hooked:
                self._hooked.add(id(weight))
                self._hooks.enter_context(weight.register_hook(partial(self._add, name)))

    def _add(self, name: str, gradient: Tensor | None) -> None:
        # A loss may take gradients of its own, as a gradient penalty does.
        if gradient is not None and not self._in_forward:
            self._own.add(plain_name(name), whole(gradient))
