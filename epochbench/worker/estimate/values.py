"""Runs a step's operators on fake tensors, but for those whose values can be had cheaply.

A model branches on its positions and masks, and a mixture of experts on its routing. With those
values known, it takes the path that it takes in a real run.
"""

import weakref
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from epochbench.accelerator import torch_private

_LARGEST_REAL_BYTES = 32 * 2**20


def tensors_in(*trees: Any) -> list[Tensor]:
    return [leaf for leaf in torch_private.tree_leaves(trees) if isinstance(leaf, Tensor)]


class Values:
    def __init__(self, fake_mode: Any) -> None:
        self._fake_mode = fake_mode
        # Real tensors that a fake one was written into.
        self._stale: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()

    def call(self, operator: Any, args: Any, kwargs: Any, inputs: list[Tensor]) -> Any:
        if all(map(self._has_values, inputs)) and self._is_cheap(operator, args, kwargs):
            return operator(*args, **kwargs)
        for tensor in torch_private.written_by(operator, args, kwargs):
            if not torch_private.is_fake(tensor):
                self._stale.add(tensor.untyped_storage())
        with self._fake_mode:
            if operator.overloadpacket is torch_private.grouped_mm:
                return _grouped_product(*inputs)
            outputs = operator(*args, **kwargs)
        if operator is torch.ops.aten.topk.default:
            return outputs[0], _even_choices(outputs[1], choices=inputs[0].shape)
        return outputs

    def _has_values(self, tensor: Tensor) -> bool:
        return not torch_private.is_fake(tensor) and tensor.untyped_storage() not in self._stale

    def _is_cheap(self, operator: Any, args: Any, kwargs: Any) -> bool:
        if operator.is_view or torch_private.written_by(operator, args, kwargs):
            return True
        try:
            with self._fake_mode:
                outputs = operator(*args, **kwargs)
        except torch_private.NEEDS_VALUES:
            return True
        return sum(tensor.nbytes for tensor in tensors_in(outputs)) <= _LARGEST_REAL_BYTES


def _even_choices(indices: Tensor, choices: torch.Size) -> Tensor:
    """A router's top experts for each token, such that all get as many tokens."""
    if indices.nbytes > _LARGEST_REAL_BYTES or indices.shape[:-1] != choices[:-1] or not choices:
        return indices
    return (torch.arange(indices.numel()) % choices[-1]).reshape(indices.shape)


def _grouped_product(left: Tensor, right: Tensor, offsets: Tensor | None = None) -> Tensor:
    """torch's own rule for fake tensors takes only bf16, though its kernels take fp32 too."""
    shape = [left.size(-2), right.size(-1)]
    if left.ndim == right.ndim:
        shape.insert(0, len(left if offsets is None else offsets))
    return left.new_empty(shape)
