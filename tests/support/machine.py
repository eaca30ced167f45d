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
ON_STAND_IN = "STAND_IN_CARD" in os.environ

needs_images = pytest.mark.skipif(
    not FASHION_MNIST.exists(), reason="needs Debian's dataset-fashion-mnist"
)
needs_stand_in = pytest.mark.skipif(not ON_STAND_IN, reason="needs the stand-in GPU")


def needs_real(what):
    return pytest.mark.skipif(ON_STAND_IN, reason=f"the stand-in GPU has no {what}")


def reference_data(name):
    folder = os.environ.get("EPOCHBENCH_REFERENCE_DATA")
    if not folder or not (Path(folder) / name).exists():
        pytest.skip(f"EPOCHBENCH_REFERENCE_DATA has no {name}")
    return (Path(folder) / name).resolve()
