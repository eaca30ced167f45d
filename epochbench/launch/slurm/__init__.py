"""Reads from the environment how this process was started under Slurm."""

import os
import re
import socket
import subprocess
from collections.abc import Mapping

from epochbench.launch.job import Job

SHARE_THE_GPUS = "Ask Slurm for --gpus-per-node in place of --gpus-per-task or --gpu-bind"

# Slurm numbers its special steps (batch, extern, interactive) from the top of 32 bits.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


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


def ended_tasks(output: str) -> int:
    """How many tasks have failed, by what srun has printed."""
    lists = re.findall(r"(?m)^srun: error: \S+: tasks? ([\d,-]+): ", output)
    ranges = re.findall(r"(\d+)(?:-(\d+))?", ",".join(lists))
    return len({task for low, high in ranges for task in range(int(low), int(high or low) + 1)})


def own_node() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def node_names(job: Job) -> list[str]:
    nodes = os.environ.get("SLURM_STEP_NODELIST" if job.role == "task" else "SLURM_JOB_NODELIST")
    return _show("hostnames", nodes or "").split()


def gpus_by_node(job: Job) -> dict[str, int]:
    """What the job holds. No variable says this of any node but the one that it is read on."""
    return {
        node: count
        for nodes, count in gpus_in(_show("job", job.id, "--details"))
        for node in _show("hostnames", nodes).split()
    }


def gpus_in(description: str) -> list[tuple[str, int]]:
    """Each list of nodes in scontrol's description of a job, with the GPUs on each of them."""
    groups = re.findall(r"(?m)^ +Nodes=(\S+) CPU_IDs=.* GRES=(\S*)", description)
    gpus = re.compile(r"(?:^|,)gpu(?::[^:(,]+)?:(\d+)\(")  # as in gpu:a100:2(IDX:0,3)
    return [(nodes, sum(map(int, gpus.findall(held)))) for nodes, held in groups]


def _show(*what: str) -> str:
    """Empty where Slurm's commands cannot be run, as in a container."""
    try:
        return subprocess.run(["scontrol", "show", *what], capture_output=True, text=True).stdout
    except OSError:
        return ""


def granted_gpus(env: Mapping[str, str] = os.environ) -> bool:
    listed = env.get("SLURM_STEP_GPUS") or env.get("SLURM_JOB_GPUS")
    return bool(listed) or env.get("SLURM_GPUS_ON_NODE", "0") != "0"


def granted_cores(env: Mapping[str, str] = os.environ) -> int | None:
    return int(env["SLURM_CPUS_ON_NODE"]) if "SLURM_CPUS_ON_NODE" in env else None


def granted_memory_bytes(env: Mapping[str, str] = os.environ) -> int | None:
    """On this node. Slurm counts in MiB, and --mem=0 asks for all."""
    per_core = int(env.get("SLURM_MEM_PER_CPU", 0)) * (granted_cores(env) or 0)
    return (int(env.get("SLURM_MEM_PER_NODE", 0)) or per_core) * 2**20 or None
