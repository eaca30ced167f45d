"""Makes a workload's optimizer, with its parameter groups."""

from collections.abc import Mapping
from typing import Any

from torch import nn, optim
from torch.optim import Optimizer

from epochbench.accelerator.torch_private import has_step_hooks
from epochbench.engines.building.blocks import unwrapped
from epochbench.errors import InputError
from epochbench.workload import Workload

_ELEMENTWISE = {
    optim.Adadelta, optim.Adagrad, optim.Adam, optim.Adamax, optim.AdamW, optim.ASGD, optim.NAdam,
    optim.RAdam, optim.RMSprop, optim.Rprop, optim.SGD,
}  # fmt: skip


def is_elementwise(optimizer: Optimizer) -> bool:
    """Whether each element's update surely depends on that element's gradients alone."""
    is_plain = type(optimizer) in _ELEMENTWISE and "step" not in vars(optimizer)
    return is_plain and not has_step_hooks(optimizer)


def make(workload: Workload, network: nn.Module, weights: list[nn.Parameter]) -> Optimizer:
    names = {weight: name for name, weight in network.named_parameters()}
    return make_named(workload, {weight: names.get(weight, "") for weight in weights})


def make_named(workload: Workload, names: Mapping[nn.Parameter, str]) -> Optimizer:
    optimizer = workload.optimizer(_groups(workload, names))
    kind = type(optimizer).__name__
    if isinstance(optimizer, list | tuple):
        raise InputError(
            f"optimizer() returned a {kind}, and a workload has one optimizer. For rates that "
            "differ, use parameter_group. To time a loop with several, use --script."
        )
    if not hasattr(optimizer, "param_groups"):
        raise InputError(f"optimizer() returned a {kind}, not a torch optimizer.")
    return optimizer


def _groups(workload: Workload, names: Mapping[nn.Parameter, str]) -> list[Any]:
    if not workload.parameter_group:
        return list(names)
    groups: dict[str, dict[str, Any]] = {}
    for weight, name in names.items():
        settings = workload.parameter_group(unwrapped(name)) or {}
        if not isinstance(settings, Mapping):
            raise InputError(
                f"parameter_group() returned a {type(settings).__name__}. It must return the "
                'optimizer\'s settings for that name, such as {"weight_decay": 0}.'
            )
        group = groups.setdefault(repr(sorted(settings.items())), {**settings, "params": []})
        group["params"].append(weight)
    return list(groups.values())
