"""Runs steps under torch.profiler, and writes what it saw."""

import gzip
import shutil
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
import torch

from epochbench import files, tasks, text
from epochbench.accelerator import Accelerator
from epochbench.errors import InputError
from epochbench.launch.heartbeat import Heartbeat
from epochbench.results import trace
from epochbench.results.result import Profile
from epochbench.worker import loading
from epochbench.worker.profiling.operators import Operators

# For each byte of a trace's JSON: the profiler's events as Python objects, and the gzipped file.
_MEMORY_PER_BYTE = 10
_DISK_PER_BYTE = 0.2


class Tracer:
    def __init__(
        self, task: tasks.ProfileSteps, accelerator: Accelerator, heartbeat: Heartbeat
    ) -> None:
        settings = task.profiler
        self._task = task
        self._accelerator = accelerator
        self._heartbeat = heartbeat
        self._settings = settings
        self._has_kernels = accelerator.has_streams
        self._traces: list[Path] = []
        self._operators = Operators(
            on_gpu=self._has_kernels,
            memory="memory" in settings.details,
            flops="flops" in settings.details,
        )
        self._handler = None
        if settings.handler:
            module = loading.load(settings.handler.path)
            with loading.blaming(settings.handler.path, "looking for the trace handler"):
                self._handler = getattr(module, settings.handler.function)

    @contextmanager
    def requiring_room(self) -> Iterator[None]:
        """Surrounds one step, and refuses a schedule whose traces would fill memory or disk."""
        with tempfile.TemporaryDirectory() as folder:
            with self._profiler() as profiler:
                yield
            profiler.export_chrome_trace(f"{folder}/step.json")
            step_bytes = Path(folder, "step.json").stat().st_size
        schedule = self._settings.schedule
        topology = self._task.case.topology
        cycle_bytes = step_bytes * schedule.active
        needs = {
            "memory": (
                cycle_bytes * topology.per_node * _MEMORY_PER_BYTE,
                psutil.virtual_memory().available,
            ),
            "disk": (
                cycle_bytes * schedule.repeat * topology.devices * _DISK_PER_BYTE,
                shutil.disk_usage(self._task.folder).free,
            ),
        }
        for what, (needed, free) in needs.items():
            if needed > free:
                raise InputError(
                    f"this profile would fill the {what}: it needs about {text.size(int(needed))}, "
                    f"and {text.size(free)} is free. Lower active or repeat in --prof-schedule, or "
                    "remove stacks from --prof-with."
                )

    def recording(self) -> torch.profiler.profile:
        schedule = torch.profiler.schedule(**self._settings.schedule.model_dump())
        return self._profiler(schedule=schedule, on_trace_ready=self._save_cycle)

    def _write_summary(self) -> None:
        task = self._task
        folder = task.folder
        title = f"{task.case.id}, rank {task.rank_info.rank}"
        sizes = [
            f"  {name}: {text.size(size)}"
            for name, size in self._accelerator.memory_in_use().items()
        ]
        summary = "\n".join([title, self._operators.as_text(), "", "Memory overview", *sizes, ""])
        files.write_atomically(folder / "profiler_summary.txt", summary.encode())
        files.write_atomically(folder / "profiler_summary.csv", self._operators.as_csv().encode())

    def finish(self) -> Profile:
        if self._task.writes_summary:
            self._write_summary()
        try:
            cycles = [trace.breakdown(path, on_cuda=self._has_kernels) for path in self._traces]
        except trace.Unavailable as reason:
            return Profile(unavailable=str(reason))
        has_communication = any(cycle.communication_us for cycle in cycles)
        if self._task.case.topology.devices > 1 and not has_communication:
            return Profile(unavailable="the engine's communication does not show in the trace")
        return Profile(breakdown=trace.Breakdown.mean(cycles))

    def _profiler(self, **options: Any) -> torch.profiler.profile:
        details = self._settings.details
        return torch.profiler.profile(
            activities=self._accelerator.profiler_activities,
            record_shapes="shapes" in details,
            profile_memory="memory" in details,
            # An eager model's modules appear only as frames of its Python stacks.
            with_stack="stacks" in details or "modules" in details,
            with_flops="flops" in details,
            with_modules="modules" in details,
            **options,
        )

    def _save_cycle(self, profiler: Any) -> None:
        rank = self._task.rank_info.rank
        folder = self._task.folder
        path = folder / f"trace_rank{rank}_cycle{len(self._traces) + 1}.json.gz"
        with files.writing(path):
            profiler.export_chrome_trace(str(path))
            if self._settings.tensorboard:
                name = f"{socket.gethostname()}_rank{rank}.{time.time_ns()}.pt.trace.json.gz"
                (folder / "tensorboard").mkdir(exist_ok=True)
                shutil.copy(path, folder / "tensorboard" / name)
        self._traces.append(path)
        if self._task.writes_summary:
            self._operators.add(profiler.key_averages())
        if self._handler:
            # torch exports a trace only once, and most handlers want to export it too.
            profiler.export_chrome_trace = lambda target, **_: _copy_trace(path, Path(target))
            self._handler(profiler)
            del profiler.export_chrome_trace
        self._heartbeat.tick()


def _copy_trace(gzipped: Path, target: Path) -> None:
    opener: Any = open if target.suffix == ".gz" else gzip.open
    with opener(gzipped, "rb") as source, target.open("wb") as copy:
        shutil.copyfileobj(source, copy)
