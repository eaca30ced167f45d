"""How much more of its node's memory a job can take before it is killed."""

import os
from collections.abc import Iterator
from contextlib import suppress

import psutil

from epochbench.launch import slurm
from epochbench.worker.telemetry import cgroups

_JOB_ON_NODE = "SLURM_JOB_ID", "SLURMD_NODENAME"


class FreeMemory:
    """Make it once all of the node's ranks have started, so that it counts them."""

    def __init__(self) -> None:
        self._groups = cgroups.memory_groups()  # found once, as a watch reads them often
        self._granted_bytes = slurm.granted_memory_bytes()
        limit = cgroups.memory_bytes()
        if self._granted_bytes and limit and limit <= self._granted_bytes:
            self._granted_bytes = None  # the cgroup enforces it, and counts shared pages once
        self._job = list(_processes_of_job()) if self._granted_bytes else []

    def read_bytes(self) -> int:
        """The least that the machine, any cgroup and Slurm's grant leave."""
        free = [psutil.virtual_memory().available, *cgroups.free_memory_bytes(self._groups)]
        if self._granted_bytes:
            # With no cgroup, Slurm adds up the resident sets of a job's processes.
            free.append(self._granted_bytes - sum(map(_resident_bytes, self._job)))
        return max(0, min(free))


def _processes_of_job() -> Iterator[psutil.Process]:
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            environment = process.environ()
            if all(environment.get(name) == os.environ.get(name) for name in _JOB_ON_NODE):
                yield process


def _resident_bytes(process: psutil.Process) -> int:
    try:
        return process.memory_info().rss
    except psutil.Error:  # it has ended
        return 0
