"""Context parallelism: each sequence is split over all ranks."""

from epochbench.engines.layouts.context import ContextParallel

strategy = ContextParallel
