"""Undoes what a launcher or the shell has set up for an MPI program's ranks.

A task here is not a rank. It holds all of its node's share, which epochbench divides for each case.
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from itertools import filterfalse

import psutil
import pynvml

# With any of these, importing torch binds the agent, and so every rank, to one core.
_THREAD_BINDING = "OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"
_TASK_MARKS = "OMPI_COMM_WORLD_RANK", "MPI_LOCALRANKID", "PALS_RANKID"


def without_thread_binding(env: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if name not in _THREAD_BINDING}


def take_launchers_cores() -> None:
    """As `--bind-to none` would, which each launcher spells in its own way.

    The launcher's daemon on this node has the cores that the scheduler granted.
    """
    if not any(mark in os.environ for mark in _TASK_MARKS):
        return
    daemon = next(filterfalse(_is_in_task, psutil.Process().parents()), None)
    with suppress(psutil.Error, OSError):  # it has ended, and this task is about to
        if daemon and daemon.name() != "slurmstepd":  # srun binds a task to what was granted
            cores = os.sched_getaffinity(daemon.pid)
            if cores > os.sched_getaffinity(0):
                os.sched_setaffinity(0, cores)


def with_own_gpus(env: Mapping[str, str]) -> dict[str, str]:
    """PBS lists the first node's GPUs by UUID, and Hydra and PALS copy that list to every node.

    If this node shows as many GPUs as are listed, they are the job's. If it shows more, some may be
    another job's. The list then stays, and the inspection of the node reports it.
    """
    own = dict(env)
    listed = env.get("CUDA_VISIBLE_DEVICES", "").split(",")
    if all(name.startswith("GPU-") for name in listed) and len(set(listed)) == _count_gpus():
        del own["CUDA_VISIBLE_DEVICES"]
    return own


def _is_in_task(process: psutil.Process) -> bool:
    """Such as a shell script between the launcher and this process."""
    try:
        env = process.environ()
    except psutil.Error:  # a daemon of root's
        return False
    return any(mark in env for mark in _TASK_MARKS)


def _count_gpus() -> int:
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        return int(pynvml.nvmlDeviceGetCount())
    return 0
