"""The profiling pass: a few labelled steps in processes of their own, after the timed run."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.cuda import nvtx
from torch.profiler import record_function

from epochbench import files, tasks
from epochbench.launch.heartbeat import Heartbeat, Stage
from epochbench.plan.case import WARM_UP_STEPS
from epochbench.results.result import Profile
from epochbench.worker.profiling.memory_log import MemoryLog
from epochbench.worker.profiling.tracing import Tracer
from epochbench.worker.rank import Rank, start


def profile(task: tasks.ProfileWorkload, heartbeat: Heartbeat) -> Profile:
    settings = task.profiler
    with start(task, heartbeat) as rank:
        rank.set_up_for_training(rank.build_model())
        heartbeat.enter(Stage.PROFILING)
        # Two more steps: one to size a trace by, and one for the engine's own report.
        steps = _Steps(rank, task, WARM_UP_STEPS + settings.schedule.steps + 2)
        steps.take()
        rank.end_first_step()
        for _ in range(WARM_UP_STEPS - 1):
            steps.take()

        if not settings.trace or task.under_nsys:
            for _ in range(settings.schedule.steps):
                steps.take()
            rank.accelerator.synchronize()
            result = Profile()
        else:
            result = _trace(rank, task, steps)
        steps.memory_log.write()
        return result


def _trace(rank: Rank, task: tasks.ProfileSteps, steps: "_Steps") -> Profile:
    tracer = Tracer(task, rank.accelerator, rank.heartbeat) if task.traces else None
    with tracer.requiring_room() if tracer else nullcontext():
        steps.take()

    schedule = task.profiler.schedule
    with tracer.recording() if tracer else nullcontext() as profiler:
        for number in range(schedule.steps):
            if schedule.opens_cycle(number):
                # Otherwise, waiting for a peer to write its trace would count as communication.
                rank.group.barrier()
            steps.take()
            if profiler:
                profiler.step()

    result = tracer.finish() if tracer else Profile()
    for name, report in rank.strategy.reports(steps.take).items():
        if task.writes_summary:
            files.write_atomically(task.folder / name, report.encode())
    return result


class _Steps:
    """Training steps whose phases carry labels."""

    def __init__(self, rank: Rank, task: tasks.ProfileSteps, count: int) -> None:
        self.memory_log = MemoryLog(task, rank.accelerator)
        self._rank = rank
        self._label: Any = nvtx.range if task.under_nsys else record_function
        self._taken = 0
        epochs = math.ceil(count / len(rank.sampler.epoch(1)))
        indices = torch.cat([rank.sampler.epoch(number + 1) for number in range(epochs)])
        self._batches = rank.weighted(rank.batches.read(indices[:count].flatten(0, 1)))

    def take(self) -> None:
        self._taken += 1
        with self._label("train_step"):
            self._rank.step(self._batches, phase=self._phase)
            self._rank.after_step()

    @contextmanager
    def _phase(self, name: str) -> Iterator[None]:
        with self._label(name):
            yield
        if name != "data":
            self.memory_log.note(self._taken, name)
