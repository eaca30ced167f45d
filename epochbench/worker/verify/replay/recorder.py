"""Trains a few steps through the engine, and keeps all that is needed to make them again."""

import copy
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from epochbench.accelerator import host_memory, host_random
from epochbench.accelerator.transfer import to_device
from epochbench.engines.objective import Objective
from epochbench.results.findings import Findings, StateChange
from epochbench.worker import fingerprint, loading
from epochbench.worker.checks import replicas
from epochbench.worker.checks.gradient_audit import GradientAudit
from epochbench.worker.data.batches import every_tensor
from epochbench.worker.events import Listener
from epochbench.worker.rank import Rank
from epochbench.worker.schedule import rates_of
from epochbench.worker.survey.guard import Guard
from epochbench.worker.training import WorkloadTraining
from epochbench.worker.verify import signatures
from epochbench.worker.verify.passes import Observer, plain_name
from epochbench.worker.verify.replay import first_pass, movement
from epochbench.worker.verify.replay.budget import STEPS, Budget, Demands, replayed_type, size_bytes
from epochbench.worker.verify.replay.first_pass import FirstPass
from epochbench.worker.verify.replay.recording import (
    Parameter,
    Pass,
    Recording,
    Snapshots,
    Step,
    random_state,
)
from epochbench.worker.verify.replay.seeding import Seeding
from epochbench.worker.verify.replay.snapshot import Snapshot
from epochbench.worker.verify.start import Start
from epochbench.worker.verify.state import State, Variables, changed, changes, only, values

# Large enough to trip any hidden clipping, and small enough to slip under the workload's own.
# Powers of two add no rounding.
_LARGE_LOSS_SCALE, _SMALL_LOSS_SCALE = 2.0**14, 2.0**-12
# The fp16 scaler skips steps while it halves its way down from 2**16.
_MOST_SKIPPED_STEPS = 40
_HOST = torch.device("cpu")
_AT_THE_START = "before the first step"


