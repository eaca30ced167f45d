"""DistributedDataParallel."""

from epochbench.engines.ddp import DDP

strategy = DDP
