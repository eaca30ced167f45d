"""How an engine tells the planner what it keeps on a device, and what it sends."""

from typing import Any, ClassVar, Literal

import numpy as np

from epochbench.engines.trace import Floats, Moments, Trace
from epochbench.plan.case import Case
from epochbench.plan.speed import Load, Transfer
from epochbench.plan.traffic import Traffic, ring_share

Kind = Literal["weights", "gradients", "optimizer_state", "activations", "buffers"]
Parts = dict[Kind, Floats | float]  # bytes: one figure, or one for each moment of a pass


class Footprint:
    """That of one process. An engine overrides what it does differently."""

    axes: ClassVar[frozenset[str]] = frozenset()  # those of `Axes` that its arithmetic allows for

    def __init__(self, case: Case, engine: Any, trace: Trace) -> None:
        """`engine` is the strategy's class."""
        self.case = case
        self.engine = engine
        self.trace = self.own_part(trace)
        self.weights = self.trace.weights

    def own_part(self, trace: Trace) -> Trace:
        """What one rank computes of the model, if the engine splits it."""
        return trace

    def of_each_rank(self) -> list["Footprint"]:
        """Of those that may need the most memory or time, if the ranks differ."""
        return [self]

    def in_passes(self, moments: Moments) -> Parts:
        """During the last micro-batch of a step that is not the first."""
        gradients = moments.gradients
        if self.case.grad_accum > 1:  # each new gradient is then added to an old one
            gradients = self.weights.trained_bytes + moments.new_gradients
        return {
            "weights": self.weights.stored_bytes.sum(),
            "gradients": gradients,
            "optimizer_state": self.trace.optimizer_state * self.weights.trained_bytes,
            "activations": moments.activations,
            "buffers": self.trace.buffer_bytes,
        }

    def in_update(self) -> Parts:
        trained_bytes = self.weights.trained_bytes
        return {
            "weights": self.weights.stored_bytes.sum(),
            "gradients": trained_bytes,
            "optimizer_state": self.trace.optimizer_state * trained_bytes,
            "activations": 0,
            "buffers": self.trace.buffer_bytes + self.trace.update_temporaries * trained_bytes,
        }

    def transfers(self, moments: Moments) -> list[Transfer]:
        return []

    def offloaded_bytes(self) -> float:
        return 0

    def load(self, moments: Moments) -> Load:
        passes = self.case.grad_accum
        update = self.in_update()
        return Load(
            half_flops=passes * moments.half_flops.sum(),
            full_flops=passes * moments.full_flops.sum(),
            attention_flops=passes * moments.attention_flops.sum(),
            operand_bytes=passes * moments.operand_bytes.sum(),
            operators=passes * moments.operators.sum(),
            # The update reads each gradient, and reads and writes its weight and its state.
            update_bytes=float(3 * update["gradients"] + 2 * update["optimizer_state"]),
            offloaded_bytes=self.offloaded_bytes(),
            transfers=tuple(self.transfers(moments)),
        )

    def ring(self, step_bytes: float, ranks: int, *, stride: int = 1) -> Transfer:
        """So many bytes go once around a group of ranks that are `stride` apart."""
        ranks_on_node = int(np.clip(self.case.topology.per_node // stride, 1, ranks))
        sent_bytes = step_bytes * ring_share(ranks)
        return Transfer(sent_bytes=sent_bytes, ranks=ranks, ranks_on_node=ranks_on_node)

    def step_bytes(self, traffic: Traffic) -> float:
        return traffic.step_bytes(
            gradient_bytes=round(self.weights.gradient_bytes.sum()),
            weight_bytes=round(self.weights.pass_bytes.sum()),
            passes=self.case.grad_accum,
        )
