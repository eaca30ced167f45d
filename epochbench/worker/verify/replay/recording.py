"""Trains a few steps through the engine, and keeps all that is needed to make them again."""

import copy
import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from epochbench.accelerator import Accelerator, host_memory, host_random
from epochbench.accelerator.torch_private import TorchDispatchMode, version_of
from epochbench.accelerator.transfer import to_device
from epochbench.engines.objective import Objective
from epochbench.results.findings import Cause, Findings
from epochbench.worker import fingerprint, loading
from epochbench.worker.checks import replicas
from epochbench.worker.checks.gradient_audit import AuditResult, GradientAudit
from epochbench.worker.data.batches import every_tensor
from epochbench.worker.rank import Rank
from epochbench.worker.schedule import rates_of
from epochbench.worker.survey.guard import Guard
from epochbench.worker.training import WorkloadTraining
from epochbench.worker.verify.passes import Observer, plain_name
from epochbench.worker.verify.replay.budget import STEPS, Budget, Demands, replayed_type, size_bytes
from epochbench.worker.verify.replay.snapshot import Snapshot
from epochbench.worker.verify.step_gradients import StepGradients

Tensors = dict[str, Tensor]
Snapshots = dict[str, Snapshot]

# Large enough to trip any hidden clipping, and small enough to slip under the workload's own.
# Powers of two add no rounding.
_LARGE_LOSS_SCALE, _SMALL_LOSS_SCALE = 2.0**14, 2.0**-12
# The fp16 scaler skips steps while it halves its way down from 2**16.
_MOST_SKIPPED_STEPS = 40
_HOST = torch.device("cpu")


