"""One short case of mnist_rnn, written the usual way: `torchrun plain_script.py STRATEGY STEPS`."""

import os
import sys
import time
from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy

from epochbench.datasets import mnist
from models.mnist_rnn import RowReader

BATCH = 64


def main(strategy: str, steps: int) -> None:
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    images, labels = mnist.generate(steps * BATCH)
    model: Any = RowReader()
    if strategy == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    elif strategy == "fsdp":
        from torch.distributed.fsdp import fully_shard

        fully_shard(model, mesh=dist.init_device_mesh("cpu", (ranks,)))
    optimizer: Any = torch.optim.Adadelta(model.parameters(), lr=0.1)
    backward = torch.Tensor.backward
    if strategy.startswith("deepspeed"):
        os.environ["DS_ACCELERATOR"] = "cpu"
        import deepspeed

        deepspeed.ops.__compatible_ops__ = defaultdict(bool)  # or it would compile for 50 s
        config = {
            "train_batch_size": BATCH,
            "zero_allow_untested_optimizer": True,
            "zero_optimization": {"stage": int(strategy[-1]), "reduce_bucket_size": 500_000},
        }
        model, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        optimizer, backward = model, model.backward

    began = time.perf_counter()
    for rows in torch.randperm(steps * BATCH).view(steps, ranks, -1)[:, rank]:
        backward(cross_entropy(model(mnist.normalised(images[rows])), labels[rows]))
        optimizer.step()
        optimizer.zero_grad()
    print(f"{time.perf_counter() - began:.3f} s")
    dist.barrier()  # a gloo thread that frees a tensor as Python exits aborts the process
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
