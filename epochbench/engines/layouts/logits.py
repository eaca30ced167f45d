"""Logits that stay split over the ranks, unless more than the model's loss reads them."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from epochbench.accelerator.torch_private import tree_map_only

# What models scale, cap and cast their logits with.
_ELEMENTWISE = {Tensor.div, Tensor.mul, Tensor.float, Tensor.tanh, torch.tanh}


class SplitLogits(Tensor):
    """Acts as the whole sequence's. All ranks run the same code, so they gather them together."""

    part: Tensor
    join: Callable[[Tensor], Tensor]

    @classmethod
    def of(cls, part: Tensor, join: Callable[[Tensor], Tensor]) -> Self:
        logits = part.as_subclass(cls)
        logits.part, logits.join = part, join
        return logits

    @cached_property
    def whole(self) -> Tensor:
        with torch.enable_grad():  # its first use may be for a log, and its second for the loss
            return self.join(self.part)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _ELEMENTWISE and not kwargs:
            logits, *others = args
            is_split = isinstance(logits, cls) and "whole" not in vars(logits)
            if is_split and not any(isinstance(other, Tensor) for other in others):
                return cls.of(func(logits.part, *others), logits.join)
        args, kwargs = tree_map_only(cls, lambda logits: logits.whole, (args, kwargs))
        return func(*args, **kwargs)
