"""Shows that a slow link between nodes slows 2x1 and leaves 1x2 alone. Needs the test cluster."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

ROOT = Path(__file__).parents[1]
LAB = ROOT / "scripts/slurm-lab.sh"
CAP = "20mbit"
ROUNDS = 2


def epoch_seconds(rate: str) -> dict[str, list[float]]:
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        folder = Path(name)
        folder.chmod(0o755)
        env = os.environ | {"SLURM_LAB_DIR": str(folder / "lab"), "SLURM_LAB_RATE": rate}
        bench = [sys.executable, "-m", "pytest", "bench", "--model=mnist_rnn", "--strategy=ddp"]
        bench += ["--topology=1x2,2x1", f"--results-dir={folder}", f"--benchmark-json={folder}/run"]
        subprocess.run([LAB, "up"], env=env, check=True)
        try:
            command = [str(LAB), "run", "srun", "-N2", "-c2", *bench]
            subprocess.run(command, env=env, cwd=ROOT, check=True, stdout=subprocess.DEVNULL)
        finally:
            subprocess.run([LAB, "down"], env=env, check=True)
        benchmarks = json.loads((folder / "run").read_text())["benchmarks"]
    return {entry["params"]["topology"]: entry["stats"]["data"] for entry in benchmarks}


def main() -> None:
    rounds = [(epoch_seconds(""), epoch_seconds(CAP)) for _ in range(ROUNDS)]
    for topology in ("1x2", "2x1"):
        ratios = [median(capped[topology]) / median(free[topology]) for free, capped in rounds]
        print(f"{topology}: capped over free, {min(ratios):.2f} to {max(ratios):.2f}")
