"""The job steps that start one agent on each node, holding all of that node's GPUs."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from epochbench.launch.job import Job

# srun takes these as options, and they describe the job's tasks, not one agent a node.
_TASK_LAYOUT = re.compile(
    r"(SLURM|SRUN)_(NTASKS.*|NPROCS|(CPUS|GPUS|TRES)_PER_TASK|(CPU|GPU|MEM|TRES)_BIND.*"
    r"|DISTRIBUTION|EXACT|EXCLUSIVE|PTY_.*|GRES|GPUS|GPUS_PER_(NODE|SOCKET)|CPUS_PER_GPU)"
)
_SRUN = (
    "srun",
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
)


class Step(NamedTuple):
    srun: list[str]
    nodes: int


def one_task_a_node(job: Job, gpus: Mapping[str, int]) -> Iterator[Step]:
    """`gpus` is what the job holds on each node.

    A step that inherits the job's request can get fewer. And Slurm refuses a step more GPUs a node
    than the job's poorest node has, so each richer node takes a step of its own.
    """
    if not any(gpus.values()):
        yield Step([*_SRUN, f"--nodes={job.nodes}", f"--ntasks={job.nodes}"], job.nodes)
        return
    fewest = min(gpus.values())
    poorest = [node for node, count in gpus.items() if count == fewest]
    yield _on(poorest, f"--gpus-per-node={fewest}" if fewest else "--gres=none")
    yield from (_on([node], f"--gpus={count}") for node, count in gpus.items() if count > fewest)


def _on(nodes: list[str], gpus: str) -> Step:
    where = f"--nodes={len(nodes)}", f"--ntasks={len(nodes)}", f"--nodelist={','.join(nodes)}"
    return Step([*_SRUN, *where, gpus], len(nodes))


def environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not _TASK_LAYOUT.fullmatch(name)}
