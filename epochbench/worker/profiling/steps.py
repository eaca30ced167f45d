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
from epochbench.results.result import Profile
from epochbench.worker.data.sampling import WARM_UP_STEPS
from epochbench.worker.profiling.tracing import Tracer
from epochbench.worker.rank import Rank, start


def profile(task: tasks.ProfileSteps, heartbeat: Heartbeat) -> Profile:
    settings = task.profiler
    with start(task, heartbeat) as rank:
        rank.set_up_for_training(rank.build_model())
        heartbeat.enter(Stage.PROFILING)
        # Two more: one to size a trace by, and one for the engine's own report.
        steps = _Steps(rank, task, WARM_UP_STEPS + settings.schedule.steps + 2)
        steps.take()
        rank.end_first_step()
        for _ in range(WARM_UP_STEPS - 1):
            steps.take()

        chosen = settings.covers(rank.info.rank)
        if not settings.trace or task.under_nsys:
            for _ in range(settings.schedule.steps):
                steps.take()
            rank.accelerator.synchronize()
            found = Profile()
        else:
            found = _trace(rank, task, steps, chosen=chosen)
        if chosen and steps.memory_log:
            log = "\n".join([*steps.memory_log, ""]).encode()
            files.write_atomically(task.folder / f"memory_rank{rank.info.rank}.log", log)
        return found


def _trace(rank: Rank, task: tasks.ProfileSteps, steps: "_Steps", *, chosen: bool) -> Profile:
    tracer = Tracer(rank, task) if chosen else None
    if tracer:
        tracer.require_room(steps.take)
    else:
        steps.take()

    schedule = task.profiler.schedule
    with tracer.recording() if tracer else nullcontext() as profiler:
        for number in range(schedule.steps):
            if schedule.opens_cycle(number):
                # Or the wait for a peer that is writing its trace would pass for communication.
                rank.group.barrier()
            steps.take()
            if profiler:
                profiler.step()

    if tracer and task.writes_summary:
        tracer.write_summary()
    for name, report in rank.strategy.reports(steps.take).items():
        if task.writes_summary:
            files.write_atomically(task.folder / name, report.encode())
    return tracer.profile() if tracer else Profile()


class _Steps:
    """Training steps whose phases carry labels."""

    def __init__(self, rank: Rank, task: tasks.ProfileSteps, count: int) -> None:
        self.memory_log: list[str] = []
        self._rank = rank
        self._label: Any = nvtx.range if task.under_nsys else record_function
        self._logs_memory = task.profiler.memory_debug and not task.under_nsys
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
        if self._logs_memory and name != "data":
            sizes = self._rank.accelerator.memory_in_use().items()
            figures = ", ".join(f"{what} {size / files.MIB:.1f} MiB" for what, size in sizes)
            self.memory_log.append(f"step {self._taken} after {name}: {figures}")
