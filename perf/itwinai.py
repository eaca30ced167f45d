"""A table of 12 cases, against itwinai's TorchTrainer on the same work.

ITWINAI_PYTHON names an interpreter that has epochbench and itwinai 0.4.2. Install itwinai with
--no-deps, and then its dependencies without their pins on torch and numpy.
"""

import os
import sys
from pathlib import Path

from perf.common import bench, scratch, seconds_of, show

ROUNDS, SEEDS = 3, 6
OFFLINE = "MLFLOW_DISABLE_TELEMETRY=true", "RAY_USAGE_STATS_ENABLED=0", "GLOO_SOCKET_IFNAME=lo"


def under_itwinai(python: str, ranks: int, folder: Path) -> float:
    alone = "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"
    command = python, "-m", "torch.distributed.run", *alone, "-m", "perf.itwinai_script", folder
    return seconds_of("env", "OMP_NUM_THREADS=1", *OFFLINE, *command)


def main() -> None:
    python = os.environ.get("ITWINAI_PYTHON") or sys.exit(f"ITWINAI_PYTHON is not set.\n{__doc__}")
    options = ["--model=mnist_rnn", "--strategy=ddp", "--topology=1x2", "--threads=1"]
    options += ["--preset=quick", "--batch-mode=global", "--min-speedup=0"]
    options.append(f"--seed={','.join(map(str, range(SEEDS)))}")
    ours, theirs = [], []
    for _ in range(ROUNDS):
        with scratch() as folder:
            seconds, run = bench(folder, *options)
            # One run of the trainer stands for each seed's.
            theirs.append(SEEDS * sum(under_itwinai(python, ranks, folder) for ranks in (1, 2)))
        ours.append(seconds)
    show(f"{len(run.records)} cases with epochbench, checks included", ours, " s")
    show("with itwinai, which checks nothing", theirs, " s")
    show("ratio", [slow / fast for slow, fast in zip(theirs, ours, strict=True)], "x")
