"""What DDP and DeepSpeed change of one process's memory. Neither can run on fake tensors."""

from dataclasses import dataclass
from typing import Any, Self

from epochbench.accelerator import ACCELERATORS
from epochbench.engines.ddp import DDP
from epochbench.engines.objective import Objective
from epochbench.engines.strategy import Strategy
from epochbench.plan.case import Case
from epochbench.worker.memory.timeline import Parts, Phase

_FP32 = 4


@dataclass(frozen=True)
class Sizes:
    """In elements, but for `width`."""

    weights: int
    trained: int
    largest: int  # of one weight
    width: int  # the bytes of an element

    @classmethod
    def of(cls, model: Objective) -> Self:
        every, trained = list(model.parameters()), model.trainable()
        counts = [weight.numel() for weight in every]
        return cls(sum(counts), sum(w.numel() for w in trained), max(counts), trained[0].itemsize)


class Rule:
    """An engine that was traced needs none."""

    def __init__(self, case: Case, engine: Any, sizes: Sizes) -> None:
        self.case, self.engine, self.sizes = case, engine, sizes
        self.gradient_bytes = sizes.trained * sizes.width
        self.ring = (case.ranks - 1) / case.ranks  # of a tensor, what a rank sends to gather it

    def adjust(self, phase: Phase, parts: Parts) -> Parts:
        return parts

    def sent_bytes(self) -> float:
        return 0


class _Replicated(Rule):
    """DDP keeps a second copy of the gradients, in its buckets."""

    def adjust(self, phase: Phase, parts: Parts) -> Parts:
        return parts | {"buffers": parts["buffers"] + self.gradient_bytes}

    def sent_bytes(self) -> float:
        return 2 * self.ring * self.gradient_bytes


class _Zero(Rule):
    def __init__(self, case: Case, engine: Any, sizes: Sizes) -> None:
        super().__init__(case, engine, sizes)
        self._zero = engine.config(case, None, sizes.weights)["zero_optimization"]

    def adjust(self, phase: Phase, parts: Parts) -> Parts:
        sizes, zero, ranks, stage = self.sizes, self._zero, self.case.ranks, self.engine.stage
        has_streams = ACCELERATORS[self.case.device].has_streams
        keeps_state = not (has_streams and _is_offloaded(zero, "offload_optimizer"))
        keeps_weights = not (has_streams and _is_offloaded(zero, "offload_param"))
        # The optimizer works on a flat fp32 copy of this rank's share.
        master = _FP32 * sizes.trained / ranks * keeps_state
        state = parts["optimizer_state"] / self.gradient_bytes * master
        weights = parts["weights"] / (ranks if stage == 3 else 1) * keeps_weights
        share, largest = self.gradient_bytes / ranks * keeps_state, sizes.largest * sizes.width
        is_offloaded = _is_offloaded(zero, "offload_optimizer")
        is_own_master = stage == 3 and sizes.width == _FP32 and not is_offloaded
        bucket = zero["reduce_bucket_size"] * sizes.width
        if phase == "update":
            piece = (
                min(master, _FP32 * max(zero["sub_group_size"], sizes.largest / ranks))
                if stage == 3
                else master
            )
            # Adam's foreach kernels need one temporary of a piece's size, and the others two.
            temporaries = piece * (1 if has_streams else 2) * (state > master)
            gradients = share + piece if stage == 3 else master
            buffers = max(temporaries, share * (stage < 3)) + bucket * (stage == 3)
        else:
            made = parts["gradients"]
            holds_all = stage == 1 and self.case.grad_accum > 1  # until the step's last pass
            gradients = share + (made if holds_all else min(made, largest))
            buckets = bucket * (2 if zero["overlap_comm"] else 1) + max(bucket, largest)
            buffers = parts["buffers"] + buckets * (made > 0 or stage == 3)
            if stage == 3:
                buffers += sizes.width * (zero["stage3_max_live_parameters"] + sizes.largest)
        return {
            "weights": weights if is_own_master else weights + master,
            "gradients": gradients,
            "optimizer_state": state,
            "activations": parts["activations"],
            "buffers": buffers,
        }

    def sent_bytes(self) -> float:
        passes, stage = self.case.grad_accum, self.engine.stage
        if stage == 3:  # it gathers the weights for each forward and each backward pass
            weight_bytes = self.sizes.weights * self.sizes.width
            return self.ring * passes * (2 * weight_bytes + self.gradient_bytes)
        # It all-reduces the gradients, and gathers the new weights.
        return self.ring * self.gradient_bytes * (2 * (passes if stage == 2 else 1) + 1)


def _is_offloaded(zero: dict[str, Any], what: str) -> bool:
    return bool((zero.get(what) or {}).get("device", "none") != "none")


def rule_for(engine: type[Strategy]) -> type[Rule] | None:
    if issubclass(engine, DDP):
        return _Replicated
    return _Zero if engine.takes_deepspeed_config and hasattr(engine, "stage") else None
