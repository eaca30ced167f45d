"""One device's pace once it is hot: the baseline's training step, over and over, with no peers."""

import time
from functools import partial

from epochbench import tasks
from epochbench.launch.heartbeat import Heartbeat, Stage
from epochbench.worker.loop import Loop
from epochbench.worker.rank import start
from epochbench.worker.telemetry.cores import OtherLoad, seconds_queued
from epochbench.worker.telemetry.sensors import Sensors
from epochbench.worker.training import WorkloadTraining

# Shares of the run. The rest keeps the load on for devices that started later.
_HEATING = 0.5
_MEASURED = 0.4


def time_device(task: tasks.TimeDevice, heartbeat: Heartbeat) -> tasks.DeviceSpeed:
    with start(task, heartbeat) as rank:
        loop = Loop(WorkloadTraining(rank))
        indices = rank.sampler.warm_up()
        # The same arithmetic on the same values, however many steps it takes.
        run = partial(loop.run, epoch=None)

        def train_until(deadline: float) -> float:
            steps: list[float] = []
            while not steps or time.monotonic() < deadline:
                steps += run(indices).step_seconds
            return sum(steps) / len(steps)

        heartbeat.enter(Stage.WARMING_UP)
        run(indices[:1])
        rank.end_first_step()
        began = time.monotonic()
        train_until(began + _HEATING * task.seconds)
        sensors = Sensors(rank.info.gpu_uuids, cpu_packages=False)
        load = OtherLoad(rank.info.cores, rank.info.threads + task.case.recipe.loader_workers)
        with load.window(), sensors.window():
            since = time.monotonic()
            queued = seconds_queued()
            step_seconds = train_until(began + (_HEATING + _MEASURED) * task.seconds)
            core_wait = (seconds_queued() - queued) / (time.monotonic() - since)
        train_until(began + task.seconds)
        return tasks.DeviceSpeed(
            step_seconds=step_seconds,
            other_load=load.share(),
            sensors=sensors.summaries(),
            core_wait=core_wait,
        )
