"""A few timed steps with no checks, for the search of `--strategy auto`."""

import math
import statistics

import torch

from epochbench import tasks
from epochbench.launch.heartbeat import Heartbeat
from epochbench.worker.loop import first_steps
from epochbench.worker.rank import start

_PACE_STEPS = 2  # they end the warm-up, and tell how many steps fit into the time
_MOST_STEPS = 500


def time_steps(task: tasks.TimeSteps, heartbeat: Heartbeat) -> tasks.TimedSteps:
    with start(task, heartbeat) as rank:
        memory = rank.accelerator.memory_meter()
        loop, _ = first_steps(rank, memory)
        indices = rank.sampler.epoch(1)

        def seconds_of(steps: int) -> list[float]:
            return loop.run(indices[torch.arange(steps) % len(indices)]).step_seconds

        steps = _PACE_STEPS
        step_seconds = rank.group.largest(min(seconds_of(steps)))
        if task.hopeless_step_seconds is None or step_seconds < task.hopeless_step_seconds:
            steps = min(_MOST_STEPS, max(task.least_steps, math.ceil(task.seconds / step_seconds)))
            step_seconds = rank.group.largest(statistics.median(seconds_of(steps)))
        return tasks.TimedSteps(
            steps=steps,
            step_seconds=step_seconds,
            peak_memory_bytes=memory.readings().get("peak_memory_bytes"),
            has_batch_norm=rank.strategy.objective.has_batch_norm(),
        )
