"""Makes a workload's network and its optimizer."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from epochbench.accelerator import torch_private
from epochbench.errors import InputError
from epochbench.workload import Workload

# What torch.compile and checkpointing put into a parameter's name.
_WRAPPERS = "_orig_mod.", "_checkpoint_wrapped_module."


def unwrapped(name: str) -> str:
    for wrapper in _WRAPPERS:
        name = name.replace(wrapper, "")
    return name


def network(workload: Workload) -> nn.Module:
    made = workload.model()
    if not isinstance(made, nn.Module):
        raise InputError(f"model() returned a {type(made).__name__}, not an nn.Module.")
    if any(tensor.is_meta for _, tensor in _tensors(made)):
        _materialise(made)
    return made


def optimizer(workload: Workload, network: nn.Module, weights: list[nn.Parameter]) -> Optimizer:
    made = workload.optimizer(_groups(workload, network, weights))
    if isinstance(made, list | tuple):
        raise InputError(
            f"optimizer() returned a {type(made).__name__}, and a workload has one optimizer. For "
            "rates that differ, use parameter_group. To time a loop with several, use --script."
        )
    if not hasattr(made, "param_groups"):
        raise InputError(f"optimizer() returned a {type(made).__name__}, not a torch optimizer.")
    return made


def _groups(workload: Workload, network: nn.Module, weights: list[nn.Parameter]) -> list[Any]:
    if not workload.parameter_group:
        return weights
    names = {weight: unwrapped(name) for name, weight in network.named_parameters()}
    groups: dict[str, dict[str, Any]] = {}
    for weight in weights:
        settings = workload.parameter_group(names[weight]) or {}
        if not isinstance(settings, Mapping):
            raise InputError(
                f"parameter_group() returned a {type(settings).__name__}. It must return the "
                'optimizer\'s settings for that name, such as {"weight_decay": 0}.'
            )
        group = groups.setdefault(repr(sorted(settings.items())), {**settings, "params": []})
        group["params"].append(weight)
    return list(groups.values())


@torch.no_grad()
def _materialise(root: nn.Module) -> None:
    """Gives values to what is on the meta device. Ties stay, and so does all that has values."""
    kept = [(t, t.clone()) for _, t in _tensors(root) if not (t.is_meta or is_lazy(t))]
    empty = {name: tensor for name, tensor in _tensors(root) if tensor.is_meta}
    for tensor in {*empty.values()}:
        marked = torch.full_like(tensor, _mark(tensor), device="cpu")
        if isinstance(tensor, nn.Parameter):
            marked = nn.Parameter(marked, tensor.requires_grad)
        torch.utils.swap_tensors(tensor, marked)
    torch_private.initialise(root)
    for tensor, values in kept:
        tensor.copy_(values)
    for name, tensor in empty.items():
        if (tensor.isnan() | (tensor == _mark(tensor))).any():
            raise InputError(
                f"{name} is on the meta device, and nothing initialises it. Set it in its "
                "module's reset_parameters(), or build the model on the CPU."
            )


def _mark(tensor: Tensor) -> float:
    """A value that no initialiser writes. For booleans there is none, so they are refused."""
    if tensor.dtype == torch.bool:
        return True
    return torch.nan if tensor.is_floating_point() else torch.iinfo(tensor.dtype).max


def _tensors(root: nn.Module) -> Iterator[tuple[str, Tensor]]:
    return itertools.chain(root.named_parameters(), root.named_buffers())