class Recorder(Observer):
    _training: WorkloadTraining
    _state: State
    _seeded: bytes  # the generators' state at the start of a pass

    def __init__(self, rank: Rank, findings: Findings, budget: Budget) -> None:
        """Sets the engine up."""
        self._rank, self._findings, self._budget = rank, findings, budget
        self._weights: Snapshots = {}
        self._rows = itertools.cycle(rank.sampler.epoch(0))
        dp_rank = rank.case.layout.dp_rank(rank.info.rank)
        self._seeds = itertools.count((rank.case.seed + 1) * 1_000_003 + dp_rank * 10_007)
        self._in_eval_mode = self._is_last_update = False
        self._reading_state = threading.Lock()  # DataParallel has a thread for each device
        self._set_up()
        self._seeding = Seeding(rank)

    def record(self) -> Recording:
        rank, findings, recording = self._rank, self._findings, self._recording
        training, steps = self._training, self._count_steps()
        findings.add(replicas.compare(training.replicated_weights(), rank.group, _AT_THE_START))
        with self._recording_steps():
            # Across the schedule, whose first steps may be too small to show anything.
            for number in range(steps):
                self._is_last_update = number == steps - 1
                self._step_until_applied(rank.case.epochs * number / steps)
            findings.include(training.stop_counting())
            recording.trained_share = training.counters.trained_share or 1
            self._step_until_applied(None, _LARGE_LOSS_SCALE)
            if rank.workload.clip_norm:
                self._step_until_applied(None, _SMALL_LOSS_SCALE)
            if rank.group.largest(any(step.drew for step in recording.steps)):
                self._seeding.judge(findings)
                self._in_eval_mode = True
                self._keep_weights(whole=True)
                with suppress(Exception):  # some models have no loss in eval mode
                    self._step_until_applied(None)
                    recording.in_eval_mode = recording.steps[-1]
        return recording

    def _count_steps(self) -> int:
        steps, shortage = self._budget.steps_that_fit(replace(self._demands, sampled=self._sampled))
        if shortage:
            self._findings.remarks.append(f"the replay took {steps} steps. For {STEPS}, {shortage}")
        return steps

    @contextmanager
    def _recording_steps(self) -> Iterator[None]:
        training = self._training
        self._keep_weights(whole=True)
        self._audit = GradientAudit(training)
        with (
            host_random.unseeded_follow_global(),
            training.passes.observed_by(self._seeding),
            training.passes.observed_by(self),
            training.listening(self._audit, _AroundUpdate(self._keep_edits, self._after_update)),
        ):
            yield
        found = self._findings.state_changes = self._changes(self._recording.steps)
        movement.note(self._recording, found, self._state.buffers, self._rank.group)

    def _set_up(self) -> None:
        rank = self._rank
        model, is_set_up_on_meta = self._build()
        as_built = signatures.of_model(model.named_parameters(), model)
        guard = Guard(rank)
        first_step, first, variables = self._first_pass(model, guard)
        if is_set_up_on_meta:  # as in the timed run, where the strategy gives it its values
            del model, self._state
            model = rank.build_model()
        else:
            model.to(_HOST)
        settings = {module: module.extra_repr() for module in model.modules()}
        with guard.set_up(model):
            self._training = WorkloadTraining(rank, model)
        strategy = rank.strategy
        # `after_step` may read whole weights, and so needs the whole update.
        self._sampled = strategy.optimizer_is_elementwise and not rank.workload.after_step
        self._state = self._state_of(model)
        self._start_digests = self._state.digests()

        start = Start(as_built, signatures.of_model(strategy.weights(), model), model.in_bf16)
        self._recording = recording = Recording(first, start, [first_step], in_bf16=model.in_bf16)
        recording.shares_statistics = any(isinstance(m, nn.SyncBatchNorm) for m in model.modules())
        communicates = first.communicates or recording.shares_statistics
        recording.communicates = bool(rank.group.largest(communicates))
        for name, module in model.named_modules():
            if module in settings and settings[module] != module.extra_repr():
                recording.changed_module = plain_name(name)
        now = self._state.copy()
        recording.changed_settings = only(now, set(changed(variables, now)) & variables.keys())
        groups, own = strategy.optimizer.param_groups, set(map(id, model.parameters()))
        recording.groups = [{k: v for k, v in group.items() if k != "params"} for group in groups]
        recording.flattens = not any(id(w) in own for group in groups for w in group["params"])
        with self._state.preserved():
            recording.schedule = fingerprint.sampled_schedule(rank.workload, rank.case.epochs)

    def _build(self) -> tuple[Objective, bool]:
        """Also returns whether the strategy takes it on the meta device.

        A model from there gets its values only if its replay may fit.
        """
        rank = self._rank
        model = rank.build_model(on_meta=True)
        self._budget.take_sizes(model)
        self._budget.steps_that_fit(Demands())
        is_on_meta = model.is_on_meta()
        if is_on_meta:
            list(model.materialising())
        takes_meta_model = vars(type(rank.strategy)).get("takes_meta_model", False)
        return model.to(rank.accelerator.device), is_on_meta and takes_meta_model

    def _first_pass(self, model: Objective, guard: Guard) -> tuple[Step, FirstPass, Variables]:
        """It gives lazy modules their shapes. Also returns the state, which it leaves as it was."""
        rank = self._rank
        rank.accelerator.stop_tuning(repeatable=True)
        self._state = self._state_of(model)
        before = self._state.copy()
        step, rows = Step(0, []), next(self._rows)[:1]
        with host_random.unseeded_follow_global():
            batch = next(self._kept(step, rows, rank.batches.read(rows)))
            with guard.first_pass(model):
                first = first_pass.take(model, batch)
        has_drawn = random_state(rank.accelerator, self._state) != self._seeded
        after = self._state.copy()
        self._state.reset(before)
        self._budget.take_sizes(model)
        weights = model.named_parameters()
        edited = [weight for name, weight in weights if plain_name(name) in first.edited_weights]
        moved_bytes = values.size_bytes(list(only(after, changed(before, after)).values()))
        self._demands = Demands(
            activation_bytes=0 if rank.accelerator.has_own_memory else first.activation_bytes,
            pass_bytes=moved_bytes + sum(map(size_bytes, [*every_tensor(batch), *edited])),
            changed_weights=first.edited_weights,
            has_eval_step=has_drawn,
        )
        edited_on_any_rank = rank.group.gather(sorted(first.edited_weights), list[str])
        return step, replace(first, edited_weights=frozenset().union(*edited_on_any_rank)), before

    def _state_of(self, model: Objective) -> State:
        return State.of(self._rank.workload, self._rank.batches.dataset, model.network)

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
            # All at once, so that a count that the data keeps does not depend on any prefetching.
            batches = list(training.batches(rows))
            training.step(self._kept(step, rows, iter(batches)), epochs_done)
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
            if step.number:
                self._seeding.accept_seed()
            yield batch

    def _running_pass(self) -> Pass:
        """A strategy may read its micro-batches ahead, but takes them forward in order."""
        passes = self._current.passes
        return next((waiting for waiting in passes if not waiting.chunks), passes[-1])

    def _seed(self, current: Pass) -> None:
        loading.seed_everything(current.seed)
        self._seeded = random_state(self._rank.accelerator, self._state)

    def before_forward(self, objective: Objective, batch: Any) -> None:
        if self._in_eval_mode:
            objective.turn_dropout_off()
        # Only now, as DDP sends rank 0's buffers at the start of its pass.
        current = self._running_pass()
        with self._reading_state:
            if current.state is None:
                current.state = self._state.copy()
                self._current.state = self._current.state or current.state
        if objective is self._rank.strategy.objective:  # else other threads are drawing already
            self._seed(current)

    def after_forward(self, batch: Any, loss: Tensor) -> None:
        self._running_pass().chunks += 1
        state = random_state(self._rank.accelerator, self._state)
        if state != self._seeded:
            self._current.drew = state

    def _keep_edits(self) -> None:
        edited = self._recording.first_pass.edited_weights
        if edited:
            weights = ((plain_name(name), w) for name, w in self._rank.strategy.weights())
            self._current.edited = {n: values.copied(w) for n, w in weights if n in edited}

    def _after_update(self) -> None:
        self._seeding.note_strategys_seed()
        if self._rank.workload.after_step and self._current.epochs_done is not None:
            self._keep_weights(whole=True)
            self._current.updated = self._weights

    def _changes(self, steps: Sequence[Step]) -> set[StateChange]:
        states = [step.state for step in steps if step.state]
        digests = [{name: values.digest(value) for name, value in s.items()} for s in states]
        return changes.over(self._start_digests, digests, self._rank.group)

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


def _has_moved(step: Step) -> bool:
    return any(step.before[name] is not weight for name, weight in step.after.items())


class _AroundUpdate(Listener):
    def __init__(self, before: Callable[[], None], after: Callable[[], None]) -> None:
        self._before, self._after = before, after

    def before_update(self, optimizer: Optimizer) -> None:
        self._before()

    def after_update(self, optimizer: Optimizer) -> None:
        self._after()
