"""An all-to-all that autograd can go back through."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Sizes = list[int] | None  # the rows for each rank. None: equal parts


def all_to_all(
    tensor: Tensor, group: dist.ProcessGroup, sent: Sizes = None, received: Sizes = None
) -> Tensor:
    """Sends the rows in parts, one to each rank in order, and joins the parts that arrive."""
    result: Tensor = _AllToAll.apply(tensor, group, sent, received)
    return result


def all_gather(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Stacks the ranks' tensors. Each rank's gradient is the sum of what all ranks make of it."""
    return all_to_all(tensor.expand(group.size(), *tensor.shape), group)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, group: dist.ProcessGroup, sent: Sizes, received: Sizes
    ) -> Tensor:
        ctx.way_back = group, received, sent
        rows = len(tensor) if received is None else sum(received)
        result = tensor.new_empty(rows, *tensor.shape[1:])
        dist.all_to_all_single(result, tensor.contiguous(), received, sent, group)
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return all_to_all(gradients[0], *ctx.way_back), None, None, None
