"""What this machine has, and where the checkout is."""

import os
import shutil
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
HAS_SLURM = os.geteuid() == 0 and all(
    shutil.which(tool, path=f"{os.environ['PATH']}:/usr/sbin:/sbin")
    for tool in ("slurmctld", "slurmd", "srun", "munged", "ip")
)
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


def reference_data(name):
    folder = os.environ.get("EPOCHBENCH_REFERENCE_DATA")
    if not folder or not (Path(folder) / name).exists():
        pytest.skip(f"EPOCHBENCH_REFERENCE_DATA has no {name}")
    return (Path(folder) / name).resolve()
