"""Counts the tasks of HPE Cray's launcher, PALS, which does not always say how many there are."""

import struct
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from epochbench.errors import InputError
from epochbench.launch import schedulers

GIVE_THE_SIZE = "Give the number of tasks twice, as in `mpiexec -n 4 --env PMI_SIZE=4`."

# The start of pals_header_t in pals.h: the version, the file's size, and then an entry's size, an
# offset and a count for each of the network profiles, the commands and the tasks.
_HEADER = struct.Struct("@iN NNi NNi NNi")
_KNOWN_VERSIONS = range(1, 6)


def is_imitated_by_srun(env: Mapping[str, str]) -> bool:
    """`srun --mpi=cray_shasta` sets the variables of PALS too."""
    return env.get("PALS_APID") == f"{env.get('SLURM_JOB_ID')}.{env.get('SLURM_STEP_ID')}"


def count_tasks(env: Mapping[str, str], task: int, tasks_here: int) -> int:
    """Exact in task 0, which waits for the others. Those only need to know that it is there."""
    if env.get("PMI_SIZE", "").isdecimal():
        return int(env["PMI_SIZE"])
    described = tasks_in_apinfo(Path(env["PALS_APINFO"])) if "PALS_APINFO" in env else None
    if described:
        return described
    hosts = schedulers.pbs_hosts(env)
    if hosts:
        return max(len(hosts) * tasks_here, task + 1)
    if task > 0 and "PBS_NODEFILE" in env:  # the file is on the first node only
        return task + tasks_here
    raise InputError(f"PALS does not say how many tasks it has started. {GIVE_THE_SIZE}")


def tasks_in_apinfo(path: Path) -> int | None:
    with suppress(OSError, struct.error), path.open("rb") as file:
        version, *_, tasks = _HEADER.unpack(file.read(_HEADER.size))
        if version in _KNOWN_VERSIONS and tasks > 0:
            return int(tasks)
    return None
