"""A copy on the host of a weight or a gradient, no larger than the replay needs."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

_HOST = torch.device("cpu")
_SMALLEST_SAMPLE = 2**16  # elements
_LONGEST_STRIDE = 61


@dataclass(frozen=True)
class Snapshot:
    sample: Tensor  # every `stride`-th element, exactly
    stride: int
    rounded: Tensor | None = None  # all elements, if the sample leaves some out

    @classmethod
    def of(cls, tensor: Tensor, *, sampled: bool, rest: torch.dtype | None = None) -> Self:
        """`rest` is the type in which to keep what the sample leaves out. None drops that."""
        tensor = tensor.detach()
        stride = _stride(tensor, sampled)
        sample = _every(stride, tensor).to(_HOST, copy=True)
        if stride == 1 or rest is None:
            return cls(sample, stride)
        return cls(sample, stride, tensor.to(_HOST, rest, copy=True))

    @staticmethod
    def size_bytes(tensor: Tensor, *, sampled: bool, rest: torch.dtype | None = None) -> int:
        """Of the snapshot that `of` would make."""
        stride = _stride(tensor, sampled)
        sample_bytes = len(range(0, tensor.numel(), stride)) * tensor.itemsize
        if stride == 1 or rest is None:
            return sample_bytes
        return sample_bytes + tensor.numel() * rest.itemsize

    def sample_of(self, tensor: Tensor) -> Tensor:
        """The same elements of another tensor."""
        return _every(self.stride, tensor.detach()).cpu()

    def holds(self, tensor: Tensor) -> bool:
        """Whether a snapshot of `tensor` would be this one. False if elements were dropped."""
        if not self.sample.equal(self.sample_of(tensor)):
            return False
        if self.rounded is None:
            return self.stride == 1
        return self.rounded.equal(tensor.to(_HOST, self.rounded.dtype))

    def restored(self, shape: torch.Size) -> Tensor:
        """With 0 for the elements that were dropped. It may share the snapshot's memory."""
        if self.stride == 1:
            return self.sample if shape else self.sample.reshape(())  # FSDP has no scalars
        whole = self.sample.new_zeros(shape)
        if self.rounded is not None:
            whole.copy_(self.rounded)
        whole.view(-1)[:: self.stride] = self.sample
        return whole


def _stride(tensor: Tensor, sampled: bool) -> int:
    """The longest that meets every row and every column of a matrix, and takes enough elements."""
    size = tensor.numel()
    if not sampled or tensor.layout != torch.strided or size <= _SMALLEST_SAMPLE:
        return 1
    longest = min(_LONGEST_STRIDE, size // _SMALLEST_SAMPLE)
    if tensor.ndim > 1:
        longest = min(longest, len(tensor), size // len(tensor))
    # With a common factor, the same columns would be left out of every row.
    return max(stride for stride in range(1, longest + 1) if math.gcd(stride, size) == 1)


def _every(stride: int, tensor: Tensor) -> Tensor:
    return tensor if stride == 1 else tensor.flatten()[::stride]
