"""The one training loop, and the clock around it."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor

from epochbench import files, locations, tasks
from epochbench.accelerator.interface import MemoryMeter
from epochbench.launch.heartbeat import Heartbeat, Stage
from epochbench.record import Record
from epochbench.results.result import Evaluation, RankReport
from epochbench.worker import evaluation, loading
from epochbench.worker.rank import Rank, start
from epochbench.worker.steps import Steps
from epochbench.worker.telemetry import tensorboard
from epochbench.worker.telemetry.cores import OtherLoad
from epochbench.worker.telemetry.sensors import Sensors
from epochbench.worker.verify import invariants
from epochbench.worker.verify.findings import Findings
from epochbench.worker.verify.training import CheckedTraining

# The second step is the first to run with the optimizer's state in memory.
_MEMORY_STEPS = 2
_AUDITED_STEPS = 2  # before the first epoch, and after the last
_WARM_UP = 0  # as an epoch's number
_LOSS_DISPLAY_SECONDS = 0.5

_Watch = AbstractContextManager[None]


def train(task: tasks.Train, heartbeat: Heartbeat) -> RankReport:
    with start(task, heartbeat) as rank:
        case, memory = rank.case, rank.accelerator.memory_meter()
        findings, indices = Findings(rank.strategy.approximate), rank.sampler.warm_up()
        loop, starting_loss = _first_steps(rank, memory)
        digests = {path: files.digest(path) for path in loading.own_modules().values()}
        # These are steps of the warm-up, so they change no loss. The last refills the caches.
        audited = indices[_MEMORY_STEPS : _MEMORY_STEPS + _AUDITED_STEPS]
        with memory.uncounted():
            loop.untimed(audited, 0, audits=task.audits)
        loop.run(indices[_MEMORY_STEPS + _AUDITED_STEPS :])
        startup_seconds = heartbeat.age_seconds

        findings.wrong(invariants.rank_count(rank))
        sensors = Sensors(rank.info.gpu_uuids, cpu_packages=rank.info.local_rank == 0)
        load = OtherLoad(rank.info.cores, rank.info.threads + case.recipe.loader_workers)
        epochs, skipped = _timed_epochs(loop, task.data, [load.window, sensors.window], findings)

        heartbeat.enter(Stage.FINISHING)
        readings = memory.readings()  # before the checks gather whole weights
        findings.wrong(invariants.precision(rank))
        held_out = task.data.held_out if task.evaluates else None
        batch_norm = evaluation.running_statistics(rank) if held_out else []
        closing = loop.untimed(indices[:_AUDITED_STEPS], None, audits=task.audits)
        loop.training.judge(findings, audits=task.audits)
        is_wrong = rank.group.largest(bool(findings.fault))
        evaluated, board_error = Evaluation(reason=task.data.why_no_held_out), None
        if held_out and not is_wrong:
            evaluated = evaluation.evaluate(rank, held_out, batch_norm)
        if not is_wrong:
            board_error = tensorboard.write_epochs(task.board, case, epochs, rank.group)
        return RankReport(
            startup_seconds=startup_seconds,
            starting_loss=starting_loss,
            closing_loss=closing[0],
            skipped_steps=skipped,
            evaluation=evaluated,
            epochs=tuple(epoch.summary() for epoch in epochs),
            readings={**readings, "gradient_bytes": loop.training.gradient_bytes},
            remarks=tuple(dict.fromkeys(rank.remarks)),
            cpu_seconds=sum(epoch.cpu_seconds for epoch in epochs),
            other_load=load.share(),
            sensors=sensors.summaries(),
            board_error=board_error,
            setup_code=None if task.data.is_stream else _setup_code(rank),
            has_batch_norm=rank.strategy.objective.has_batch_norm(),
            files=digests,
            modules=tuple(name for name in sys.modules if "." not in name and not rank.info.rank),
            verification=findings.verification(),
        )


def try_batch(task: tasks.TryBatch, heartbeat: Heartbeat) -> Record:
    with start(task, heartbeat) as rank:
        _first_steps(rank, rank.accelerator.memory_meter())
    return Record()


def _first_steps(rank: Rank, memory: MemoryMeter) -> tuple["Loop", float]:
    """Set the engine up and take the steps that size its memory. Also returns the first loss."""
    indices = rank.sampler.warm_up()
    with memory.first_steps():
        loop = Loop(CheckedTraining(rank))
        rank.heartbeat.enter(Stage.WARMING_UP, steps=len(indices))
        with memory.uncounted() if rank.strategy.objective.has_convolutions() else nullcontext():
            first = loop.run(indices[:1])  # cuDNN tries its algorithms out in any free memory
        rank.end_first_step()
        loop.run(indices[1:_MEMORY_STEPS])
    return loop, first.losses[0].item()


def _timed_epochs(
    loop: "Loop", data: tasks.Data, watches: Sequence[Callable[[], _Watch]], findings: Findings
) -> tuple[list[Steps], int]:
    """Also returns how many of their steps the fp16 scaler skipped."""
    rank, counters = loop.training.rank, loop.training.counters
    epochs, skipped_before = [], counters.skipped_steps()
    for number in range(1, rank.case.epochs + 1):
        order = rank.sampler.epoch(number)
        rank.heartbeat.enter(Stage.TRAINING, epoch=number, steps=len(order))
        epochs.append(loop.run(order, number, [watch() for watch in watches]))
        findings.wrong(invariants.sample_use(rank, order, data.samples))
    skipped = counters.skipped_steps() - skipped_before
    if 2 * skipped > (steps := len(epochs) * len(order)):
        findings.not_verified(
            f"the fp16 loss scaler skipped {skipped} of {steps} timed steps while it found its "
            "scale. Train for more steps"
        )
    return epochs, skipped


def _setup_code(rank: Rank) -> str | None:
    # A user's strategy would inherit the code of the class that it changes.
    is_built_in = rank.case.strategy.path.parent == locations.STRATEGIES
    return rank.strategy.setup_code() if is_built_in and rank.info.rank == 0 else None


class Loop:
    def __init__(self, training: CheckedTraining) -> None:
        self.training = training
        self._rank = rank = training.rank
        self._data_wait = 0.0
        self._shown_loss = torch.full((), torch.nan, pin_memory=rank.accelerator.has_streams)
        self._shown_at = 0.0

    def run(
        self, indices: Tensor, epoch: int | None = _WARM_UP, watches: Sequence[_Watch] = ()
    ) -> Steps:
        """The warm-up stays at the schedule's start. With no epoch, the learning rate is 0."""
        rank, accelerator, count = self._rank, self._rank.accelerator, len(indices)
        rates: list[Any] = []
        losses = torch.empty(count, dtype=torch.float32, device=accelerator.device)
        batches = rank.weighted(self._timed(rank.batches.read(indices.flatten(0, 1))))
        clock = accelerator.step_clock()

        accelerator.synchronize()
        with ExitStack() as watching:
            for watch in watches:
                watching.enter_context(watch)
            rank.group.barrier()
            wall, cpu, began = time.time(), time.process_time(), time.perf_counter()
            clock.mark()
            for step in range(count):
                epochs_done = epoch - 1 + step / count if epoch else epoch
                losses[step] = loss = self.training.step(batches, epochs_done)
                rates.append(rank.strategy.optimizer.param_groups[0].get("lr", 0))
                self._report(loss)
                clock.mark()
            rank.strategy.synchronize()
            accelerator.synchronize()
            seconds, cpu = time.perf_counter() - began, time.process_time() - cpu

        rates = [float(rate or 0) for rate in rates]  # only now, as it may be on the device
        times = wall, seconds, cpu, clock.intervals()
        return Steps(*times, rates, self._data_wait, losses.cpu(), rank.tokens.total())

    def untimed(self, indices: Tensor, epochs_done: float | None, *, audits: bool) -> list[float]:
        """Returns the losses. With no place in the schedule, the weights stay as they are."""
        rank, losses = self._rank, []
        batches = rank.weighted(rank.batches.read(indices.flatten(0, 1)))
        for _ in indices:
            with self.training.audited() if audits else nullcontext():
                losses.append(self.training.step(batches, epochs_done).item())
            rank.heartbeat.finish_step()
        return losses

    def _timed(self, batches: Iterator[Any]) -> Iterator[Any]:
        self._data_wait = 0.0
        asked = time.perf_counter()
        for batch in batches:
            self._data_wait += time.perf_counter() - asked
            yield batch
            asked = time.perf_counter()

    def _report(self, loss: Tensor) -> None:
        self._rank.heartbeat.finish_step()
        if (now := time.monotonic()) > self._shown_at + _LOSS_DISPLAY_SECONDS:
            self._shown_at = now
            # On CUDA this shows the copy before this one, and so never waits for the device.
            self._shown_loss.copy_(loss, non_blocking=True)
            self._rank.heartbeat.show_loss(self._shown_loss.item())
