"""Tensor parallelism within a node, and FSDP2 across nodes. On one node, the groups are pairs."""

from epochbench.engines.tensor_parallel import ShardedTensorParallel

strategy = ShardedTensorParallel
