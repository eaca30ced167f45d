"""What FSDP2 keeps on a device, and what it sends."""

from dataclasses import replace

import numpy as np

from epochbench.engines.footprint import Footprint, Parts
from epochbench.engines.trace import ROOT, Floats, Moments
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

    def in_passes(self, moments: Moments) -> Parts:
        weights = self.weights
        whole_gradients = self._unreduced_gradients(moments)
        reduced_share = 1 - (weights.gradient_bytes.sum() - moments.gradients + whole_gradients) / (
            weights.gradient_bytes.sum()
        )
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
        stride = self.case.layout.ranks_per_batch
        shard_bytes = self.weights.gradient_bytes.sum() / self.shards
        traffic = replace(FULLY_SHARDED, weight_trips_per_pass=2 if self.case.reshards else 1)
        return [
            self.ring(self.step_bytes(traffic), self.shards, stride=stride),
            # Replicas all-reduce their shards after each pass.
            self.ring(2 * self.case.grad_accum * shard_bytes, self.replicas, stride=self.shards),
        ]

    def _unreduced_gradients(self, moments: Moments) -> Floats:
        """The current block's, and the root's, which are reduced when the pass ends."""
        is_root = moments.block == ROOT
        of_blocks = np.cumsum(moments.new_gradients * ~is_root)
        starts_block = np.diff(moments.block, prepend=ROOT) != 0
        before_block = np.where(starts_block, of_blocks - moments.new_gradients * ~is_root, 0)
        return np.asarray(moments.gradients - np.maximum.accumulate(before_block))

    def _collectives_buffers(self, moments: Moments) -> Floats:
        weights, blocks = self.weights, self.trace.blocks
        gathered = weights.by_block(weights.pass_bytes, blocks)
        gradients = weights.by_block(weights.gradient_bytes, blocks)
        is_root = moments.block == ROOT
        current = np.where(is_root, 0, gathered[moments.block])
        # The root stays gathered. Forward, the block's all-gather is not yet freed. Backward, that
        # of the next block to come is in flight.
        in_flight = np.append(0, gathered[:ROOT])[moments.block]
        in_flight *= ~is_root | (moments.gradients == self._unreduced_gradients(moments))
        buffers = gathered[ROOT] + current + np.where(moments.is_backward, in_flight, current)
        if not self.case.reshards:  # the earlier blocks stay gathered until their backward pass
            buffers += np.append(0, np.cumsum(gathered[:ROOT]))[moments.block]
        # The input of the last reduce-scatter lives until the next one starts.
        has_reduced = moments.gradients > self._unreduced_gradients(moments)
        buffers += has_reduced * gradients[:ROOT].max(initial=0)
        # First the root's all-gather is copied out, and last its gradients are copied in.
        buffers[0] = 2 * gathered[ROOT]
        buffers[-1] = max(buffers[-1], gradients[ROOT] * (1 + 1 / self.shards))
        return np.asarray(buffers)
