"""Training, forecasts and test_links.py across capped links. It needs Slurm and root."""

import os
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import median
from unittest.mock import patch

from epochbench import locations
from epochbench.report.analysis.forecast import point_of, series
from epochbench.report.analysis.scaling import sections
from epochbench.results.check_result import CheckResult
from epochbench.results.storage import saved
from perf.common import BIN, bench, scratch, show

LAB = str(locations.ROOT / "scripts/slurm-lab.sh")
ROUNDS = 2


@contextmanager
def cluster(**settings: str) -> Iterator[Path]:
    with scratch() as folder:
        folder.chmod(0o755)
        named = {f"SLURM_LAB_{name.upper()}": value for name, value in settings.items()}
        with patch.dict(os.environ, SLURM_LAB_DIR=str(folder / "lab"), **named):
            subprocess.run([LAB, "up"], check=True)
            try:
                yield folder
            finally:
                subprocess.run([LAB, "down"], check=True)


def epoch_seconds(rate: str) -> dict[str, float]:
    options = "--model=mnist_rnn", "--strategy=ddp", "--topology=1x2,2x1"
    with cluster(rate=rate) as folder:
        _, run = bench(folder, *options, under=[LAB, "run", "srun", "-N2", "-c2"])
    return {str(row.topology): median(row.rounds) for row in run.records}


def check_links(**settings: str) -> Sequence[CheckResult]:
    with cluster(nodes="4", **settings) as folder:
        command = [LAB, "run", "srun", "-N4", f"{BIN}/pytest", "bench/test_links.py"]
        command += [f"--results-dir={folder}", f"--benchmark-json={folder}/run.json"]
        subprocess.run(command, cwd=locations.ROOT, capture_output=True, check=False)
        return saved.read(folder / "run.json").checks


def find_the_slow_node() -> None:
    links = {link.id: link for link in check_links(rate="200mbit", slow="node3")}
    print("  failed:", *(name for name, link in links.items() if link.status != "passed"))
    measured = links["between-cpu-node3"].bus_gb_per_second or 0
    print(f"  across 200 Mbit/s: {measured * 1e3:.1f} MB/s, {measured / 0.025:.0%} of the cap")


def forecast_four_nodes() -> None:
    options = "--model=mnist_rnn", "--strategy=ddp", "--batch-mode=weak", "--steps=48"
    with cluster(nodes="4", rate="20mbit") as folder:
        srun = [LAB, "run", "srun", "-N4"]
        _, run = bench(folder, *options, "--topology=2x1,3x1,4x1", under=srun)
    checks = check_links(rate="20mbit")
    true = {row.topology: point.seconds for row in run.records if (point := point_of(row))}
    asked = [topology for topology in true if topology.nodes > 2]
    for basis, nodes, links in (("2x1", 2, []), ("1x1 and the links", 1, checks)):
        known = replace(run, records=[row for row in run.records if row.topology.nodes <= nodes])
        (found,) = series(sections([known], None), links, asked)
        for one in found.forecasts:
            seconds, (low, high), *_ = one.prediction
            error, is_inside = seconds / true[one.topology] - 1, low <= true[one.topology] <= high
            print(f"  {one.topology} from {basis}: {error:+.0%}, inside its interval: {is_inside}")


def main() -> None:
    forecast_four_nodes()
    find_the_slow_node()
    rounds = [(epoch_seconds(""), epoch_seconds("20mbit")) for _ in range(ROUNDS)]
    for topology in ("1x2", "2x1"):
        ratios = [capped[topology] / free[topology] for free, capped in rounds]
        show(f"{topology} at 20 Mbit/s, over no cap", ratios, "x")
