"""For ranks that use different weights, as in a mixture of experts.

FSDP and ZeRO reduce gradients as they arrive, so every rank must have them all, in one order.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from epochbench.engines.objective import Objective


def give_zero_gradients(objective: Objective, blocks: list[nn.Module]) -> None:
    """Adds to the loss a 0 that depends on every weight, as each block begins."""
    zeros: list[Tensor] = []

    def add_zero(module: nn.Module, _: object) -> None:
        weights = set(module.parameters())
        if module is objective:
            zeros.clear()
            weights -= {weight for block in blocks for weight in block.parameters()}
        # FSDP has gathered its own by now. Experts that stay split always get a gradient.
        weights = {weight for weight in weights if not isinstance(weight, DTensor)}
        trained = [
            weight for weight in module.parameters() if weight in weights and weight.requires_grad
        ]
        if trained:
            zeros.append(_Zero.apply(*trained))

    for module in (objective, *blocks):
        module.register_forward_pre_hook(torch.compiler.disable(add_zero))
    objective.register_forward_hook(
        lambda _, __, loss: sum(zeros, loss) if torch.is_grad_enabled() else loss, prepend=True
    )


class Usage:
    """Takes those zeros away again from FSDP's weights that no rank used.

    An optimizer skips a weight with no gradient, but momentum moves a weight whose gradient is 0.
    """

    def __init__(self, objective: Objective) -> None:
        self._ran: set[nn.Module] = set()
        self._weights = objective.trainable()
        self._owners = {
            weight: module
            for module in objective.modules()
            for weight in module.parameters(recurse=False)
        }

        def note_run(module: nn.Module, _: object) -> None:
            self._ran.add(module)

        for module in set(self._owners.values()):
            module.register_forward_pre_hook(torch.compiler.disable(note_run))

    def drop_unused_gradients(self) -> None:
        """Before a step. This waits for the device, as DDP's search for them does."""
        weights: list[Any] = [weight for weight in self._weights if weight.grad is not None]
        is_used = [
            weight.grad.to_local().any() | (self._owners[weight] in self._ran) for weight in weights
        ]
        ranks_using = torch.stack(is_used).int()
        dist.all_reduce(ranks_using)
        for weight, ranks in zip(weights, ranks_using.tolist(), strict=True):
            if not ranks:
                weight.grad = None
        self._ran.clear()


class _Zero(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *weights: Tensor) -> Tensor:
        ctx.weights = weights
        return weights[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(torch.zeros_like, ctx.weights))
