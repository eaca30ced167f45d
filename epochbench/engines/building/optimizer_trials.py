"""Tries a workload's optimizer on small stand-ins for its weights, to learn what it needs."""

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from epochbench.engines.building import optimizers
from epochbench.workload import Workload

_LONGEST_SIDE = 6
_STEPS = 2
_SAME = 1e-3  # of an update's norm


def _on_stand_ins(workload: Workload, network: nn.Module) -> Optimizer:
    """The workload's optimizer, for small weights under the names of the network's."""
    weights = {}
    for name, weight in network.named_parameters():
        shape = getattr(weight, "ds_shape", weight.shape)  # ZeRO-3 empties a weight
        if weight.requires_grad:
            small = torch.zeros([min(side, _LONGEST_SIDE) for side in shape])
            weights[nn.Parameter(small)] = name
    return optimizers.make_named(workload, weights)


def works(
    workload: Workload, network: nn.Module, *, closure: bool = False, sparse: bool = False
) -> bool:
    """On plain tensors, perhaps with a closure or with sparse gradients."""
    return _update(workload, network, closure=closure, sparse=sparse) is not None


def needs_whole_weights(workload: Workload, network: nn.Module) -> bool:
    """Whether it fails or makes other updates when a group's weights are one vector, as in ZeRO."""
    usual, flat = _update(workload, network), _update(workload, network, flat=True)
    if usual is None:
        return False
    return flat is None or bool((flat - usual).norm() > _SAME * usual.norm())


def _update(
    workload: Workload,
    network: nn.Module,
    *,
    flat: bool = False,
    closure: bool = False,
    sparse: bool = False,
) -> Tensor | None:
    """Of all weights, over a few steps with random gradients. None if the optimizer raises."""
    generator = torch.Generator().manual_seed(0)
    optimizer = _on_stand_ins(workload, network)
    weights: list[Tensor] = []
    for group in optimizer.param_groups:
        if flat and group["params"]:
            group["params"] = [nn.Parameter(_joined(group["params"]))]
        weights += group["params"]

    def draws() -> list[Tensor]:
        sizes = [weight.numel() for weight in weights]
        parts = torch.randn(sum(sizes), generator=generator).split(sizes)
        return [part.view_as(weight) for part, weight in zip(parts, weights, strict=True)]

    for weight, value in zip(weights, draws(), strict=True):
        weight.data = value
    before = _joined(weights)
    try:
        for _ in range(_STEPS):
            for weight, gradient in zip(weights, draws(), strict=True):
                weight.grad = gradient.to_sparse(1) if sparse and weight.ndim else gradient
            if closure:
                optimizer.step(lambda: 1.0)
            else:
                optimizer.step()
    except Exception:
        return None
    return _joined(weights) - before


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().flatten() for tensor in tensors])
