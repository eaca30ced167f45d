"""The one training loop for workloads, and their timed run."""

import time
from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from epochbench import files, locations, tasks
from epochbench.accelerator.interface import MemoryMeter
from epochbench.launch.heartbeat import Heartbeat, Stage
from epochbench.plan.case import CHECKED_STEPS
from epochbench.record import Record
from epochbench.results.findings import Finding, Findings
from epochbench.results.result import Evaluation, RankReport
from epochbench.worker import checks, evaluation, loading
from epochbench.worker.data import identity
from epochbench.worker.meters import Meters
from epochbench.worker.rank import Rank, start
from epochbench.worker.stopwatch import Steps, Stopwatch, Window
from epochbench.worker.training import WorkloadTraining
from epochbench.worker.verify import invariants
from epochbench.worker.verify.timed_state import TimedState

# The second step is the first to run with the optimizer's state in memory.
_MEMORY_STEPS = 2
_WARM_UP = 0  # as an epoch's number
_LOSS_DISPLAY_SECONDS = 0.5


def train(task: tasks.Train, heartbeat: Heartbeat) -> RankReport:
    with start(task, heartbeat) as rank:
        meters = Meters(task, rank.accelerator, rank.group, heartbeat)
        findings = Findings(approximate=rank.strategy.approximate)
        dataset = rank.batches.dataset
        findings.add(identity.check(dataset, rank.workload, task.data, rank.info.ranks))
        warm_up = rank.sampler.warm_up()
        timed_state = TimedState(rank, checks_start=task.checks_start)
        loop, starting_loss = first_steps(rank, meters.memory, timed_state)
        training = loop.training
        training.own_weights = task.own_weights
        digests = {path: files.digest(path) for path in loading.own_modules().values()}

        # These are steps of the warm-up, so they change no loss. The rest refills the caches.
        all_checks = checks.for_source(training)
        checked_until = _MEMORY_STEPS + CHECKED_STEPS
        with meters.memory.uncounted(), training.listening(*all_checks):
            loop.untimed(warm_up[_MEMORY_STEPS:checked_until], 0, audits=task.audits)
        loop.run(warm_up[checked_until:])
        meters.end_startup(training, rank.case.recipe.loader_workers)

        findings.add(invariants.rank_count(rank))
        with rank.strategy.measuring(meters.readings):
            epochs, skipped_steps = _timed_epochs(loop, task.data, meters, findings)
        meters.end_epochs()
        meters.readings["gradient_bytes"] = training.gradient_bytes

        findings.add(invariants.precision(rank))
        held_out = task.data.held_out if task.evaluates else None
        batch_norm = evaluation.running_statistics(rank) if held_out else []
        with training.listening(*all_checks, timed_state), meters.splitter.untimed_steps():
            closing_losses = loop.untimed(warm_up[:CHECKED_STEPS], None, audits=task.audits)
        findings.include(training.stop_counting())
        timed_state.judge(findings)
        checks.judge(all_checks, findings)

        evaluated = Evaluation(reason=task.data.why_no_held_out)
        if held_out and not rank.group.largest(bool(findings.fault)):
            evaluated = evaluation.evaluate(rank, held_out, batch_norm)
        return meters.report(
            epochs,
            findings,
            starting_loss=starting_loss,
            closing_loss=closing_losses[0],
            skipped_steps=skipped_steps,
            evaluation=evaluated,
            remarks=tuple(dict.fromkeys(rank.remarks)),
            setup_code=None if task.data.is_stream else _setup_code(rank),
            engine_settings=rank.strategy.engine_settings() if _is_exported(rank) else None,
            has_batch_norm=rank.strategy.objective.has_batch_norm(),
            files=digests,
        )


def try_batch(task: tasks.TryBatch, heartbeat: Heartbeat) -> Record:
    with start(task, heartbeat) as rank:
        first_steps(rank, rank.accelerator.memory_meter())
    return Record()


