"""A DDP script. Each argument plants one way to lose time, on the line that names it.

A machine's speed drifts between runs. So with `turns`, the first argument's loss is there only in
every other ten steps, and the script prints the time of each step with whether it had the loss.
"""

import contextlib
import gc
import json
import os
import sys
import time
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler

BATCH, WIDTH, CLASSES = 16, 256, 10
RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
HABITS = set(sys.argv[1:])
MICRO_BATCHES = 4 if "accumulate" in HABITS else 1
STEPS_A_TURN = 10
LENGTH = (4 if "short" in HABITS else 64) // MICRO_BATCHES


class Sequences(Dataset[tuple[Tensor, int]]):
    def __init__(self) -> None:
        self.rows = torch.randn(512, 2 * LENGTH, WIDTH)

    def __len__(self) -> int:
        return 16_384

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        if "loader" in HABITS:
            time.sleep(0.001)  # loader
        rows = self.rows[index % len(self.rows)]
        if "transform" in HABITS:
            torch.linalg.svdvals(rows)  # transform
        return rows[: _length(index)] + index * 1e-6, index % CLASSES


def _length(index: int) -> int:
    """Varied batches are short and long in turn. With `lengths`, the ranks are out of step."""
    if "varied" not in HABITS:
        return LENGTH
    is_long = (index // (BATCH * RANKS) + (RANK if "lengths" in HABITS else 0)) % 2
    return LENGTH * 3 // 2 if is_long else LENGTH // 2


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        layers = nn.Linear(WIDTH, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU()
        self.body, self.head = nn.Sequential(*layers), nn.Linear(512, CLASSES)
        # Many weights and little arithmetic, so that an all-reduce counts.
        self.table = nn.Parameter(torch.zeros(2**21 if MICRO_BATCHES > 1 else 1))

    def forward(self, rows: Tensor) -> Tensor:
        hidden = self.body(rows).mean(dim=1)
        if "forward" in HABITS and RANK == RANKS - 1:
            time.sleep(0.015)  # forward
        logits: Tensor = self.head(hidden) + self.table[0]
        return logits


def log(history: Sequence[object]) -> None:
    json.dumps(history)  # logging


def take_turns(step: int) -> None:
    print("step", step, sys.argv[1] in HABITS, time.perf_counter())
    if step % STEPS_A_TURN == 5:  # the warm-up's last step, and every tenth from there
        HABITS.symmetric_difference_update(sys.argv[1:2])


def main() -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    data = Sequences()
    sampler: DistributedSampler[int] = DistributedSampler(data, shuffle=False)
    model = DistributedDataParallel(Classifier())
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    history = [{"step": step, "loss": 1 / (step + 1)} for step in range(20_000)]

    for number, (rows, labels) in enumerate(DataLoader(data, BATCH, sampler=sampler), 1):
        is_last = number % MICRO_BATCHES == 0
        syncs = is_last or "all-reduce" in HABITS
        with contextlib.nullcontext() if syncs else model.no_sync():
            loss = cross_entropy(model(rows), labels) / MICRO_BATCHES
            loss.backward()
        if "barrier" in HABITS:
            dist.barrier()  # barrier
        if not is_last:
            continue
        optimizer.step()
        optimizer.zero_grad()
        step = number // MICRO_BATCHES
        if "turns" in HABITS:
            take_turns(step)
        if "logging" in HABITS and RANK == 0:
            log(history)
        if "upload" in HABITS and RANK == RANKS - 1 and step % 10 == 3:
            time.sleep(0.2)  # upload
        if "garbage" in HABITS and step % 5 == 3:
            gc.collect()  # garbage


if __name__ == "__main__":
    main()
