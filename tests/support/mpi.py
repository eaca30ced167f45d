"""Real MPI launchers on the test cluster, in a job whose scheduler is only its variables."""

import os
import shlex
import shutil
from pathlib import Path

import pytest

from support.lab import LAB

_CONDA_PACKAGES = {"Open MPI 5": "openmpi", "MPICH": "mpich", "Intel MPI": "impi_rt"}
LAUNCHERS = "Open MPI 4", *_CONDA_PACKAGES

# What docs/slurm.md gives, for two nodes.
_OPEN_MPI = "mpirun --map-by ppr:1:node -x PATH"
DOCUMENTED = dict.fromkeys(LAUNCHERS, _OPEN_MPI) | {
    "MPICH": "mpiexec -n 2 -ppn 1",
    "Intel MPI": "mpiexec -n 2 -ppn 1",
}

# What only the test cluster needs. Hydra reads the hosts from the scheduler's variables.
_AS_ROOT = "--allow-run-as-root --hostfile {nodes} -x PYTHONPATH -x TEST_TOKEN"
_FOR_THE_LAB = {
    "Open MPI 4": _AS_ROOT + " --mca plm_rsh_agent {ssh}",
    "Open MPI 5": _AS_ROOT + " --prtemca plm_ssh_agent {ssh}",
    "MPICH": "-iface eth0 -launcher ssh -launcher-exec {ssh}",
    "Intel MPI": "-iface eth0 -bootstrap ssh -bootstrap-exec {ssh}",
}

# Like ssh, it takes options and passes on no variable.
_SSH = """#!/bin/bash
while [[ $1 == -* ]]; do shift; done
exec env -i PATH=/usr/bin:/bin HOME={home} SLURM_LAB_DIR={lab} {script} on "$@"
"""


def pbs(project):
    nodes = str(_node_file(project))
    return {"PBS_JOBID": "7.server", "PBS_ENVIRONMENT": "PBS_BATCH", "PBS_NODEFILE": nodes}


def lsf(index=0):
    job = {"LSB_JOBID": "7", "LSB_JOBINDEX": str(index), "LSB_MCPU_HOSTS": "node1 2 node2 2 "}
    return job | {"LSF_BINDIR": "/absent", "LSF_ENVDIR": "/absent"}  # how Hydra knows LSF


def _node_file(project):
    path = project.path / "nodefile"
    if not path.exists():
        path.write_text("node1\nnode1\nnode2\nnode2\n")
    return path


def folder_of(launcher):
    if launcher == "Open MPI 4":
        if not shutil.which("mpirun.openmpi"):
            pytest.skip("needs Debian's openmpi-bin")
        return Path(shutil.which("mpirun.openmpi")).parent
    if "EPOCHBENCH_MPI" not in os.environ:
        pytest.skip(f"EPOCHBENCH_MPI names no folder with {launcher}")
    return Path(os.environ["EPOCHBENCH_MPI"], _CONDA_PACKAGES[launcher], "bin")


def start(cluster, launcher, scheduler, *command, launch=None, **env):
    """Runs the launcher on node1, as a job's script would."""
    ssh = cluster.path / "ssh"
    if not ssh.exists():
        lab = cluster.env["SLURM_LAB_DIR"]
        ssh.write_text(_SSH.format(home=cluster.path.parent, lab=lab, script=LAB))
        ssh.chmod(0o755)
    program, *options = (launch or DOCUMENTED[launcher]).split()
    options += _FOR_THE_LAB[launcher].format(ssh=ssh, nodes=_node_file(cluster)).split()
    folder = folder_of(launcher)
    line = shlex.join(["exec", str(folder / program), *options, *command])
    path = f"{cluster.env['PATH']}:{folder}"
    return cluster.start(LAB, "on", "node1", line, PATH=path, **scheduler, **env)
