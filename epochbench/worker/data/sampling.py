"""Which samples each rank takes at each step. Every topology sees the same global order."""

import torch
from torch import Tensor

from epochbench.plan.case import WARM_UP_STEPS, Case

STREAM_EPOCH = 2**48  # a stream's index is this times the epoch, plus the sample's position


class Sampler:
    """Gives indices in the shape (steps, micro-batches a step, samples a micro-batch)."""

    def __init__(
        self, case: Case, dataset_size: int, rank: int, *, is_stream: bool = False
    ) -> None:
        self._case = case
        self._is_stream = is_stream
        self._dp_rank = case.layout.dp_rank(rank)
        self._steps = case.steps_per_epoch(dataset_size)
        if not is_stream:  # a cut epoch draws on the whole data set, which may be sorted by class
            self._pool = _shuffled(dataset_size, seed=0)[: case.samples_offered(dataset_size)]

    def epoch(self, number: int) -> Tensor:
        """Epochs count from 1."""
        case = self._case
        if self._is_stream:  # ranks take a stream's micro-batches in turns
            order = number * STREAM_EPOCH + torch.arange(self._steps * case.global_batch)
            turns = order.view(self._steps, case.grad_accum, -1, case.micro_batch)
            return turns[:, :, self._dp_rank]
        order = self._pool[_shuffled(len(self._pool), seed=case.seed * 1_000_003 + number)]
        whole_batches = order[: self._steps * case.global_batch]
        shares = whole_batches.view(self._steps, case.layout.dp_size, case.grad_accum, -1)
        return shares[:, self._dp_rank]

    def warm_up(self) -> Tensor:
        return self.epoch(0)[torch.arange(WARM_UP_STEPS) % self._steps]


def _shuffled(size: int, seed: int) -> Tensor:
    return torch.randperm(size, generator=torch.Generator().manual_seed(seed))
