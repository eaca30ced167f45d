"""What context, pipeline and expert parallelism keep on a device, and what they send."""

from dataclasses import replace
from typing import Any

import numpy as np

from epochbench.engines.ddp import DDPFootprint
from epochbench.engines.footprint import Footprint, Parts
from epochbench.engines.fsdp_footprint import FSDPFootprint
from epochbench.engines.layouts.stage import stage_of_each_block
from epochbench.engines.trace import ROOT, Flags, Moments, Trace
from epochbench.plan.case import Case
from epochbench.plan.speed import Load, Transfer

_WHOLE_HIDDEN_STATES = 4  # the embedding's output, and the final norm's input, copy and output


def _exposed(transfer: Transfer) -> Transfer:
    return transfer.model_copy(update={"overlaps": False})


class _SplitsSequences(Footprint):
    axes = frozenset({"cp_size"})

    def own_part(self, trace: Trace) -> Trace:
        ranks = self.case.cp_size

        def part(moments: Moments) -> Moments:
            # Autocast's copies of the weights stay whole. So do a few tensors outside the blocks.
            whole = trace.at(0).activations if trace.is_linear else 0
            whole = whole + _WHOLE_HIDDEN_STATES * moments.hidden_bytes.max()
            whole = np.minimum(whole, moments.activations)
            activations = whole + (moments.activations - whole) / ranks
            return replace(moments.with_work(1 / ranks), activations=activations)

        return trace.changed(part)

    def transfers(self, moments: Moments) -> list[Transfer]:
        # Queries, keys, values and the result change ranks, forward and backward.
        ranks = self.case.cp_size
        step_bytes = 8 * self.case.grad_accum * moments.hidden_bytes.sum() / ranks
        return [_exposed(self.ring(step_bytes, ranks)), *super().transfers(moments)]


class ContextFootprint(_SplitsSequences, DDPFootprint):
    pass


class ShardedContextFootprint(_SplitsSequences, FSDPFootprint):
    @property
    def shards(self) -> int:
        return self.case.ranks


class ExpertFootprint(FSDPFootprint):
    """Each rank is taken to get as many tokens as it sends."""

    axes = frozenset({"ep_size"})

    @property
    def is_gathered(self) -> Flags:
        return ~self.weights.is_expert

    def in_passes(self, moments: Moments) -> Parts:
        # FSDP's arithmetic has each block's gradients whole, and the experts' never are.
        parts = super().in_passes(moments)
        gradients = self.weights.gradient_bytes
        in_blocks = self.weights.block != ROOT
        expert_share = gradients[self.weights.is_expert].sum() / max(1, gradients[in_blocks].sum())
        never_whole = self.unreduced_in_block(moments) * expert_share * (1 - 1 / self.shards)
        return parts | {"gradients": parts["gradients"] - never_whole}

    def transfers(self, moments: Moments) -> list[Transfer]:
        # Tokens go to their experts and back, forward and backward.
        step_bytes = 4 * self.case.grad_accum * moments.routed_bytes.sum()
        return [_exposed(self.ring(step_bytes, self.shards)), *super().transfers(moments)]


class PipelineFootprint(Footprint):
    """That of one stage, under the schedule of one forward and one backward pass in turn."""

    axes = frozenset({"pp_size"})

    def __init__(self, case: Case, engine: Any, trace: Trace, stage: int = 0) -> None:
        self._stage = stage
        self._whole = trace
        self._is_last = stage == case.pp_size - 1
        super().__init__(case, engine, trace)

    def of_each_rank(self) -> list[Footprint]:
        """The first stage holds the most micro-batches, and the last has the logits."""
        last = type(self)(self.case, self.engine, self._whole, self.case.pp_size - 1)
        return [self, last]

    def own_part(self, trace: Trace) -> Trace:
        stages = np.array(stage_of_each_block(trace.blocks, self.case.pp_size))
        has_block = np.append(stages == self._stage, False)  # `ROOT` indexes the last entry
        whole = trace.weights
        is_on_an_end = whole.is_embedding | whole.is_head
        is_held = has_block[whole.block] | ((whole.block == ROOT) & ~is_on_an_end)
        is_held |= whole.is_head if self._is_last else whole.is_embedding

        def part(moments: Moments) -> Moments:
            in_block = np.flatnonzero(moments.block != ROOT)
            positions = np.arange(len(moments.block))
            is_stem = (positions < in_block[0]) | (positions > in_block[-1])
            is_head = (moments.block == ROOT) & ~is_stem
            is_own = has_block[moments.block] | (is_head if self._is_last else is_stem)
            # Only this stage's blocks take memory, and free it.
            own_change = moments.activation_change * is_own
            held_after = np.cumsum(own_change)
            above_end = moments.activations - np.cumsum(moments.activation_change)
            one_pass_bytes = own_change[~moments.is_backward].sum()
            others = min(self.case.grad_accum, self.case.pp_size - self._stage) - 1
            return replace(
                moments.with_work(is_own),
                activations=held_after + above_end + others * one_pass_bytes,
                gradients=np.cumsum(moments.new_gradients * is_own),
            ).only(is_own)

        weights = replace(whole, elements=whole.elements * is_held)
        return replace(trace.changed(part), weights=weights)

    def in_passes(self, moments: Moments) -> Parts:
        parts = super().in_passes(moments)
        if not 1 < self.case.grad_accum <= self.case.pp_size - self._stage:
            return parts
        # Every forward pass comes first. By the time all gradients exist, one pass has been freed.
        missing_share = 1 - moments.gradients / self.weights.gradient_bytes.sum()
        missing_bytes = missing_share * self.weights.trained_bytes / self.case.layout.dp_size
        one_pass_bytes = moments.activation_change[~moments.is_backward].sum()
        return parts | {"gradients": parts["gradients"] - np.minimum(missing_bytes, one_pass_bytes)}

    def transfers(self, moments: Moments) -> list[Transfer]:
        ranks_per_stage = self.case.layout.ranks_per_stage
        hand_over = self.ring(0, self.case.pp_size, stride=ranks_per_stage)
        sent_bytes = self.case.grad_accum * moments.hidden_bytes.max()
        hand_over = hand_over.model_copy(update={"sent_bytes": sent_bytes})
        return [_exposed(hand_over), *super().transfers(moments)]

    def load(self, moments: Moments) -> Load:
        passes = self.case.grad_accum
        busy_share = passes / (passes + self.case.pp_size - 1)
        return super().load(moments).model_copy(update={"busy_share": busy_share})


class ShardedPipelineFootprint(PipelineFootprint, FSDPFootprint):
    pass
