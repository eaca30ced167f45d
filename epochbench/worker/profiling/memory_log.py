"""Notes a rank's memory as its profiled steps go by."""

from epochbench import files, tasks
from epochbench.accelerator import Accelerator


class MemoryLog:
    def __init__(self, task: tasks.ProfileSteps, accelerator: Accelerator) -> None:
        rank = task.rank_info.rank
        settings = task.profiler
        self._is_on = settings.memory_debug and settings.covers(rank) and not task.under_nsys
        self._path = task.folder / f"memory_rank{rank}.log"
        self._accelerator = accelerator
        self._lines: list[str] = []

    def note(self, step: int, phase: str) -> None:
        if self._is_on:
            sizes = self._accelerator.memory_in_use().items()
            figures = ", ".join(f"{what} {size / files.MIB:.1f} MiB" for what, size in sizes)
            self._lines.append(f"step {step} after {phase}: {figures}\n")

    def write(self) -> None:
        if self._lines:
            files.write_atomically(self._path, "".join(self._lines).encode())
