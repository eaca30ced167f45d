"""Evidence that the ranks made one training run. Each check returns what is wrong, or None.

Every rank must call them, and gets the same answer.
"""

import torch
from torch import Tensor

from epochbench.worker.data.streams import Stream
from epochbench.worker.rank import Rank
from epochbench.worker.verify import tolerance
from epochbench.worker.verify.passes import plain_name

# Replicas apply the same update, so only unlike hardware can part them, and only by rounding.
_REPLICA_TOLERANCE = 1e-5
_ELEMENTS_PER_PARAMETER = 4096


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


def replicas(rank: Rank, when: str, cause: str = "gradients are not synchronised") -> str | None:
    names, samples, tolerances = [], [], []
    for name, weight in rank.strategy.weights():
        names.append(plain_name(name))
        # A diverged run is the loss assertion's to report.
        samples.append(_evenly_spaced(weight).nan_to_num(0, 0, 0))
        tolerances.append(max(_REPLICA_TOLERANCE, tolerance.epsilon(weight.dtype)))
    firsts = rank.group.of_rank_zero(torch.cat(samples)).split(list(map(len, samples)))
    message = None
    for name, own, first, most in zip(names, samples, firsts, tolerances, strict=True):
        if (gap := (own - first).norm()) > most * first.norm():
            message = message or (
                f"{when}, the ranks' weights differ by {gap / own.norm():.2g} of their norm in "
                f"{name}. Likely cause: {cause}."
            )
    return rank.group.first(message)


def _evenly_spaced(weight: Tensor) -> Tensor:
    # An odd stride, so as not to stay in one column.
    stride = (weight.numel() // _ELEMENTS_PER_PARAMETER) | 1
    return weight.flatten()[::stride].to("cpu", torch.float32, copy=True)
