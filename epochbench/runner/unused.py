"""Finds the nodes and GPUs that a job holds and its run would not use."""

import os
from collections.abc import Iterator

from epochbench.launch import schedulers, slurm
from epochbench.launch.job import Job
from epochbench.launch.launcher import Launcher
from epochbench.plan.allocation import Allocation


def warnings(launcher: Launcher, allocation: Allocation) -> Iterator[str]:
    job, gpus = launcher.job, _gpu_counts(allocation)
    if not launcher.absent:  # a node that is absent is an error of its own
        yield from _nodes(job, len(allocation.nodes))
    if not any(gpus.values()):
        return
    troubled = {info.host for info in allocation.agents.values() if info.gpu_problem}
    without_gpu = [host for host, count in gpus.items() if not count and host not in troubled]
    if without_gpu:
        yield (
            f"No case on GPUs uses {', '.join(without_gpu)}, where torch finds none. Ask for GPUs "
            "on every node, and check the driver and CUDA_VISIBLE_DEVICES there."
        )
    if job and job.launcher == "Slurm":
        yield from _slurms_gpus(job, launcher.agents.hosts, allocation)


def notes(allocation: Allocation) -> Iterator[str]:
    gpus = {host: count for host, count in _gpu_counts(allocation).items() if count}
    if len(set(gpus.values())) > 1:
        counts = ", ".join(f"{host} has {count}" for host, count in gpus.items())
        whole = allocation.whole("cuda")
        yield f"The nodes' GPUs differ in number ({counts}), so the default cases end at {whole}."


def _nodes(job: Job | None, used: int) -> Iterator[str]:
    grant = schedulers.grant(os.environ)
    if not grant or grant.nodes <= used:
        return
    if job and job.launcher == "Slurm" and job.role == "task":  # the user chose a smaller step
        return
    launcher = "mpirun or torchrun"
    if os.environ.get("SLURM_HET_SIZE", "").isdecimal():
        launcher = f"srun --het-group=0-{int(os.environ['SLURM_HET_SIZE']) - 1}"
    yield (
        f"This run uses {used} of the {grant.nodes} nodes that {grant.scheduler} granted. "
        f"To use them all, start one task on each, with {launcher}."
    )


def _slurms_gpus(job: Job, names: list[str], allocation: Allocation) -> Iterator[str]:
    """`names` has each agent's node, as Slurm names it."""
    infos, seen, by_name = allocation.agents, _gpu_counts(allocation), slurm.gpus_by_node(job)
    granted = {info.host: by_name.get(names[agent], 0) for agent, info in infos.items()}
    short = [host for host in seen if seen[host] < granted[host]]
    if short:
        counts = ", ".join(f"{host} has {seen[host]} of {granted[host]}" for host in short)
        yield (
            f"This run sees {sum(seen.values())} of the {sum(granted.values())} GPUs that "
            f"Slurm granted on its nodes: {counts}. To use them all, start pytest without "
            "srun, and do not change CUDA_VISIBLE_DEVICES."
        )
    bound = [info.host for info in infos.values() if 0 < len(info.gpus) < seen[info.host]]
    if bound:
        hosts = ", ".join(dict.fromkeys(bound))
        yield (
            f"On {hosts}, a Slurm task does not see the other tasks' GPUs, so NCCL "
            f"may fail or be slow within a node. {slurm.SHARE_THE_GPUS}."
        )


def _gpu_counts(allocation: Allocation) -> dict[str, int]:
    return {host: len(allocation.gpus(host)) for host in allocation.nodes}
