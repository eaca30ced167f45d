"""A rank that trains on its own cores."""

import itertools
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from epochbench.accelerator import host_memory, switches
from epochbench.accelerator.interface import Accelerator, MemoryMeter, StepClock
from epochbench.plan.precision import Precision

_LIBRARY_BYTES = 40 * 2**20  # the kernels' code and workspaces that a first step pages in


class Cpu(Accelerator):
    backend = "gloo"
    has_own_memory = False
    has_streams = False
    profiler_activities = (ProfilerActivity.CPU,)
    link_test_bytes = 2**24
    precision_switches = switches.ON_CPU

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    def claim_cores(self) -> None:
        super().claim_cores()
        # Else gloo's socket thread preempts the thread whose lock it needs, and spins for a whole
        # time slice. That adds milliseconds to a collective, at random.
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

    @staticmethod
    def other_bytes(data_bytes: int, capacity_bytes: int) -> int:
        return _LIBRARY_BYTES

    def precision_code(self, precision: Precision) -> list[str]:
        return []

    def stop_tuning(self, *, repeatable: bool = False) -> None:
        """No CPU kernel is chosen by trying it out."""

    def synchronize(self) -> None:
        """A CPU kernel has finished when its call returns."""

    def step_clock(self) -> StepClock:
        return _HostClock()

    def random_state(self) -> bytes:
        return torch.get_rng_state().numpy().tobytes()

    def generators(self) -> list[torch.Generator]:
        return [torch.default_generator]

    def memory_meter(self) -> MemoryMeter:
        return host_memory.Meter(self.rank_info)

    def memory_in_use(self) -> dict[str, int]:
        return host_memory.in_use()

    def has_room_for(self, size_bytes: int) -> bool:
        return True  # it is mapped from its file

    def prefetched(self, batches: Iterable[Any]) -> Iterator[Any]:
        return iter(batches)


class _HostClock:
    def __init__(self) -> None:
        self._marks: list[float] = []

    def mark(self) -> None:
        self._marks.append(time.perf_counter())

    def intervals(self) -> list[float]:
        return [end - start for start, end in itertools.pairwise(self._marks)]
