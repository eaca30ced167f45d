"""A training script that takes turns with a copy of itself, and writes how long each turn took."""

import itertools
import os
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

STEPS_A_TURN = 10


def main(folder: Path, name: str, other: str, turns: int) -> None:
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    torch.set_num_threads(1)
    mine, theirs = (os.open(folder / pipe, os.O_RDWR) for pipe in (name, other))
    layers = [nn.Sequential(nn.Linear(256, 256), nn.LayerNorm(256), nn.ReLU()) for _ in range(12)]
    optimizer = torch.optim.AdamW((model := nn.Sequential(*layers)).parameters())
    data = TensorDataset(torch.randn(8192, 256), torch.randint(256, (8192,)))
    batches = itertools.chain.from_iterable(itertools.repeat(DataLoader(data, 128)))
    with (folder / f"{name}.txt").open("w") as times:
        for _ in range(turns):
            os.read(mine, 1)
            began = time.perf_counter()
            for inputs, labels in itertools.islice(batches, STEPS_A_TURN):
                optimizer.zero_grad()
                cross_entropy(model(inputs), labels).backward()
                optimizer.step()
            print(time.perf_counter() - began, file=times)
            os.write(theirs, b".")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], sys.argv[3], int(sys.argv[4]))
