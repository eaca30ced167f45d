"""How this process was started on a cluster. Reads that for every launcher but srun."""

import hashlib
import math
import re
import signal
import socket
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import psutil

from epochbench.errors import InputError
from epochbench.launch import pals, schedulers

# Libraries take a rank's place from these, and a case's ranks are not the launcher's tasks.
LAUNCHER_VARIABLE = re.compile(
    r"(OMPI_COMM_WORLD|PMI|PMIX|PALS|MPI_LOCAL[A-Z]*|TORCHELASTIC|GROUP_WORLD|ROLE)(_.*)?"
    r"|RANK|WORLD_SIZE|GROUP_RANK|NODE_RANK|LOCAL_(RANK|WORLD_SIZE)"
)

# LSF sends SIGUSR2 at the run limit and SIGXCPU at the CPU limit. Grid Engine, and the usual
# `sbatch --signal`, warn with SIGUSR1. Each goes to every process of the job.
LIMIT_SIGNALS = signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU

# A task's number under any launcher: PMI's two forms, PMIx, PALS, Flux, mpirun_rsh and aprun.
_TASK_NUMBERS = (
    "PMI_RANK", "PMI_ID", "PMIX_RANK", "PALS_RANKID", "FLUX_TASK_RANK", "MV2_COMM_WORLD_RANK",
    "ALPS_APP_PE",
)  # fmt: skip
_THIS_MACHINE = re.compile(r"localhost|127\.[\d.]+|0\.0\.0\.0|::1?")

_Name = Literal["Slurm", "mpirun", "PALS", "torchrun"]


@dataclass(frozen=True, kw_only=True)
class Job:
    launcher: _Name = "Slurm"
    id: str  # the same in all tasks of a job, and not in two jobs at once
    # task: one of the launcher's copies. batch: a job script. shell: salloc or srun --pty.
    role: Literal["task", "batch", "shell"] = "task"
    step: str = "0"
    task: int
    tasks: int
    nodes: int
    tasks_per_node: int
    on_a_node: bool = True
    first_host: str | None = None  # that of task 0, if the launcher tells it
    join_advice: str = ""  # what else to check, under this launcher, when a task does not join


def of_launcher(env: Mapping[str, str]) -> Job | None:
    """None unless this is one of several tasks. torchrun is first, as another may start it."""
    for read in (_of_torchrun, _of_open_mpi, _of_hydra, _of_pals):
        job = read(env)
        if job and job.tasks > 1:
            return job
    return None


def refuse_unknown_launcher(env: Mapping[str, str]) -> None:
    """Its tasks would each lead a run of their own, on the same devices."""
    for name in _TASK_NUMBERS:
        task = env.get(name, "")
        if task.isdecimal() and int(task) > 0 and task != env.get("SLURM_PROCID"):
            raise InputError(
                f"{name}={task} says that this is one of several tasks, of a launcher that "
                "epochbench does not know. Start it with srun, torchrun, or the mpirun of Open "
                f"MPI, MPICH, Intel MPI or PALS. If this is the only task, unset {name}."
            )


def _of_torchrun(env: Mapping[str, str]) -> Job | None:
    # RANK and WORLD_SIZE alone are left over in many shells and pods.
    place = _numbers(env, "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
    if not (place and "TORCHELASTIC_RUN_ID" in env):
        return None
    address = env.get("MASTER_ADDR", "")
    advice = "Give every node the same --master-addr, by which the others reach the first."
    identity = _values(env, "TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT")
    if _THIS_MACHINE.fullmatch(address):  # every job of one node has 127.0.0.1:29500
        identity.append(socket.gethostname())
    return _job("torchrun", identity, place, first_host=address, join_advice=advice)


def _of_open_mpi(env: Mapping[str, str]) -> Job | None:
    place = _numbers(
        env, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"
    )
    if not (place and "OMPI_COMM_WORLD_LOCAL_RANK" in env):
        return None
    # Over ssh, only the first node has the scheduler's variables.
    # Open MPI 4's id is a 16-bit hash, which mpirun's address makes unique.
    identity = _values(env, "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_hnp_uri")
    return _job("mpirun", identity or _guess_identity(env, place), place)


def _of_hydra(env: Mapping[str, str]) -> Job | None:
    """The launcher of MPICH and Intel MPI."""
    place = _numbers(env, "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS")
    if not (place and "MPI_LOCALRANKID" in env):
        return None
    identity = _hydra_address() or _values(env, "I_MPI_HYDRA_UUID", "PALS_APID")
    return _job("mpirun", identity or _guess_identity(env, place), place)


def _of_pals(env: Mapping[str, str]) -> Job | None:
    """The launcher of HPE Cray machines."""
    numbers = _numbers(env, "PALS_RANKID", "PALS_LOCAL_SIZE")
    if not numbers or pals.is_imitated_by_srun(env):
        return None
    task, tasks_here = numbers
    place = [task, pals.count_tasks(env, task, tasks_here), tasks_here]
    identity = _values(env, "PALS_APID") or _guess_identity(env, place)
    return _job("PALS", identity, place, join_advice=pals.GIVE_THE_SIZE)


def _hydra_address() -> list[str]:
    """MPICH gives its tasks no id, but tells each node's proxy where mpiexec listens."""
    for ancestor in psutil.Process().parents():
        with suppress(psutil.Error):
            command = ancestor.cmdline()
            if ancestor.name() == "hydra_pmi_proxy" and "--control-port" in command:
                return [command[command.index("--control-port") + 1]]
    return []


def _guess_identity(env: Mapping[str, str], place: list[int]) -> list[str]:
    """For a launcher whose own id is out of sight, as from some containers."""
    _, tasks, tasks_here = place
    host = socket.gethostname() if tasks == tasks_here else ""
    return [*_values(env, *schedulers.JOB_IDS), host, *sys.argv[1:]]


def _job(
    launcher: _Name,
    identity: list[str],
    place: list[int],
    *,
    first_host: str | None = None,
    join_advice: str = "",
) -> Job:
    task, tasks, tasks_here = place
    return Job(
        launcher=launcher,
        id=hashlib.sha256(ascii(identity).encode()).hexdigest()[:16],
        task=task,
        tasks=tasks,
        nodes=math.ceil(tasks / tasks_here),
        tasks_per_node=tasks_here,
        first_host=first_host,
        join_advice=join_advice,
    )


def _numbers(env: Mapping[str, str], *names: str) -> list[int] | None:
    """The last name is for the count of this node's tasks, which cannot be 0."""
    if not all(env.get(name, "").isdecimal() for name in names):
        return None
    numbers = [int(env[name]) for name in names]
    return numbers if numbers[-1] > 0 else None


def _values(env: Mapping[str, str], *names: str) -> list[str]:
    return [env[name] for name in names if env.get(name)]
