"""A pipeline with a stage for each node, or two on one node, and FSDP2 within a stage."""

from epochbench.engines.layouts.pipeline import ShardedPipeline

strategy = ShardedPipeline
