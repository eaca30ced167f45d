"""Counts what every step did, the timed ones too. Nothing here waits for the device."""

import math
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from epochbench.accelerator.torch_private import version_of
from epochbench.engines.objective import Objective
from epochbench.engines.strategy import Strategy
from epochbench.results.findings import Figure, Finding, Findings
from epochbench.worker.data.batches import first_tensor
from epochbench.worker.verify.gradients import NOT_ZEROED
from epochbench.worker.verify.passes import Observer, Passes, plain_name

SETTINGS = "lr", "weight_decay", "momentum", "dampening", "betas", "eps", "alpha", "rho", "lr_decay"
# A scaler halves its way down from 2**16 at first. Later it overflows once in about 2,000 steps.
FIRST_OVERFLOWS, _LATER_OVERFLOW_SHARE = 16, 0.1
_is_training, _requires_grad = attrgetter("training"), attrgetter("requires_grad")


class Counters(Observer):
    """A workload may change its own modes and settings. So only what changes between its forward
    passes, or between its optimizer's steps, is held against the strategy.
    """

    def __init__(self, strategy: Strategy, modes: dict[nn.Module, bool]) -> None:
        """`modes` are the modules' before the strategy was set up."""
        self.steps = 0
        self.trained_share: float | None = None  # of the first step's samples
        self._strategy = strategy
        self._fault: Finding | None = None
        self._modules, self._weights = list(modes), list(strategy.objective.parameters())
        self._modes = [*modes.values(), *(weight.requires_grad for weight in self._weights)]
        # A weight of another pipeline stage has no elements here, and never a gradient.
        trained = strategy.objective.trainable()
        self._smallest = min(trained, key=lambda w: is_lazy(w) or w.numel() or math.inf)
        self._settings: dict[int, list[Any]] = {}
        self._missed: list[int] = []
        # These stay on the device until they are asked for.
        self._overflows: Tensor | int = 0  # a fused optimizer skips a step there
        self._unzeroed: Tensor | int = 0
        self._had_state = self._saw_pass = False
        self._last_batch: tuple[weakref.ref[Tensor], int] | None = None
        self._unchecked: set[int] = set()
        self._updated = self._has_state = False

    @contextmanager
    def counting(self, passes: Passes) -> Iterator[None]:
        with (
            passes.observed_by(self),
            register_optimizer_step_pre_hook(self._before_update),
            register_optimizer_step_post_hook(self._after_update),
        ):
            yield

    def begin_step(self, *, sets_rates: bool) -> None:
        self.steps += 1
        self._offered = self._trained = 0
        self._updated = self._has_state = False
        for group in self._strategy.optimizer.param_groups:
            key = id(group)
            self._unchecked.add(key)
            if key not in self._settings:
                self._settings[key] = list(map(group.get, SETTINGS))
            elif sets_rates:
                self._settings[key][0] = group.get("lr")

    def offer(self, batch: Any) -> Any:
        first = first_tensor(batch)
        self._offered += _samples(first)
        self._offered_tensor = id(first)
        return batch

    def end_step(self) -> None:
        share = self._trained / max(1, self._offered)
        if self.trained_share is None:  # a strategy may pack its batches, which the replay judges
            self.trained_share = min(1, share)
        if self._saw_pass and not self._trained:
            self._found("no backward pass", "no loss was back-propagated")
        elif share < self.trained_share:
            template = "only {trained} of {offered} samples were trained on"
            self._found("samples left out", template, trained=self._trained, offered=self._offered)
        if not self._updated:
            self._missed.append(self.steps)
        elif self._had_state and not self._has_state:
            self._found("optimizer state lost", "the optimizer had lost its state")
        self._had_state |= self._has_state

    @contextmanager
    def accepting_changes(self) -> Iterator[None]:
        """Surrounds code of the workload's own that runs outside its passes."""
        self._check_modes()
        yield
        self._modes = self._read_modes()

    def before_forward(self, objective: Objective, batch: Any) -> None:
        self._saw_pass = True
        if not torch.is_grad_enabled():
            return
        self._check_modes()
        first = first_tensor(batch)
        if first is not None:
            last, self._last_batch = self._last_batch, (weakref.ref(first), version_of(first))
            is_old = last and last[0]() is first and last[1] == version_of(first)
            if is_old and id(first) != self._offered_tensor:
                self._found("batch repeated", "the model was given the batch before it again")

    def after_forward(self, batch: Any, loss: Tensor) -> None:
        if loss.requires_grad:
            self._modes = self._read_modes()
            samples = _samples(first_tensor(batch))
            loss.register_hook(partial(self._backward_begins, samples))

    def skipped_steps(self) -> int:
        """This waits for the device."""
        return len(self._missed) + int(self._overflows)

    def judge(self, *, in_fp16: bool) -> Findings:
        findings = Findings(checks=["counters"])
        findings.add(self._fault)
        findings.add(self._judge_zeroing())
        findings.add(self._judge_updates(in_fp16))
        return findings

    def _judge_zeroing(self) -> Finding | None:
        unzeroed = int(self._unzeroed)
        # An engine that keeps something there at every step has its gradients audited.
        if not 0 < unzeroed < self.steps - 1:
            return None
        template = "{unzeroed} of {steps} steps began with the gradient of the step before."
        finding = Finding.wrong(
            "gradients left over", template, unzeroed=unzeroed, steps=self.steps
        )
        return finding.because(NOT_ZEROED)

    def _judge_updates(self, in_fp16: bool) -> Finding | None:
        skipped = self.skipped_steps()
        figures = {"skipped": skipped, "steps": self.steps}
        if not self._saw_pass:
            template = "the strategy does not call the objective, so no pass is counted"
            return Finding.not_verified("objective not called", template)
        if len(self._missed) == self.steps and not in_fp16:
            template = "no torch optimizer took a step, so the updates are not counted"
            return Finding.not_verified("no torch optimizer", template)
        if skipped and not in_fp16:
            template = "the optimizer skipped {skipped} of {steps} steps"
            if self._missed:
                template += ", first at step {first}"
                figures["first"] = self._missed[0]
            return Finding.wrong("steps skipped", f"{template}.", **figures)
        if skipped > FIRST_OVERFLOWS + _LATER_OVERFLOW_SHARE * self.steps:
            return Finding.wrong(
                "steps skipped",
                "the fp16 loss scaler skipped {skipped} of {steps} steps. Use bf16, or check the "
                "scaler's settings.",
                **figures,
            )
        return None

    def _backward_begins(self, samples: int, _: Tensor) -> None:
        left = self._smallest.grad
        if not self._trained and left is not None:
            local = left.to_local() if isinstance(left, DTensor) else left
            self._unzeroed = self._unzeroed + local.to_dense().any().int()
        self._trained += samples

    def _before_update(self, optimizer: Optimizer, *_: object) -> None:
        found_inf = getattr(optimizer, "found_inf", None)
        if not self._updated and found_inf is not None:
            self._overflows = self._overflows + (found_inf > 0).int()
        self._updated = True
        self._has_state |= bool(optimizer.state)
        if not isinstance(optimizer, self._strategy.optimizer_class or Optimizer):
            return  # the workload's own wrapper is around it, and may have a schedule
        for group in optimizer.param_groups:
            key = id(group)
            if key in self._unchecked:
                self._unchecked.remove(key)
                settings = list(map(group.get, SETTINGS))
                if settings != self._settings[key]:
                    self._name_changed_setting(settings, self._settings[key])

    def _name_changed_setting(self, settings: list[Any], planned_settings: list[Any]) -> None:
        for name, used, planned in zip(SETTINGS, settings, planned_settings, strict=True):
            if used is not planned and used != planned:
                template = "the optimizer's {name} was {used}, and not {planned}"
                figures = {"name": name, "used": f"{used}", "planned": f"{planned}"}
                self._found("optimizer setting", template, **figures)

    def _after_update(self, optimizer: Optimizer, *_: object) -> None:
        for group in optimizer.param_groups:
            self._settings[id(group)] = list(map(group.get, SETTINGS))

    def _read_modes(self) -> list[bool]:
        return [*map(_is_training, self._modules), *map(_requires_grad, self._weights)]

    def _check_modes(self) -> None:
        modes = self._read_modes()
        if modes == self._modes:
            return
        objective = self._strategy.objective
        names = {module: plain_name(name) for name, module in objective.named_modules()}
        changes = [("in eval mode", names.get(module) or "the model") for module in self._modules]
        changes += [("frozen", plain_name(name)) for name, _ in objective.named_parameters()]
        for (state, name), before, now in zip(changes, self._modes, modes, strict=False):
            if before and not now:
                template = "{name} was {state}, which the workload did not ask for"
                self._found("mode changed", template, name=name, state=state)

    def _found(self, kind: str, template: str, **figures: Figure) -> None:
        if self._fault is None:
            sentence = f"at step {{step}}, {template}."
            self._fault = Finding.wrong(kind, sentence, step=self.steps, **figures)


def _samples(first: Tensor | None) -> int:
    return first.size(0) if first is not None and first.ndim else 1
