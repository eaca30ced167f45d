"""The profiling pass of a script: it runs once more, with a few of its steps traced."""

from collections.abc import Generator
from contextlib import nullcontext

from epochbench import tasks
from epochbench.launch.heartbeat import Stage
from epochbench.plan.case import WARM_UP_STEPS
from epochbench.results.result import Profile
from epochbench.worker.profiling.memory_log import MemoryLog
from epochbench.worker.profiling.tracing import Tracer
from epochbench.worker.script.watcher import Watcher


def steps_needed(task: tasks.ProfileSteps) -> int:
    return WARM_UP_STEPS + 1 + task.profiler.schedule.steps  # one more, to size a trace by


def plan(task: tasks.ProfileSteps, watcher: Watcher) -> Generator[None, None, Profile]:
    accelerator, schedule = watcher.accelerator, task.profiler.schedule
    log = MemoryLog(task, accelerator)

    def step() -> Generator[None, None, None]:
        yield
        log.note(watcher.steps, "optimizer")

    for _ in range(WARM_UP_STEPS):
        yield from step()
    watcher.heartbeat.enter(Stage.PROFILING)
    tracer = Tracer(task, accelerator, watcher.heartbeat) if task.traces else None
    with tracer.requiring_room() if tracer else nullcontext():
        yield from step()
    with tracer.recording() if tracer else nullcontext() as profiler:
        for number in range(schedule.steps):
            if schedule.opens_cycle(number):
                watcher.group.barrier()
            yield from step()
            if profiler:
                profiler.step()
    accelerator.synchronize()
    log.write()
    profile = tracer.finish() if tracer else Profile()
    watcher.group.barrier()  # a peer may still need this rank for its last step
    return profile
