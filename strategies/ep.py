"""Expert parallelism over all ranks, and FSDP2 for the rest of the model."""

from epochbench.engines.layouts.experts import ExpertParallel

strategy = ExpertParallel
