"""How far rounding may move a result. It follows the coarsest type that takes part."""

from dataclasses import dataclass
from typing import Self

import torch

from epochbench.engines.objective import Objective
from epochbench.plan.case import Case


def epsilon(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps if dtype.is_floating_point or dtype.is_complex else 0


@dataclass(frozen=True)
class Tolerance:
    """Each is a share of a norm."""

    rounding: float  # of one operation in a pass
    replay: float  # another process's gradient, from the same weights and batch
    state: float  # a variable's move, from the same weights and batches
    audit: float  # the mean of given gradients. Autocast leaves them in the weights' type
    update: float  # an optimizer's step, from the same gradient

    @classmethod
    def of(cls, model: Objective, case: Case) -> Self:
        """From the weights as the workload made them, whatever a strategy casts them to."""
        weights = max(epsilon(weight.dtype) for weight in model.parameters())
        trained = max(epsilon(w.dtype) for w in model.parameters() if w.requires_grad)
        rounding = max(weights, case.numerics.epsilon)
        return cls(
            rounding=rounding,
            replay=1e-3 if rounding <= epsilon(torch.float32) else 2e-2,
            state=2e-5 if rounding <= epsilon(torch.float32) else 2e-2,
            audit=max(2e-5, 4 * (rounding if model.in_bf16 else weights)),
            update=1e-3 if trained <= epsilon(torch.float32) else 0.1,
        )
