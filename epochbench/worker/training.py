"""A workload's training under its strategy, as a source of events."""

import math
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from epochbench.accelerator.torch_private import local
from epochbench.engines.objective import Objective
from epochbench.engines.strategy import ShowGradient
from epochbench.results.findings import Finding, Findings
from epochbench.worker.events import NO_FINITE_GRADIENT, Source
from epochbench.worker.rank import Rank
from epochbench.worker.schedule import Schedule
from epochbench.worker.verify.counters import Counters
from epochbench.worker.verify.passes import Observer, Passes, plain_name
from epochbench.worker.verify.step_gradients import UNREADABLE, GradientReader, StepGradients
from epochbench.worker.verify.tolerance import Tolerance


class WorkloadTraining(Source):
    def __init__(self, rank: Rank, model: Objective | None = None) -> None:
        """Sets the engine up."""
        super().__init__(rank.accelerator, rank.group, rank.heartbeat)
        model = model or rank.build_model()
        self.rank = rank
        self.own_weights: Collection[str] = ()  # that need not agree between the ranks
        self.is_approximate = rank.strategy.approximate
        layout = rank.case.layout
        if layout.ranks_per_batch > 1:
            leaders = layout.one_per_batch(range(layout.ranks))
            self.batch_leader = leaders[layout.dp_rank(rank.info.rank)]
        self.passes = Passes(model)
        self.gradient_bytes = sum(w.nbytes for w in model.trainable() if not is_lazy(w))
        tolerance = Tolerance.of(model, rank.case)
        modes = {module: module.training for module in model.modules()}

        rank.set_up_for_training(model)
        self.passes.follow_sharding(model)
        self.counters = Counters(rank.strategy, modes)
        self._reader = GradientReader(self, rank, self.passes, tolerance.audit)
        self._audited: list[StepGradients] = []
        self._schedule = Schedule(self.optimizer, rank.workload, rank.case.epochs)
        self._phases: defaultdict[str, AbstractContextManager[None]] = defaultdict(
            nullcontext, backward=_BackwardEvents(self), optimizer=_UpdateEvents(self)
        )
        self._counting = ExitStack()
        self._counting.enter_context(self.counters.counting(self.passes))
        self._counting.enter_context(self.passes.observed_by(_PassEvents(self)))

    @property
    def optimizer(self) -> Optimizer:
        return self.rank.strategy.optimizer

    def replicated_weights(self) -> Iterator[tuple[str, Tensor]]:
        strategy = self.rank.strategy
        named = dict(strategy.objective.named_parameters())
        held = self.group.sum(torch.tensor([local(weight).numel() for weight in named.values()]))
        elements_held = dict(zip(named, held.tolist(), strict=True))
        for name, weight in strategy.weights():
            has_replicas = elements_held.get(name, math.inf) > weight.numel()
            if has_replicas and plain_name(name) not in self.own_weights:
                yield plain_name(name), weight

    def why_no_gradients(self) -> Finding | None:
        if not self._audited:
            return None
        were_read = all(step.applied.known.any() and step.scale for step in self._audited)
        overflowed = were_read or self.counters.skipped_steps() >= len(self._audited)
        return NO_FINITE_GRADIENT if overflowed else UNREADABLE

    def synchronize(self) -> None:
        self.rank.strategy.synchronize()
        super().synchronize()

    def batches(self, indices: Tensor) -> Iterator[Any]:
        """For `step`, with one batch for each row of `indices`."""
        return self.rank.weighted(self._fetching(self.rank.batches.read(indices)))

    def step(self, batches: Iterator[Any], epochs_done: float | None) -> Tensor:
        """With no place in the schedule, the learning rate is 0 and `after_step` is left out."""
        counters = self.counters
        sets_rates = self._schedule.follow(self.optimizer, epochs_done)
        counters.begin_step(sets_rates=sets_rates)
        loss = self.rank.step(map(counters.offer, batches), phase=self._phases.__getitem__)
        counters.end_step()
        if self.rank.workload.after_step and epochs_done is not None:
            with counters.accepting_changes():
                self.rank.after_step()
        self.end_step()
        return loss

    @contextmanager
    def audited(self, show: ShowGradient | None = None) -> Iterator[StepGradients]:
        """Surrounds one step, whose gradients the listeners then get."""
        with self._reader.step(show) as gradients:
            yield gradients
        self._audited.append(gradients)

    def stop_counting(self) -> Findings:
        """Passes after this, such as the evaluation's, are no events either."""
        self._counting.close()
        return self.counters.judge(in_fp16=self.rank.case.numerics.scales_loss)

    def _fetching(self, batches: Iterator[Any]) -> Iterator[Any]:
        asked = self._ask_for_batch()
        for batch in batches:
            seconds = time.perf_counter() - asked
            for listener in self.listeners:
                listener.waited_for_data(seconds)
                listener.after_fetch(batch)
            yield batch
            asked = self._ask_for_batch()

    def _ask_for_batch(self) -> float:
        for listener in self.listeners:
            listener.before_batch()
        return time.perf_counter()


class _BackwardEvents:
    """Surrounds the backward pass. A class costs a timed step less than `contextmanager` does."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def __enter__(self) -> None:
        """The loss's hook tells when the pass really begins."""

    def __exit__(self, error: object, *_: object) -> None:
        if error is None:
            for listener in self._source.listeners:
                listener.after_backward()


class _UpdateEvents:
    """Surrounds the optimizer's step."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def __enter__(self) -> None:
        optimizer = self._source.optimizer
        for listener in self._source.listeners:
            listener.before_update(optimizer)

    def __exit__(self, error: object, *_: object) -> None:
        if error is None:
            optimizer = self._source.optimizer
            for listener in self._source.listeners:
                listener.after_update(optimizer)


class _PassEvents(Observer):
    """Turns the hooks on the objective into events."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def before_forward(self, objective: Objective, batch: Any) -> None:
        for listener in self._source.listeners:
            listener.before_forward(objective, batch)

    def after_forward(self, batch: Any, loss: Tensor) -> None:
        if loss.requires_grad:
            loss.register_hook(partial(self._backward_begins, loss.detach()))
            for listener in self._source.listeners:
                listener.backward_starts_at(loss)

    def _backward_begins(self, loss: Tensor, _: Tensor) -> None:
        for listener in self._source.listeners:
            listener.before_backward(loss)
