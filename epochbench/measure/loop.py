"""The one training loop, and the clock around it."""

import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from epochbench.launch import tasks
from epochbench.launch.pulse import Pulse, Stage
from epochbench.measure import audit, devices
from epochbench.measure.rank import Rank, start
from epochbench.measure.sampling import WARM_UP_STEPS
from epochbench.results.result import RankEpoch, RankReport

# The second step is the first to run with the optimizer's state in memory.
_MEMORY_STEPS = 2
_LOSS_DISPLAY_SECONDS = 0.5


def train(task: tasks.Train, pulse: Pulse) -> RankReport:
    with start(task, pulse) as rank:
        case, memory = rank.case, devices.PeakMemory(rank.seat)
        warm_up = rank.sampler.warm_up()
        with memory.watching_host():
            model = rank.build_model()
            rank.strategy.setup(model, rank.workload.optimizer, rank.workload.clip_norm)
            if case.compile:
                model.network.compile()
            loop = _Loop(rank)
            pulse.enter(Stage.WARMING_UP, steps=WARM_UP_STEPS)
            first_steps = loop.run(warm_up[:_MEMORY_STEPS], position=lambda _: 0)
        loop.run(warm_up[_MEMORY_STEPS:], position=lambda _: 0)
        startup_seconds = pulse.age_seconds

        epochs, wrong = [], audit.rank_count(rank)
        for number in range(1, case.epochs + 1):
            indices = rank.sampler.epoch(number)
            pulse.enter(Stage.TRAINING, epoch=number, steps=len(indices))
            epochs.append(loop.epoch(number, indices))
            wrong = wrong or audit.sample_use(rank, indices, task.data.samples)

        pulse.enter(Stage.FINISHING)
        return RankReport(
            startup_seconds=startup_seconds,
            starting_loss=first_steps.losses[0].item(),
            epochs=tuple(epochs),
            peak_memory_bytes=memory.bytes(),
            wrong=wrong or audit.replicas(rank, "at the end of training"),
        )


@dataclass(frozen=True)
class _Steps:
    seconds: float
    step_seconds: list[float]
    data_wait_seconds: float
    losses: Tensor


class _Loop:
    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._rates = [group["lr"] for group in rank.strategy.optimizer.param_groups]
        self._data_wait = 0.0
        self._shown_loss = torch.full((), torch.nan, pin_memory=rank.device.type == "cuda")
        self._shown_at = 0.0

    def epoch(self, number: int, indices: Tensor) -> RankEpoch:
        count = len(indices)
        steps = self.run(indices, position=lambda step: number - 1 + step / count)
        return RankEpoch(
            seconds=steps.seconds,
            sum_of_steps_seconds=sum(steps.step_seconds),
            median_step_seconds=statistics.median(steps.step_seconds),
            data_wait_seconds=steps.data_wait_seconds,
            mean_loss=steps.losses.double().mean().item(),
        )

    def run(self, indices: Tensor, position: Callable[[int], float]) -> _Steps:
        """Train on these steps. `position` gives the epochs done before each of them."""
        rank = self._rank
        losses = torch.empty(len(indices), device=rank.device)
        batches = self._timed(rank.batches.read(indices.flatten(0, 1)))
        clock = devices.step_clock(rank.device)

        devices.synchronize(rank.seat)
        rank.group.barrier()
        began = time.perf_counter()
        clock.mark()
        for step in range(len(indices)):
            self._follow_schedule(position(step))
            losses[step] = loss = rank.step(batches)
            self._report(loss)
            clock.mark()
        rank.strategy.synchronize()
        devices.synchronize(rank.seat)
        seconds = time.perf_counter() - began

        return _Steps(seconds, clock.intervals(), self._data_wait, losses.cpu())

    def _timed(self, batches: Iterator[Any]) -> Iterator[Any]:
        self._data_wait = 0.0
        asked = time.perf_counter()
        for batch in batches:
            self._data_wait += time.perf_counter() - asked
            yield batch
            asked = time.perf_counter()

    def _follow_schedule(self, epochs_done: float) -> None:
        rank = self._rank
        if rank.workload.schedule:
            factor = rank.workload.schedule(epochs_done, rank.case.epochs)
            for group, rate in zip(rank.strategy.optimizer.param_groups, self._rates, strict=True):
                group["lr"] = rate * factor

    def _report(self, loss: Tensor) -> None:
        self._rank.pulse.finish_step()
        if (now := time.monotonic()) > self._shown_at + _LOSS_DISPLAY_SECONDS:
            self._shown_at = now
            # On CUDA this shows the copy before this one, and so never waits for the device.
            self._shown_loss.copy_(loss, non_blocking=True)
            self._rank.pulse.show_loss(self._shown_loss.item())
