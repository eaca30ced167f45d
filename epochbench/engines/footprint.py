"""How an engine tells `epochbench memory` what it keeps on a device, and what it sends."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

from epochbench.engines.objective import Objective
from epochbench.plan.case import Case
from epochbench.plan.traffic import Traffic, ring_share

Kind = Literal["weights", "gradients", "optimizer_state", "activations", "buffers"]
Phase = Literal["passes", "update"]
Parts = dict[Kind, float]  # bytes


@dataclass(frozen=True)
class ModelSize:
    elements: int
    trained_elements: int
    largest_weight_elements: int
    element_bytes: int

    @classmethod
    def of(cls, model: Objective) -> Self:
        counts = [weight.numel() for weight in model.parameters()]
        trained = model.trainable()
        return cls(
            elements=sum(counts),
            trained_elements=sum(weight.numel() for weight in trained),
            largest_weight_elements=max(counts),
            element_bytes=trained[0].itemsize,
        )

    @property
    def weight_bytes(self) -> int:
        return self.elements * self.element_bytes

    @property
    def gradient_bytes(self) -> int:
        return self.trained_elements * self.element_bytes


class Footprint:
    """For an engine that cannot run on fake tensors: what it changes of one process's step."""

    is_traced: ClassVar[bool] = False

    def __init__(self, case: Case, engine: Any, size: ModelSize) -> None:
        """`engine` is the strategy's class."""
        self.case = case
        self.engine = engine
        self.size = size

    def adjust(self, phase: Phase, parts: Parts) -> Parts:
        """A rank's memory at one moment, from the traced memory at that moment."""
        return parts

    def traffic(self) -> Traffic:
        """What the trace does not show."""
        return Traffic()

    def sent_bytes(self) -> float:
        """By each rank, in a step."""
        step_bytes = self.traffic().step_bytes(
            gradient_bytes=self.size.gradient_bytes,
            weight_bytes=self.size.weight_bytes,
            passes=self.case.grad_accum,
        )
        return ring_share(self.case.ranks) * step_bytes


class Traced(Footprint):
    """The engine itself runs on fake tensors, so the trace shows all of its memory and traffic."""

    is_traced = True
