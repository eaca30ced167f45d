"""A few numbers that stand for a tensor, so that processes can compare theirs within rounding."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from epochbench.accelerator.torch_private import dense_parts, whole
from epochbench.worker.verify.gradients import project
from epochbench.worker.verify.passes import plain_name

Signature = tuple[float, ...]  # the norm, and then random projections
Signatures = dict[str, Signature]

# An attention mask holds -inf, or the lowest float. Their sums would hide all else.
_LARGEST = 1e9


def of(tensor: Tensor) -> Signature:
    values = dense_parts(tensor.detach())[-1]
    if values.is_complex():
        values = torch.view_as_real(values)
    if not values.is_floating_point():
        values = values.float()
    norm = torch.linalg.vector_norm(values, dtype=torch.promote_types(values.dtype, torch.float32))
    if not norm <= _LARGEST:
        values = values.float().nan_to_num(0).clamp(-_LARGEST, _LARGEST)
        norm = values.norm()
    return float(norm), *project(values).tolist()


def of_model(weights: Iterable[tuple[str, Tensor]], model: nn.Module) -> Signatures:
    """Of these weights, and of all the model's buffers. All ranks call this together."""
    found = {plain_name(name): of(weight) for name, weight in weights if _has_values(weight)}
    for name, buffer in model.named_buffers():
        if _has_values(buffer):
            found[plain_name(name)] = of(whole(buffer))
    return found


def _has_values(tensor: Tensor) -> bool:
    return not (is_lazy(tensor) or tensor.is_meta)


def difference(signature: Sequence[float], expected: Sequence[float]) -> float:
    """About the norm of the two tensors' difference, as a share of the larger one's norm."""
    gaps = np.subtract(signature, expected)
    gap = max(abs(gaps[0]), np.linalg.norm(gaps[1:]))
    return float(gap / max(signature[0], expected[0])) if gap else 0.0
