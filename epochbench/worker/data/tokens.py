"""Weights each micro-batch's loss by its share of the step's tokens."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from epochbench.engines.objective import Objective
from epochbench.plan.case import Case


class TokenCounter:
    """The counts stay on the device, so no step waits for the device."""

    def __init__(self, case: Case, device: torch.device) -> None:
        self._case = case
        self._device = device
        self._total: Tensor | None = None

    def weighting(self, objective: Objective, batches: Iterator[Any]) -> Iterator[Any]:
        """Reads a step's micro-batches ahead, as the first one's loss needs the step's count."""
        case = self._case
        zero = torch.zeros((), dtype=torch.int64, device=self._device)
        self._total = zero
        while micro_batches := list(itertools.islice(batches, case.grad_accum)):
            total = zero + sum(map(objective.tokens, micro_batches))
            if case.layout.dp_size > 1:
                dist.all_reduce(total)
                total //= case.layout.ranks_per_batch
            self._total = self._total + total
            objective.tokens_per_pass = total / case.batch_parts
            while micro_batches:
                yield micro_batches.pop(0)

    def total(self) -> int | None:
        """All ranks' tokens in the last `weighting`. This waits for the device."""
        return None if self._total is None else int(self._total)
