"""Tensor parallelism over all ranks."""

from epochbench.engines.tensor_parallel import TensorParallel

strategy = TensorParallel
