"""Benchmarks of distributed PyTorch training, run by pytest."""

from epochbench.errors import InputError
from epochbench.workload import Context, Workload

__all__ = ["Context", "InputError", "Workload"]
