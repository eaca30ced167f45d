"""One process's training step, as arrays. Each engine's `Footprint` does arithmetic on these."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Indices = NDArray[np.int64]

ROOT = -1  # in place of a block's number, for what is outside all blocks


@dataclass(frozen=True)
class Weights:
    """An entry for each parameter."""

    elements: Floats
    stored_itemsize: Floats  # as the workload and --precision build it
    pass_itemsize: Floats  # as a pass gets it, which an engine's own bf16 mode halves
    block: Indices
    is_trained: Flags
    is_split: Flags  # by the tensor-parallel plan
    is_expert: Flags
    is_embedding: Flags  # a transformers model's, of its tokens
    is_head: Flags

    @property
    def stored_bytes(self) -> Floats:
        return self.elements * self.stored_itemsize

    @property
    def pass_bytes(self) -> Floats:
        return self.elements * self.pass_itemsize

    @property
    def gradient_bytes(self) -> Floats:
        """As the backward pass makes them."""
        return self.pass_bytes * self.is_trained

    @property
    def trained_bytes(self) -> float:
        return float(self.stored_bytes[self.is_trained].sum())

    def by_block(self, values: Floats, blocks: int) -> Floats:
        """The sum for each block. The last entry is the root's, so `ROOT` indexes it."""
        return np.asarray(np.bincount(self.block % (blocks + 1), values, blocks + 1), float)


@dataclass(frozen=True)
class Moments:
    """An entry for each stretch of a forward and backward pass, which ends at a matrix product,
    a new gradient or a block's edge. Within a stretch, every figure is linear in the batch."""

    block: Indices
    is_backward: Flags
    # Bytes at the stretch's peak.
    activations: Floats
    split_activations: Floats  # the part of those that tensor parallelism divides
    gradients: Floats
    activation_change: Floats  # from its start to its end
    # The stretch's work. plan/speed.py describes the first five.
    half_flops: Floats
    full_flops: Floats
    attention_flops: Floats
    operand_bytes: Floats
    operators: Floats
    reduced_bytes: Floats  # that tensor parallelism all-reduces
    hidden_bytes: Floats  # of a block's input, where its forward pass starts
    routed_bytes: Floats  # of the tokens that go to experts

    @property
    def new_gradients(self) -> Floats:
        return np.diff(self.gradients, prepend=0)

    def with_work(self, share: float | Floats | Flags) -> Self:
        names = "half_flops", "full_flops", "attention_flops", "operand_bytes"
        return replace(self, **{name: getattr(self, name) * share for name in names})

    def only(self, is_kept: Flags) -> Self:
        return type(self)(*(getattr(self, field.name)[is_kept] for field in fields(self)))


_FIGURES = [field.name for field in fields(Moments)][2:]
_FIXED = "gradients", "operators"  # at any batch


@dataclass(frozen=True)
class Trace:
    weights: Weights
    blocks: int
    buffer_bytes: float  # of the model's own buffers
    # As multiples of the trained weights' bytes. Adam has a state of 2.
    optimizer_state: float
    update_temporaries: float
    passes: dict[int, Moments]  # by the micro-batch. There are two, and the smaller is first

    @property
    def is_linear(self) -> bool:
        """Whether both passes have the same moments. A model may loop over its samples."""
        lower, upper = self.passes.values()
        return len(lower.block) == len(upper.block)

    def changed(self, change: Callable[[Moments], Moments]) -> Self:
        return replace(self, passes={size: change(each) for size, each in self.passes.items()})

    def at(self, micro_batch: int) -> Moments:
        if micro_batch in self.passes:
            return self.passes[micro_batch]
        (small, lower), (large, upper) = self.passes.items()
        if not self.is_linear:
            growing = (name for name in _FIGURES if name not in _FIXED)
            scaled = {name: getattr(upper, name) * micro_batch / large for name in growing}
            return replace(upper, **scaled)
        share = (micro_batch - small) / (large - small)
        figures = {
            name: (1 - share) * getattr(lower, name) + share * getattr(upper, name)
            for name in _FIGURES
            if name not in _FIXED
        }
        return replace(upper, **figures)

    def split(self, ranks: int) -> Self:
        """One rank's part, under tensor parallelism among so many."""
        whole = self.weights
        weights = replace(whole, elements=whole.elements / np.where(whole.is_split, ranks, 1))
        gradient_share = weights.gradient_bytes.sum() / whole.gradient_bytes.sum()

        def part(moments: Moments) -> Moments:
            return replace(
                moments.with_work(np.where(moments.block == ROOT, 1, 1 / ranks)),
                activations=moments.activations - moments.split_activations * (1 - 1 / ranks),
                gradients=moments.gradients * gradient_share,
            )

        return replace(self.changed(part), weights=weights)
