"""`--strategy auto` against a trial of every candidate, on real ranks.

The grid's time is that of one short trial for each candidate. Its best speed is not the luckiest
of those: its fastest few and the search's winner take turns at long trials, and the medians count.
The last case needs Slurm and root.
"""

import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path
from statistics import median

from epochbench import locations
from epochbench.launch import startup
from epochbench.plan import matrix
from epochbench.plan.choice import Choice
from epochbench.plan.options import Options
from epochbench.runner.auto import Tuner
from epochbench.runner.context import RunContext
from epochbench.runner.progress import Display
from perf.capped_link import LAB, cluster
from perf.common import scratch

FINALISTS = 3
ROUNDS = 3
# 64 MiB of weights, which ddp with Adam makes 320.
WIDE = """
import torch
from torch import nn
from epochbench import Workload

def network():
    block = lambda: nn.Sequential(nn.Linear(512, 2048), nn.GELU(), nn.Linear(2048, 512))
    return nn.Sequential(*(block() for _ in range(8)))

workload = Workload(
    model=network,
    dataset=lambda: torch.utils.data.TensorDataset(torch.randn(64, 16, 512)),
    loss=lambda model, batch: (model(batch[0]) - batch[0]).square().mean(),
    optimizer=lambda weights: torch.optim.Adam(weights, lr=1e-4),
    batch_size=8,
    epochs=1,
)
"""


def compare(folder: Path, *given: str) -> None:
    flags = dict(option.split("=") for option in (*given, "--strategy=auto"))
    options = Options.read((flags | {"--results-dir": str(folder)}).get)
    job = startup.current_job()
    startup.follow_unless_leader(job, folder)
    with closing(RunContext(options, job=job, name=None, display=Display(None))) as run:
        *_, case = matrix.build(options.settings, run.nodes.allocation, run.inspector)
        run.data_for(case)
        tuner = Tuner(run, case)
        began = time.monotonic()
        search = tuner.train(1, is_too_large=False).search
        search_seconds = time.monotonic() - began
        assert search
        assert search.winner

        grid = [tuner.trial(choice) for choice in tuner.choices.values()]
        grid_seconds = sum(trial.seconds for trial in grid)
        fitting = [trial for trial in grid if trial.samples_per_second]
        fitting.sort(key=lambda trial: -(trial.samples_per_second or 0))
        finalists = [search.winner, *(trial.settings for trial in fitting[:FINALISTS])]
        rounds: dict[Choice, list[float]] = {choice: [] for choice in finalists}
        for _ in range(ROUNDS):
            for choice, speeds in rounds.items():
                speeds.append(tuner.trial(choice, is_long=True).samples_per_second or 0)

    best = max(rounds, key=lambda choice: median(rounds[choice]))
    share = median(rounds[search.winner]) / median(rounds[best])
    cost = search_seconds / grid_seconds
    print(f"  {case.id}: {share:.1%} of the best speed, in {cost:.0%} of the grid's time")
    print(f"    {len(search.trials)} trials and the winner's full run, against {len(grid)} trials")
    print(f"    it chose {search.winner.name}, and the best is {best.name}")
    print(f"    plain ddp: {grid[0].status}", flush=True)


def on_this_machine() -> None:
    with scratch() as folder:
        (folder / "wide.py").write_text(WIDE)
        compare(folder, "--model=causal_lm", "--topology=1x2")
        compare(folder, f"--model={folder}/wide.py", "--topology=1x2", "--memory-limit=280MiB")


def across_a_capped_link() -> None:
    with cluster(rate="200mbit") as folder:
        command = [LAB, "run", "srun", "-N2", sys.executable, "-m", "perf.search", str(folder)]
        subprocess.run(
            [*command, "--model=mnist_rnn", "--topology=2x1"], cwd=locations.ROOT, check=True
        )


def main() -> None:
    on_this_machine()
    across_a_capped_link()


if __name__ == "__main__":  # a task of srun
    compare(Path(sys.argv[1]), *sys.argv[2:])
