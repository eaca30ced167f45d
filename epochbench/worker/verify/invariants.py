"""Evidence that the ranks made one training run. Each check returns what is wrong, or None.

Every rank must call them, and gets the same answer.
"""

import torch
from torch import Tensor

from epochbench.worker.data.streams import Stream
from epochbench.worker.rank import Rank
from epochbench.worker.verify.passes import plain_name
from epochbench.worker.verify.replicas import fault as replica_fault


def rank_count(rank: Rank) -> str | None:
    planned, found = rank.case.ranks, rank.strategy.world_size
    agreeing = int(rank.group.sum(torch.tensor([int(found == planned)])))
    if agreeing == planned:
        return None
    return (
        f"{planned} ranks were planned, but the engine runs {found}. Likely cause: the strategy "
        "does not join the process group, so each process trains on its own."
    )


def sample_use(rank: Rank, indices: Tensor, dataset_size: int) -> str | None:
    if isinstance(rank.batches, Stream):  # it has no indices. Its samples are compared instead
        return None
    own = torch.bincount(indices.flatten(), minlength=dataset_size).to(torch.int32)
    used = int(rank.group.sum(own).count_nonzero())
    planned = len(indices) * rank.case.global_batch
    if used == planned:
        return None
    return (
        f"the ranks used {used} distinct samples where {planned} were planned. Likely cause: "
        "every rank reads the same batch, because the strategy gives them the same rank."
    )


def precision(rank: Rank) -> str | None:
    changed = rank.accelerator.restore_precision(rank.case.precision)
    if not rank.group.largest(bool(changed)):
        return None
    return (
        "torch's precision was changed during training, so the case did not run in "
        f"{rank.case.precision}. Remove the line that sets it from the loss or the forward pass, "
        "and use --precision."
    )


def replicas(rank: Rank, when: str, *cause: str) -> str | None:
    weights = ((plain_name(name), weight) for name, weight in rank.strategy.weights())
    return replica_fault(weights, rank.group, when, *cause)
