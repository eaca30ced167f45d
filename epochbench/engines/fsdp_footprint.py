"""What FSDP2 keeps on a device, and what it sends."""

from dataclasses import replace

import numpy as np

from epochbench.engines.footprint import Footprint, Parts
from epochbench.engines.trace import ROOT, Flags, Floats, Moments
from epochbench.plan.speed import Transfer
from epochbench.plan.traffic import FULLY_SHARDED


class FSDPFootprint(Footprint):
    @property
    def replicas(self) -> int:
        """A strategy's `replicas` needs only its case, so the strategy is not started."""
        strategy = object.__new__(self.engine)
        strategy.case = self.case
        return strategy.replicas() or 1

    @property
    def shards(self) -> int:
        return self.case.layout.dp_size // self.replicas

    @property
    def is_gathered(self) -> Flags:
        """For each weight."""
        return np.ones_like(self.weights.is_trained)

    def in_passes(self, moments: Moments) -> Parts:
        weights = self.weights
        whole_gradients = self._unreduced_gradients(moments)
        reduced_share = (moments.gradients - whole_gradients) / weights.gradient_bytes.sum()
        if self.case.grad_accum > 1:
            reduced_share = np.ones_like(reduced_share)
        trained_shard_bytes = weights.trained_bytes / self.shards
        return {
            "weights": weights.stored_bytes.sum() / self.shards,
            "gradients": reduced_share * trained_shard_bytes + whole_gradients,
            "optimizer_state": self.trace.optimizer_state * trained_shard_bytes,
            "activations": moments.activations,
            "buffers": self.trace.buffer_bytes + self._collectives_buffers(moments),
        }

    def in_update(self) -> Parts:
        parts = {kind: size / self.shards for kind, size in super().in_update().items()}
        parts["buffers"] += self.trace.buffer_bytes * (1 - 1 / self.shards)
        return parts

    def transfers(self, moments: Moments) -> list[Transfer]:
        weights = self.weights
        stride = self.case.layout.ranks_per_stage // (self.shards * self.replicas)
        traffic = replace(FULLY_SHARDED, weight_trips_per_pass=2 if self.case.reshards else 1)
        step_bytes = traffic.step_bytes(
            gradient_bytes=round(weights.gradient_bytes[self.is_gathered].sum()),
            weight_bytes=round(weights.pass_bytes[self.is_gathered].sum()),
            passes=self.case.grad_accum,
        )
        shard_bytes = weights.gradient_bytes.sum() / self.shards
        return [
            self.ring(step_bytes, self.shards, stride=stride),
            # Replicas all-reduce their shards after each pass.
            self.ring(2 * self.case.grad_accum * shard_bytes, self.replicas, stride=self.shards),
        ]

    def unreduced_in_block(self, moments: Moments) -> Floats:
        """The gradients that the current block has so far."""
        new = moments.new_gradients * (moments.block != ROOT)
        so_far = np.cumsum(new)
        starts_block = np.diff(moments.block, prepend=ROOT) != 0
        return np.asarray(so_far - np.maximum.accumulate(np.where(starts_block, so_far - new, 0)))

    def _unreduced_gradients(self, moments: Moments) -> Floats:
        """With the root's, which are reduced when the pass ends."""
        of_root = np.cumsum(moments.new_gradients * (moments.block == ROOT))
        return np.asarray(of_root + self.unreduced_in_block(moments))

    def _collectives_buffers(self, moments: Moments) -> Floats:
        weights, blocks = self.weights, self.trace.blocks
        gathered = weights.by_block(weights.pass_bytes * self.is_gathered, blocks)
        gradients = weights.by_block(weights.gradient_bytes * self.is_gathered, blocks)
        is_root = moments.block == ROOT
        current = np.where(is_root, 0, gathered[moments.block])
        has_reduced = moments.gradients - self._unreduced_gradients(moments) >= 1
        # The root stays gathered. Forward, the block's all-gather is not yet freed. Backward, that
        # of the next block to come is in flight.
        in_flight = np.append(0, gathered[:ROOT])[moments.block] * ~(is_root & has_reduced)
        buffers = gathered[ROOT] + current + np.where(moments.is_backward, in_flight, current)
        if not self.case.reshards:  # the earlier blocks stay gathered until their backward pass
            buffers += np.append(0, np.cumsum(gathered[:ROOT]))[moments.block]
        # The input of the last reduce-scatter lives until the next one starts.
        buffers += has_reduced * gradients[:ROOT].max(initial=0)
        # First the root's all-gather is copied out, and last its gradients are copied in.
        buffers[0] = 2 * gathered[ROOT]
        buffers[-1] = max(buffers[-1], gradients[ROOT] * (1 + 1 / self.shards))
        return np.asarray(buffers)