class Parameter(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    trains: bool


@dataclass
class Pass:
    indices: Tensor
    batch: Any
    seed: int
    buffers: Tensors | None = None
    chunks: int = 0  # how many forward passes the strategy made of it


@dataclass
class Step:
    """Only rank 0 keeps the weights and the gradient."""

    number: int
    passes: list[Pass]
    epochs_done: float | None = None
    read: StepGradients | None = None
    audit: AuditResult | None = None  # None if nothing was applied, or it could not be read
    is_replayed: bool = False  # else it only moves the workload's own counters and generators on
    rates: list[float] = field(default_factory=list)
    before: Snapshots = field(default_factory=dict)
    after: Snapshots = field(default_factory=dict)
    gradient: dict[str, Snapshot | None] = field(default_factory=dict)
    drew: bytes | None = None  # the generators' state after the last pass, if that drew from them

    def has_gradient(self, name: str) -> bool:
        """Whether the optimizer got one that is not all 0."""
        return bool(self.read and name in self.gradient and not self.read.applied.is_zero(name))


@dataclass
class Recording:
    steps: list[Step] = field(default_factory=list)
    in_eval_mode: Step | None = None
    latest_weights: Snapshots = field(default_factory=dict)  # that were kept whole
    parameters: dict[str, Parameter] = field(default_factory=dict)
    groups: list[dict[str, Any]] = field(default_factory=list)  # the optimizer's settings
    schedule: list[float] = field(default_factory=list)
    communicates: bool = False
    changed_module: str | None = None  # by the strategy, such as a dropout's probability
    is_contiguous: bool = True
    flattens: bool = False  # the optimizer is given other tensors than the parameters
    trained_share: float = 1
    in_bf16: bool = False


def random_state(accelerator: Accelerator) -> bytes:
    return accelerator.random_state() + host_random.state_bytes()


class Recorder(Observer):
    def __init__(self, rank: Rank, findings: Findings, budget: Budget) -> None:
        self._rank, self._findings, self._budget = rank, findings, budget
        self._recording = Recording()
        self._weights: Snapshots = {}
        self._buffers: Tensors = {}
        self._rows = itertools.cycle(rank.sampler.epoch(0))
        dp_rank = rank.case.layout.dp_rank(rank.info.rank)
        self._seeds = itertools.count((rank.case.seed + 1) * 1_000_003 + dp_rank * 10_007)
        self._in_eval_mode = self._is_last_update = False

    def record(self) -> Recording:
        rank, findings, recording = self._rank, self._findings, self._recording
        model = self._build()
        guard = Guard(rank, model)
        with guard.first_pass():
            demands = self._first_pass(model)
        self._training = training = self._set_up(model)
        guard.enforce()
        # `after_step` may read whole weights, and so needs the whole update.
        self._sampled = rank.strategy.optimizer_is_elementwise and not rank.workload.after_step
        steps, shortage = self._budget.steps_that_fit(replace(demands, sampled=self._sampled))
        if shortage:
            findings.remarks.append(f"the replay took {steps} steps. For {STEPS}, {shortage}")
        cause = Cause.of("different start", "the ranks start from different weights")
        weights = training.replicated_weights()
        findings.add(replicas.compare(weights, rank.group, "before the first step", cause))
        self._keep_weights(whole=True)
        self._audit = GradientAudit(training)
        with training.passes.observed_by(self), training.listening(self._audit):
            # Across the schedule, whose first steps may be too small to show anything.
            for number in range(steps):
                self._is_last_update = number == steps - 1
                self._step_until_applied(rank.case.epochs * number / steps)
            findings.include(training.stop_counting())
            recording.trained_share = training.counters.trained_share or 1
            self._step_until_applied(None, _LARGE_LOSS_SCALE)
            if rank.workload.clip_norm:
                self._step_until_applied(None, _SMALL_LOSS_SCALE)
            if rank.group.largest(recording.communicates or any(s.drew for s in recording.steps)):
                self._in_eval_mode = True
                self._keep_weights(whole=True)
                with suppress(Exception):  # some models have no loss in eval mode
                    self._step_until_applied(None)
                    recording.in_eval_mode = recording.steps[-1]
        return recording

    def _build(self) -> Objective:
        """A model from the meta device gets its values only if its replay may fit."""
        model = self._rank.build_model(on_meta=True)
        self._recording.in_bf16 = model.in_bf16
        self._budget.take_sizes(model)
        self._budget.steps_that_fit(Demands())
        if model.is_on_meta():
            list(model.materialising())
        return model.to(self._rank.accelerator.device)

    def _first_pass(self, model: Objective) -> Demands:
        """With no engine. It shows what the model's passes do, and gives lazy modules shapes."""
        rank, recording = self._rank, self._recording
        rank.accelerator.stop_tuning(repeatable=True)
        first, rows = Step(0, []), next(self._rows)[:1]
        tensors = dict([*model.named_parameters(), *model.named_buffers()])
        versions = {name: version_of(t) for name, t in tensors.items() if not is_lazy(t)}
        with _WatchForCollectives() as watch:
            batch = next(self._kept(first, rows, rank.batches.read(rows)))
            bytes_before = host_memory.anonymous_bytes()
            loss = model.alone(batch)
            activation_bytes = max(0, host_memory.anonymous_bytes() - bytes_before)
            del loss
        recording.steps.append(first)
        recording.communicates = watch.saw_collective
        self._budget.take_sizes(model)

        def has_changed(name: str, tensor: Tensor) -> bool:
            return tensor is not tensors.get(name) or version_of(tensor) != versions.get(name)

        buffers = [buffer for name, buffer in model.named_buffers() if has_changed(name, buffer)]
        weights = [name for name, weight in model.named_parameters() if has_changed(name, weight)]
        return Demands(
            activation_bytes=0 if rank.accelerator.has_own_memory else activation_bytes,
            pass_bytes=sum(map(size_bytes, [*every_tensor(batch), *buffers])),
            changed_weights=frozenset(weights),
            has_eval_step=watch.saw_collective or random_state(rank.accelerator) != self._seeded,
        )

    def _set_up(self, model: Objective) -> WorkloadTraining:
        rank, recording = self._rank, self._recording
        settings = {module: module.extra_repr() for module in model.modules()}
        training = WorkloadTraining(rank, model.to(_HOST))
        shares_statistics = any(isinstance(module, nn.SyncBatchNorm) for module in model.modules())
        recording.communicates = bool(
            rank.group.largest(recording.communicates or shares_statistics)
        )
        for name, module in model.named_modules():
            if module in settings and settings[module] != module.extra_repr():
                recording.changed_module = plain_name(name)
        groups, own = rank.strategy.optimizer.param_groups, set(map(id, model.parameters()))
        recording.groups = [{k: v for k, v in group.items() if k != "params"} for group in groups]
        recording.flattens = not any(id(w) in own for group in groups for w in group["params"])
        recording.schedule = fingerprint.sampled_schedule(rank.workload, rank.case.epochs)
        return training

    def _step_until_applied(self, epochs_done: float | None, loss_scale: float = 1) -> None:
        for _ in range(_MOST_SKIPPED_STEPS if self._rank.case.numerics.scales_loss else 1):
            if self._step(epochs_done, loss_scale):
                return

    def _step(self, epochs_done: float | None, loss_scale: float) -> bool:
        rank, training = self._rank, self._training
        self._current = step = Step(training.counters.steps + 1, [], epochs_done)
        step.before = self._weights

        def keep(name: str, gradient: Tensor | None) -> None:
            if rank.info.rank == 0 and epochs_done is not None:
                step.gradient[name] = (
                    None if gradient is None else Snapshot.of(gradient, sampled=self._sampled)
                )

        training.passes.loss_scale = loss_scale
        with training.audited(keep) as step.read:
            rows = next(self._rows)
            training.step(self._kept(step, rows, training.batches(rows)), epochs_done)
        results = (result for result in self._audit.results if result.step == step.number)
        step.audit = next(results, None)
        applied = step.read.applied
        is_applied = not rank.group.largest(not (applied.known.any() and applied.is_finite))
        step.is_replayed = loss_scale == 1 and (is_applied or not rank.case.numerics.scales_loss)
        if not step.is_replayed:
            step.gradient.clear()
        step.rates = rates_of(rank.strategy.optimizer)
        if epochs_done is not None:
            self._keep_weights(whole=not self._is_last_update)
        step.after = self._weights
        self._recording.steps.append(step)
        host_memory.trim()  # small snapshots split the gaps that large buffers would reuse
        return is_applied or rank.group.largest(_has_moved(step)) > 0

    def _kept(self, step: Step, rows: Tensor, batches: Iterator[Any]) -> Iterator[Any]:
        for indices, batch in zip(rows, batches, strict=True):
            kept = to_device(copy.deepcopy(batch), _HOST)
            self._rank.accelerator.synchronize()
            step.passes.append(Pass(indices, kept, next(self._seeds)))
            self._seed(step.passes[-1])
            yield batch

    def _running_pass(self) -> Pass:
        """A strategy may read its micro-batches ahead, but takes them forward in order."""
        passes = self._current.passes
        return next((waiting for waiting in passes if not waiting.chunks), passes[-1])

    def _seed(self, current: Pass) -> None:
        loading.seed_everything(current.seed)
        self._seeded = random_state(self._rank.accelerator)

    def before_forward(self, objective: Objective, batch: Any) -> None:
        if self._in_eval_mode:
            objective.turn_dropout_off()
        # Only now, as DDP sends rank 0's buffers at the start of its pass.
        current = self._running_pass()
        if current.buffers is None:
            current.buffers = self._keep_buffers(objective)
        if objective is self._rank.strategy.objective:  # else other threads are drawing already
            self._seed(current)

    def after_forward(self, batch: Any, loss: Tensor) -> None:
        self._running_pass().chunks += 1
        state = random_state(self._rank.accelerator)
        if state != self._seeded:
            self._current.drew = state

    def _keep_buffers(self, objective: Objective) -> Tensors:
        """Those that have not changed are kept once."""
        kept = {}
        for wrapped_name, buffer in objective.named_buffers():
            name = plain_name(wrapped_name)
            now, earlier = buffer.to(_HOST, copy=True), self._buffers.get(name)
            kept[name] = earlier if earlier is not None and _is_same(earlier, now) else now
        self._buffers = kept
        return kept

    def _keep_weights(self, *, whole: bool) -> None:
        """Every rank takes part in gathering them. Those that have not changed are kept once.

        A replayed step must start from `whole` weights. A sample can show where it ends.
        """
        strategy, recording, kept = self._rank.strategy, self._recording, {}
        trains = {name: w.requires_grad for name, w in strategy.objective.named_parameters()}
        for wrapped_name, weight in strategy.weights():
            name = plain_name(wrapped_name)
            is_trained = trains.get(wrapped_name, True)
            parameter = Parameter(tuple(weight.shape), weight.dtype, is_trained)
            recording.parameters.setdefault(name, parameter)
            recording.is_contiguous &= weight.is_contiguous()
            if self._rank.info.rank > 0:
                continue
            earlier = self._weights.get(name)
            if earlier and earlier.holds(weight):
                kept[name] = earlier
            else:
                rest = replayed_type(weight, in_bf16=recording.in_bf16) if whole else None
                kept[name] = Snapshot.of(weight, sampled=self._sampled, rest=rest)
        self._weights = kept
        if whole:
            recording.latest_weights = kept


def _is_same(first: Tensor, second: Tensor) -> bool:
    is_dense = first.layout == second.layout == torch.strided
    return is_dense and first.dtype == second.dtype and first.equal(second)


def _has_moved(step: Step) -> bool:
    return any(step.before[name] is not weight for name, weight in step.after.items())


class _WatchForCollectives(TorchDispatchMode):
    """Sees a model's own, such as those of a contrastive loss over all ranks."""

    saw_collective = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.saw_collective |= "c10d" in func.namespace
        return func(*args, **(kwargs or {}))
