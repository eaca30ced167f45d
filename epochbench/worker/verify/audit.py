"""The gradient audit: the optimizer must get the mean of the gradients that the ranks computed.

It needs no reference, so it runs in the timed run's own processes too.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from epochbench.accelerator.torch_private import whole
from epochbench.engines.objective import Objective
from epochbench.engines.strategy import ShowGradient
from epochbench.worker.rank import Rank
from epochbench.worker.verify.gradients import Comparison, Projection
from epochbench.worker.verify.passes import Observer, Passes, plain_name

UNREADABLE = (
    "the engine's gradients cannot be read. Give the strategy a `showing_gradients`, as Zero has"
)


@dataclass
class AuditedStep:
    applied: Projection
    loss: float = 0  # this rank's, as the workload gave it
    scale: float = 0  # the sum of what its backward passes started from: 1, or a scaler's scale
    difference: float | None = None  # None if nothing was applied, or it could not be read
    fault: str | None = None


class Audit(Observer):
    def __init__(self, rank: Rank, passes: Passes, tolerance: float) -> None:
        self._rank, self._passes, self._tolerance = rank, passes, tolerance
        self._names = [plain_name(name) for name, _ in rank.strategy.objective.named_parameters()]
        self._earlier: Projection | None = None
        self._in_forward = False

    @contextmanager
    def step(self, number: int, show: ShowGradient | None = None) -> Iterator[AuditedStep]:
        """Surrounds one step, and then fills in what it yielded. All ranks do this together."""
        self._step = step = AuditedStep(Projection(self._names))
        self._own, self._hooked = Projection(self._names), set[int]()

        def read(name: str, gradient: Tensor | None) -> None:
            step.applied.replace(plain_name(name), gradient)
            if show:
                show(plain_name(name), gradient)

        strategy = self._rank.strategy
        with ExitStack() as self._hooks, self._passes.observed_by(self):
            self._hook_weights()
            with strategy.showing_gradients(read):
                yield step
        if step.scale:
            step.loss /= step.scale
            self._own.scale(1 / step.scale)
        self._judge(step, number)

    def _judge(self, step: AuditedStep, number: int) -> None:
        applied, own, group = step.applied, self._own, self._rank.group
        is_read = applied.known.any() and own.known.any() and step.scale
        if group.largest(not (is_read and applied.is_finite and own.is_finite)):
            return
        if self._earlier:  # what the optimizer once held and now lacks gets no update
            applied.known |= self._earlier.known
        found = Comparison(applied, own, group, self._rank.workload.clip_norm)
        message = None
        if (off := found.gaps > self._tolerance * found.sizes).any():
            how_much, cause = found.describe(off, self._earlier)
            message = (
                f"at step {number}, the gradient that the optimizer got differs from the mean of "
                f"the ranks' {how_much}." + f" Likely cause: {cause}." * bool(cause)
            )
        step.difference, step.fault, self._earlier = found.difference, group.first(message), applied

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
