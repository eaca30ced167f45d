"""How this process was started on a cluster. Reads that for mpirun and torchrun."""

import hashlib
import math
import re
import signal
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

# Libraries take a rank's place from these, and a case's ranks are not the launcher's tasks.
LAUNCHER_VARIABLE = re.compile(
    r"(OMPI_COMM_WORLD|PMI|PMIX|MPI_LOCAL[A-Z]*|TORCHELASTIC|GROUP_WORLD|ROLE)(_.*)?"
    r"|RANK|WORLD_SIZE|GROUP_RANK|NODE_RANK|LOCAL_(RANK|WORLD_SIZE)"
)

# LSF sends SIGUSR2 at the run limit and SIGXCPU at the CPU limit. Grid Engine, and the usual
# `sbatch --signal`, warn with SIGUSR1. Each goes to every process of the job.
LIMIT_SIGNALS = signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU

_Name = Literal["Slurm", "mpirun", "torchrun"]

# What only that launcher sets, and its variables for this task, all tasks and this node's tasks.
# RANK and WORLD_SIZE alone are left over in many shells and pods.
_LAUNCHERS: list[tuple[_Name, tuple[str, str, str, str]]] = [
    ("torchrun", ("TORCHELASTIC_RUN_ID", "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")),
    ("mpirun", ("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
                "OMPI_COMM_WORLD_LOCAL_SIZE")),
    ("mpirun", ("MPI_LOCALRANKID", "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS")),  # MPICH, Intel MPI
]  # fmt: skip
# The same in all tasks of a job, and not in two jobs at once.
_IDENTIFYING = (
    "TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT", "PMIX_NAMESPACE",
    "OMPI_MCA_ess_base_jobid", "PBS_JOBID", "LSB_JOBID", "SLURM_JOB_ID", "JOB_ID",
)  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class Job:
    launcher: _Name = "Slurm"
    id: str
    # task: one of the launcher's copies. batch: a job script. shell: salloc or srun --pty.
    role: Literal["task", "batch", "shell"] = "task"
    step: str = "0"
    task: int
    tasks: int
    nodes: int
    tasks_per_node: int
    on_a_node: bool = True
    first_host: str | None = None  # that of task 0, if the launcher tells it


def of_launcher(env: Mapping[str, str]) -> Job | None:
    """None unless this is one of several tasks."""
    for launcher, (mark, *names) in _LAUNCHERS:
        if mark in env and all(env.get(name, "").isdecimal() for name in names):
            task, tasks, here = (int(env[name]) for name in names)
            if tasks > 1 and here:
                known = " ".join(env.get(name, "") for name in _IDENTIFYING)
                return Job(
                    launcher=launcher,
                    id=hashlib.sha256(f"{known} {tasks}".encode()).hexdigest()[:16],
                    task=task,
                    tasks=tasks,
                    nodes=math.ceil(tasks / here),
                    tasks_per_node=here,
                    first_host=env.get("MASTER_ADDR") if launcher == "torchrun" else None,
                )
    return None
