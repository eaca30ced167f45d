"""What a scheduler says of the job that this process runs in, whichever launcher started it."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

# The elements of an array share LSF's and Grid Engine's job id.
JOB_IDS = "PBS_JOBID", "LSB_JOBID", "LSB_JOBINDEX", "SLURM_JOB_ID", "JOB_ID", "SGE_TASK_ID"

_HETEROGENEOUS_NODES = re.compile(r"SLURM_JOB_NUM_NODES_HET_GROUP_\d+")


class Grant(NamedTuple):
    scheduler: str
    nodes: int


def grant(env: Mapping[str, str]) -> Grant | None:
    nodes_by_scheduler = {
        "Slurm": _slurm_nodes(env),
        "PBS": len(pbs_hosts(env)),
        "LSF": len(_lsf_hosts(env)),
        "Grid Engine": len(_hosts_in(env.get("PE_HOSTFILE"))),
    }
    for scheduler, nodes in nodes_by_scheduler.items():
        if nodes:
            return Grant(scheduler, nodes)
    return None


def pbs_hosts(env: Mapping[str, str]) -> set[str]:
    return _hosts_in(env.get("PBS_NODEFILE"))


def _lsf_hosts(env: Mapping[str, str]) -> set[str]:
    """LSF leaves out a variable whose list would be too long."""
    hosts_and_slots = env.get("LSB_MCPU_HOSTS", "").split()
    listed = set(hosts_and_slots[::2] or env.get("LSB_HOSTS", "").split())
    return listed or _hosts_in(env.get("LSB_DJOB_HOSTFILE"))


def _slurm_nodes(env: Mapping[str, str]) -> int:
    names = list(filter(_HETEROGENEOUS_NODES.fullmatch, env)) or ["SLURM_JOB_NUM_NODES"]
    return sum(int(env[name]) for name in names if env.get(name, "").isdecimal())


def _hosts_in(file: str | None) -> set[str]:
    """The first word of each line. A host has a line for each of its slots."""
    try:
        lines = Path(file).read_text(errors="replace").splitlines() if file else []
    except OSError:  # it is on the job's first node only
        return set()
    return {line.split()[0] for line in lines if line.strip()}
