"""What a timed run measures besides its steps, and the rank's report of it all."""

import sys
from collections.abc import Sequence
from typing import Any

from epochbench import tasks
from epochbench.accelerator import Accelerator
from epochbench.launch.heartbeat import Heartbeat, Stage
from epochbench.results.findings import Findings
from epochbench.results.result import RankReport
from epochbench.worker.events import Source
from epochbench.worker.group import Group
from epochbench.worker.split import Splitter
from epochbench.worker.stopwatch import Steps, Window
from epochbench.worker.telemetry import tensorboard
from epochbench.worker.telemetry.cores import OtherLoad
from epochbench.worker.telemetry.sensors import Sensors


class Meters:
    """Call `end_startup`, then `begin_epoch` for each epoch, `end_epochs`, and `report`."""

    def __init__(
        self, task: tasks.TimedRun, accelerator: Accelerator, group: Group, heartbeat: Heartbeat
    ) -> None:
        self.memory = accelerator.memory_meter()
        self.readings: dict[str, int | float] = {}  # by their metric's name
        self._task = task
        self._group = group
        self._heartbeat = heartbeat

    def end_startup(self, source: Source, loader_workers: int) -> None:
        info = self._task.rank_info
        self.splitter = Splitter(source, spans_nodes=self._task.case.topology.nodes > 1)
        self._startup_seconds = self._heartbeat.age_seconds
        self._sensors = Sensors(info.gpu_uuids, cpu_packages=info.local_rank == 0)
        self._other_load = OtherLoad(info.cores, info.threads + loader_workers)

    def begin_epoch(self, number: int, steps: int) -> list[Window]:
        """Returns the windows for that epoch's stopwatch."""
        self._heartbeat.enter(Stage.TRAINING, epoch=number, steps=steps)
        return [self._other_load.window(), self._sensors.window(), self.splitter.window()]

    def end_epochs(self) -> None:
        """Before the checks gather whole weights, which would raise the peak."""
        self._heartbeat.enter(Stage.FINISHING)
        self.readings |= self.memory.readings()

    def report(self, epochs: Sequence[Steps], findings: Findings, **fields: Any) -> RankReport:
        """`fields` are those that only the source knows. All ranks call this together."""
        task = self._task
        board_error = None
        if not self._group.largest(bool(findings.fault)):
            board_error = tensorboard.write_epochs(task.board, task.case, epochs, self._group)
        step_split, slowdowns = self.splitter.read()
        packages = [name for name in sys.modules if "." not in name]
        return RankReport(
            startup_seconds=self._startup_seconds,
            epochs=tuple(epoch.summary() for epoch in epochs),
            cpu_seconds=sum(epoch.cpu_seconds for epoch in epochs),
            readings=self.readings,
            other_load=self._other_load.share(),
            sensors=self._sensors.summaries(),
            board_error=board_error,
            modules=tuple(packages) if task.rank_info.rank == 0 else (),
            findings=findings,
            step_split=step_split,
            slowdowns=tuple(slowdowns),
            **fields,
        )
