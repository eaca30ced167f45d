"""Which modules tensor parallelism splits, and how."""

from collections import Counter
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    SequenceParallel,
)

from epochbench.engines.building.blocks import unwrapped
from epochbench.workload import Workload


class Style(NamedTuple):
    make: Callable[[], ParallelStyle]
    code: str  # the same call, for the printed loop


_GATHERS_OUTPUT = Style(
    lambda: ColwiseParallel(output_layouts=Replicate()),
    "ColwiseParallel(output_layouts=Replicate())",
)
_SPLITS_INPUT = Style(
    lambda: RowwiseParallel(input_layouts=Replicate()),
    "RowwiseParallel(input_layouts=Replicate())",
)
# By transformers' names for them, old and new.
STYLES = {
    "colwise": Style(ColwiseParallel, "ColwiseParallel()"),
    "rowwise": Style(RowwiseParallel, "RowwiseParallel()"),
    "colwise_gather_output": _GATHERS_OUTPUT,
    "colwise_rep": _GATHERS_OUTPUT,
    "rowwise_split_input": _SPLITS_INPUT,
    "rowwise_rep": _SPLITS_INPUT,
    "embedding_rowwise": _SPLITS_INPUT,
    # A norm over each head. Its weight is whole, and its gradient is summed over the ranks' heads.
    "replicated_with_grad_allreduce": Style(
        lambda: SequenceParallel(sequence_dim=0, use_local_output=True),
        "SequenceParallel(sequence_dim=0, use_local_output=True)",
    ),
}
_HEADS = "num_attention_heads", "num_key_value_heads", "num_heads", "n_heads", "n_head", "heads"

Plan = dict[str, str | ParallelStyle]  # by a module's name


def patterns(network: nn.Module, workload: Workload) -> Plan:
    return dict(workload.tp_plan or _of_transformers(network))


def of(network: nn.Module, workload: Workload) -> Plan:
    names = [name for name, _ in network.named_modules()]
    plan = {
        name: style
        for pattern, style in patterns(network, workload).items()
        for name in names
        if matches(name, pattern)
    }
    left_whole = set() if workload.tp_plan else _tied(network)
    return {name: style for name, style in plan.items() if name not in left_whole}


def style_of(entry: str | ParallelStyle) -> ParallelStyle:
    return STYLES[entry].make() if isinstance(entry, str) else entry


def problems(network: nn.Module, workload: Workload, ranks: int) -> Iterator[str]:
    """Why the network cannot be split among so many ranks."""
    plan = of(network, workload)
    tied = _tied(network)
    if not (plan or workload.tp_plan):
        yield "the model has no tensor-parallel plan. Set the workload's tp_plan"
    for pattern in workload.tp_plan or ():
        if not any(matches(name, pattern) for name in plan):
            yield f"tp_plan names {pattern}, and the model has no such module"
    for name, entry in plan.items():
        if not (isinstance(entry, ParallelStyle) or (isinstance(entry, str) and entry in STYLES)):
            yield f"the plan's style for {name} is {entry}. Use colwise, rowwise or one of torch's"
        elif name in tied:
            yield f"splitting {name} would untie its weight. Leave it out of tp_plan"
        else:
            yield from _misfits(network, name, entry, ranks)


def _misfits(network: nn.Module, name: str, entry: Any, ranks: int) -> Iterator[str]:
    module = network.get_submodule(name)
    style = style_of(entry)
    if not isinstance(style, ColwiseParallel | RowwiseParallel):
        return
    if hasattr(module, "adapter_layer_names"):
        yield f"{name} has peft's adapters, which are not split. Use fsdp or deepspeed_zero3"
    elif not isinstance(module, nn.Linear | nn.Embedding):
        yield f"{name} is a {type(module).__name__}, and only a Linear or an Embedding is split"
    elif isinstance(style, ColwiseParallel) and not style.output_layouts[0].is_replicate():
        parent = network.get_submodule(name.rpartition(".")[0])
        for owner in (getattr(parent, "config", None), parent):
            for count in (getattr(owner, attribute, None) for attribute in _HEADS):
                if isinstance(count, int) and count % ranks:
                    yield f"the model's {count} heads do not divide among {ranks} ranks"
        if isinstance(module, nn.Linear) and module.out_features % ranks:
            yield f"the {module.out_features} outputs of {name} do not divide among {ranks} ranks"


def _of_transformers(network: nn.Module) -> Iterator[tuple[str, str]]:
    for name, module in network.named_modules():
        if getattr(module, "base_model", None) is module:
            plan = getattr(getattr(module, "config", None), "base_model_tp_plan", None) or {}
            yield from ((f"{name}.{pattern}".lstrip("."), plan[pattern]) for pattern in plan)


def matches(name: str, pattern: str) -> bool:
    parts = unwrapped(name).split(".")
    wanted = pattern.split(".")
    return bool(name) and len(parts) == len(wanted) and all(map(fnmatchcase, parts, wanted))


def _tied(network: nn.Module) -> set[str]:
    """The names of the modules that share a weight."""
    named = list(network.named_parameters(remove_duplicate=False))
    uses = Counter(weight for _, weight in named)
    return {name.rpartition(".")[0] for name, weight in named if uses[weight] > 1}
