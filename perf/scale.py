"""The leader's cost as ranks grow, with simulated agents, and a saved run's size as steps grow."""

import multiprocessing
import resource
import socket
import time
import tracemalloc
from pathlib import Path
from unittest.mock import patch

from epochbench.launch import startup
from epochbench.plan.case import Case
from epochbench.plan.options import Options
from epochbench.plan.topology import Topology
from epochbench.results.result import Result
from epochbench.runner.case_runner import CaseRunner
from epochbench.runner.context import RunContext
from epochbench.runner.progress import Display
from perf import simulated_agents
from perf.common import bench, scratch, show

TINY = """
import torch
from epochbench import Workload

workload = Workload(
    model=lambda: torch.nn.Linear(1, 1),
    dataset=lambda: torch.utils.data.TensorDataset(torch.ones(100_000, 1)),
    loss=lambda model, batch: model(batch[0]).square().mean(),
    optimizer=lambda weights: torch.optim.SGD(weights, lr=1e-4),
    batch_size=1,
    epochs=1,
)
"""


def lead(case: Case, ranks: int, folder: Path) -> float:
    """Inspect, check and time a case with one agent for each rank. Returns the CPU seconds."""
    ours, theirs = zip(*(socket.socketpair() for _ in range(ranks)), strict=True)
    agents = multiprocessing.get_context("fork").Process(
        target=simulated_agents.serve, args=[theirs]
    )
    agents.start()
    case = case.model_copy(update={"topology": Topology(nodes=ranks, per_node=1)})
    options = Options(settings={"device": ["cuda"]}, results_dir=folder)
    began = time.process_time()
    with patch.object(startup, "start", return_value=startup.Agents(list(ours), [], [""] * ranks)):
        CaseRunner(RunContext(options, job=None, name=None, display=Display(None)), case).train()
    seconds = time.process_time() - began
    agents.kill()
    agents.join()
    for connection in (*ours, *theirs):
        connection.close()
    return seconds


def main() -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with scratch() as folder:
        (folder / "tiny.py").write_text(TINY)
        for steps in (100, 100_000):
            options = f"--model={folder}/tiny.py", "--strategy=single", f"--steps={steps}"
            _, run = bench(folder / str(steps), *options)
            (stored,) = (folder / str(steps)).glob("*/*/result.json")
            sizes = (path.stat().st_size / 1e3 for path in (run.path, stored))
            print("  {:,} steps: saved run {:.1f} kB, result.json {:.1f} kB".format(steps, *sizes))

        case = Result.model_validate_json(stored.read_bytes()).case
        assert isinstance(case, Case)
        ddp = case.strategy.model_copy(update={"name": "ddp"})
        case = case.model_copy(update={"strategy": ddp, "device": "cuda"})
        for ranks in (64, 256, 1024):
            times = [1e3 * lead(case, ranks, folder) / ranks for _ in range(5)]
            show(f"{ranks} ranks, the leader's CPU time a rank", times, " ms")
            tracemalloc.start()
            lead(case, ranks, folder)
            _, peak = tracemalloc.get_traced_memory()
            print(f"    its peak memory a rank: {peak / ranks / 1e3:.0f} kB")
            tracemalloc.stop()
