"""Reads from the environment how this process was started under Slurm."""

import os
import re
import socket
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

# Slurm numbers its special steps (batch, extern, interactive) from the top of 32 bits.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0

# srun takes these as options, and they describe the job's tasks, not one agent a node.
_TASK_LAYOUT = re.compile(
    r"(SLURM|SRUN)_(NTASKS.*|NPROCS|(CPUS|GPUS|TRES)_PER_TASK|(CPU|GPU|MEM|TRES)_BIND.*"
    r"|DISTRIBUTION|EXACT|EXCLUSIVE|PTY_.*)"
)


@dataclass(frozen=True, kw_only=True)
class Job:
    id: str
    # task: one of the copies that srun started. batch: a job script. shell: salloc or srun --pty.
    role: Literal["task", "batch", "shell"]
    step: str
    task: int
    tasks: int
    nodes: int
    tasks_per_node: int
    on_a_node: bool


def current_job(env: Mapping[str, str] = os.environ) -> Job | None:
    # An ssh session adopted into a job has the job's id and nothing to size a step by.
    if "SLURM_JOB_ID" not in env or "SLURM_JOB_NUM_NODES" not in env:
        return None
    in_step = "SLURM_STEP_NUM_TASKS" in env and 0 <= int(env["SLURM_STEP_ID"]) < _FIRST_SPECIAL_STEP
    is_task = in_step and "SLURM_PTY_PORT" not in env
    is_batch = "SLURMD_NODENAME" in env and "SLURM_STEP_ID" not in env
    if is_task:  # in a smaller step, only SLURM_STEP_* describe the step
        nodes, layout = env["SLURM_STEP_NUM_NODES"], env["SLURM_STEP_TASKS_PER_NODE"]
    else:
        # Where no tasks were asked for, Slurm counts one for every CPU.
        asked = "SLURM_NTASKS" in env or "SLURM_NTASKS_PER_NODE" in env
        nodes = env["SLURM_JOB_NUM_NODES"]
        layout = env.get("SLURM_TASKS_PER_NODE", "1") if asked else "1"
    return Job(
        id=env["SLURM_JOB_ID"],
        role="task" if is_task else "batch" if is_batch else "shell",
        step=f"{env.get('SLURM_RESTART_COUNT', '0')}.{env.get('SLURM_STEP_ID', '')}",
        task=int(env["SLURM_PROCID"]) if in_step else 0,
        tasks=int(env["SLURM_STEP_NUM_TASKS"]) if is_task else 1,
        nodes=int(nodes),
        tasks_per_node=min(counts(layout)),
        on_a_node="SLURMD_NODENAME" in env,
    )


def counts(text: str) -> list[int]:
    """Expand Slurm's `2(x3),1` to [2, 2, 2, 1]."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    return [int(count) for count, times in runs for _ in range(int(times or 1))]


def own_node() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def node_names(job: Job) -> list[str]:
    """Empty where Slurm's commands cannot be run, as in a container."""
    nodes = os.environ.get("SLURM_STEP_NODELIST" if job.role == "task" else "SLURM_JOB_NODELIST")
    try:
        command = ["scontrol", "show", "hostnames", nodes or ""]
        return subprocess.run(command, capture_output=True, text=True).stdout.split()
    except OSError:
        return []


def granted_gpus(env: Mapping[str, str] = os.environ) -> bool:
    listed = env.get("SLURM_STEP_GPUS") or env.get("SLURM_JOB_GPUS")
    return bool(listed) or env.get("SLURM_GPUS_ON_NODE", "0") != "0"


def granted_cores(env: Mapping[str, str] = os.environ) -> int | None:
    return int(env["SLURM_CPUS_ON_NODE"]) if "SLURM_CPUS_ON_NODE" in env else None


def once_a_node(job: Job, command: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """The srun command and environment that run `command` with all of each node's share."""
    srun = [
        "srun",
        f"--nodes={job.nodes}",
        f"--ntasks={job.nodes}",
        "--ntasks-per-node=1",
        "--whole",
        "--overlap",  # under `srun --pty`, the shell's own step holds the resources
        "--cpu-bind=none",
        "--mpi=none",
        "--export=ALL",
        "--kill-on-bad-exit=0",  # these three: losing one agent must not end the others
        "--wait=0",
        "--no-kill",
        "--job-name=epochbench",
    ]
    if per_task := os.environ.get("SLURM_GPUS_PER_TASK"):  # a step keeps that rule unless told
        each = int(per_task.rpartition(":")[2])
        srun.append(f"--gpus-per-node={each * job.tasks_per_node}")
    env = {name: value for name, value in os.environ.items() if not _TASK_LAYOUT.fullmatch(name)}
    return [*srun, *command], env
