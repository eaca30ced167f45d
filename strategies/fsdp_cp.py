"""Context parallelism within a node, with FSDP2 over all ranks. On one node, groups are pairs."""

from epochbench.engines.layouts.context import ShardedContextParallel

strategy = ShardedContextParallel
