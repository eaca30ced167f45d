"""The built-in workloads, for a model file that changes one with `dataclasses.replace`."""

from dataclasses import replace

from epochbench.plan.source import find_model
from epochbench.worker import loading
from epochbench.workload import Context, Workload


def load(name: str, context: Context) -> Workload:
    """`name` is anything that --model takes."""
    source = find_model(name)
    return loading.load_workload(source.path, replace(context, hf_model=source.hf_model))
