"""ZeRO-3 gathers each module as it runs, unless the module is inside a leaf, gathered as one.

It takes a leaf's gradients when that of the leaf's input is ready.
"""

from typing import Any

import torch
from deepspeed.utils import set_z3_leaf_module
from torch import Tensor, nn

from epochbench.engines.objective import Objective


def gather_blocks(blocks: list[nn.Module]) -> None:
    def require_gradient(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(
            x.detach().requires_grad_()
            if isinstance(x, Tensor) and x.is_floating_point() and not x.requires_grad
            else x
            for x in inputs
        )

    for block in blocks:
        if list(block.children()):
            set_z3_leaf_module(block, True)
            block.register_forward_pre_hook(require_gradient)


def gather_whole(objective: Objective, device: torch.device) -> None:
    """A batch has no gradient, so a 0 goes in beside it. Backward reaches that 0 last."""

    def give_zero(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return *inputs, torch.zeros((), device=device, requires_grad=True)

    def add_zero(_: nn.Module, inputs: tuple[Any, ...], loss: Any) -> Any:
        return loss + inputs[-1] if torch.is_grad_enabled() else loss

    set_z3_leaf_module(objective, True)
    objective.register_forward_pre_hook(give_zero)
    objective.register_forward_hook(add_zero, prepend=True)
