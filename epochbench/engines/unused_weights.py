"""For ranks that use different weights, as in a mixture of experts.

FSDP and ZeRO reduce gradients as they arrive, so every rank must have them all, in one order.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from epochbench.engines.objective import Objective


def give_zero_gradients(objective: Objective) -> None:
    """Adds to the loss a 0 that depends on every weight, as each block begins."""
    zeros: list[Tensor] = []

    def touch(module: nn.Module, _: object) -> None:
        weights = set(module.parameters())
        if module is objective:
            zeros.clear()
            weights -= {weight for block in objective.blocks for weight in block.parameters()}
        if trained := [w for w in module.parameters() if w in weights and w.requires_grad]:
            zeros.append(_Zero.apply(*trained))

    for module in (objective, *objective.blocks):
        module.register_forward_pre_hook(torch.compiler.disable(touch))
    objective.register_forward_hook(
        lambda _, __, loss: sum(zeros, loss) if torch.is_grad_enabled() else loss, prepend=True
    )


class Usage:
    """Takes those zeros away again from FSDP's weights that no rank used.

    An optimizer skips a weight that has no gradient, but its momentum moves one that has a 0.
    """

    def __init__(self, objective: Objective) -> None:
        self._ran: set[nn.Module] = set()
        self._weights = objective.trainable()
        self._owners = {w: m for m in objective.modules() for w in m.parameters(recurse=False)}
        for module in set(self._owners.values()):
            module.register_forward_pre_hook(torch.compiler.disable(lambda m, _: self._ran.add(m)))

    def drop_unused_gradients(self) -> None:
        """Before a step. This waits for the device, as DDP's search for them does."""
        held: list[Any] = [weight for weight in self._weights if weight.grad is not None]
        used = [w.grad.to_local().any() | (self._owners[w] in self._ran) for w in held]
        dist.all_reduce(ranks := torch.stack(used).int())
        for weight, count in zip(held, ranks.tolist(), strict=True):
            weight.grad = weight.grad if count else None
        self._ran.clear()


class _Zero(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *weights: Tensor) -> Tensor:
        ctx.weights = weights
        return weights[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(torch.zeros_like, ctx.weights))
