"""The host's peak memory during a case's check, for two models ten times apart in size."""

import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import psutil

from epochbench.files import MIB
from epochbench.runner.case_runner import CaseRunner
from perf import direct
from perf.common import scratch

STRATEGIES = "ddp", "fsdp", "deepspeed_zero3"
SMALL_MIB, LARGE_MIB = 16, 160
_SAMPLE_SECONDS = 0.005

# Each layer has 4 MiB of weights.
MODEL = """
import torch
from torch import nn
from epochbench import Workload

class Block(nn.Linear):
    def forward(self, x):
        return x + super().forward(x).tanh() / 32

def network():
    with torch.device("meta"):
        return nn.Sequential(*(Block(1024, 1024) for _ in range({mib} // 4)))

workload = Workload(
    model=network,
    dataset=lambda: torch.utils.data.TensorDataset(torch.randn(16, 1024)),
    loss=lambda model, batch: model(batch[0]).square().mean(),
    optimizer=lambda weights: torch.optim.AdamW(weights, lr=1e-4),
    batch_size=8,
    epochs=1,
)
"""


def main() -> None:
    for strategy in STRATEGIES:
        small, large = _peaks_mib(strategy, SMALL_MIB), _peaks_mib(strategy, LARGE_MIB)
        for what in small:
            copies = (large[what] - small[what]) / (LARGE_MIB - SMALL_MIB)
            sizes = f"{small[what]:,.0f} MiB and {large[what]:,.0f} MiB"
            print(f"  {strategy}, {what}: {sizes}, or {copies:.1f} copies", flush=True)


def _peaks_mib(strategy: str, mib: int) -> dict[str, float]:
    with scratch() as folder:
        model = folder / "net.py"
        model.write_text(MODEL.format(mib=mib))
        options = {"--model": str(model), "--strategy": strategy, "--topology": "1x2"}
        with direct.planned(folder, options | {"--device": "cpu"}) as (run, cases):
            check, by_rank = _peak_bytes(partial(_check, CaseRunner(run, cases[-1])))
            timed, _ = _peak_bytes(partial(direct.train, run, cases[-1]))
    return {
        "the check": check / MIB,
        "its rank 0 beyond rank 1": (by_rank[-1] - by_rank[-2]) / MIB,
        "the timed run": timed / MIB,
    }


def _check(runner: CaseRunner) -> None:
    found = runner.verify()
    if found.verdict != "verified" or found.remarks:
        raise SystemExit(f"the whole model was not verified: {found}")


def _peak_bytes(work: Callable[[], object]) -> tuple[int, list[int]]:
    """Of the processes that `work` starts: their peak together, and their own peaks, sorted."""
    this = psutil.Process()
    agents = set(this.children(recursive=True))
    together, own = 0, defaultdict[int, int](int)
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(work)
        while not running.done():
            total = 0
            for rank in set(this.children(recursive=True)) - agents:
                with suppress(psutil.NoSuchProcess):
                    memory = rank.memory_info()
                    anonymous = memory.rss - memory.shared
                    own[rank.pid] = max(own[rank.pid], anonymous)
                    total += anonymous
            together = max(together, total)
            time.sleep(_SAMPLE_SECONDS)
        running.result()
    return together, sorted(own.values())