def first_steps(
    rank: Rank, memory: MemoryMeter, timed_state: TimedState | None = None
) -> tuple["Loop", float]:
    """Sets the engine up and takes the steps that size its memory. Also returns the first loss."""
    indices = rank.sampler.warm_up()
    with memory.first_steps():
        model = rank.build_model()
        with timed_state.setting_up(model, memory) if timed_state else nullcontext():
            loop = Loop(WorkloadTraining(rank, model))
        rank.heartbeat.enter(Stage.WARMING_UP, steps=len(indices))
        with memory.uncounted() if rank.strategy.objective.has_convolutions() else nullcontext():
            first = loop.run(indices[:1])  # cuDNN tries its algorithms out in any free memory
        rank.end_first_step()
        loop.run(indices[1:_MEMORY_STEPS])
    return loop, first.losses[0].item()


def _timed_epochs(
    loop: "Loop", data: tasks.Data, meters: Meters, findings: Findings
) -> tuple[list[Steps], int]:
    """Also returns how many of their steps the fp16 scaler skipped."""
    rank, counters = loop.training.rank, loop.training.counters
    skipped_before = counters.skipped_steps()
    epochs = []
    for number in range(1, rank.case.epochs + 1):
        order = rank.sampler.epoch(number)
        epochs.append(loop.run(order, number, meters.begin_epoch(number, len(order))))
        findings.add(invariants.sample_use(rank, order, data.samples))
    skipped = counters.skipped_steps() - skipped_before
    steps = len(epochs) * len(order)
    if 2 * skipped > steps:
        findings.add(
            Finding.not_verified(
                "scaler still searching",
                "the fp16 loss scaler skipped {skipped} of {steps} timed steps while it found its "
                "scale. Train for more steps",
                skipped=skipped,
                steps=steps,
            )
        )
    return epochs, skipped


def _setup_code(rank: Rank) -> str | None:
    return rank.strategy.setup_code() if _is_exported(rank) else None


def _is_exported(rank: Rank) -> bool:
    # A user's strategy would inherit the code of the class that it changes.
    is_built_in = rank.case.strategy.path.parent == locations.STRATEGIES
    return is_built_in and rank.info.rank == 0


class Loop:
    def __init__(self, training: WorkloadTraining) -> None:
        self.training = training
        self._shown_loss = torch.full((), torch.nan, pin_memory=training.accelerator.has_streams)
        self._shown_at = 0.0

    def run(
        self, indices: Tensor, epoch: int | None = _WARM_UP, windows: Sequence[Window] = ()
    ) -> Steps:
        """The warm-up stays at the schedule's start. With no epoch, the learning rate is 0."""
        training, count = self.training, len(indices)
        losses = torch.empty(count, dtype=torch.float32, device=training.accelerator.device)
        batches = training.batches(indices.flatten(0, 1))
        loss_slots = losses.split(1)  # now, as indexing would cost each timed step an operator
        stopwatch = Stopwatch(training)
        with stopwatch.running(windows):
            for step in range(count):
                epochs_done = epoch - 1 + step / count if epoch else epoch
                loss = training.step(batches, epochs_done)
                loss_slots[step].copy_(loss)
                self._show_progress(loss)
        return stopwatch.read(losses.cpu(), training.rank.tokens.total())

    def untimed(self, indices: Tensor, epochs_done: float | None, *, audits: bool) -> list[float]:
        """Returns the losses. With no place in the schedule, the weights stay as they are."""
        training, losses = self.training, []
        batches = training.batches(indices.flatten(0, 1))
        for _ in indices:
            with training.audited() if audits else nullcontext():
                losses.append(training.step(batches, epochs_done).item())
            training.heartbeat.finish_step()
        return losses

    def _show_progress(self, loss: Tensor) -> None:
        heartbeat = self.training.heartbeat
        heartbeat.finish_step()
        now = time.monotonic()
        if now > self._shown_at + _LOSS_DISPLAY_SECONDS:
            self._shown_at = now
            # On CUDA this shows the copy before this one, and so never waits for the device.
            self._shown_loss.copy_(loss, non_blocking=True)
            heartbeat.show_loss(self._shown_loss.item())
