"""Pipeline parallelism, with one stage for each rank."""

from epochbench.engines.layouts.pipeline import Pipeline

strategy = Pipeline
