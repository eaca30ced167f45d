"""Shows that a data set which each rank builds for itself is the baseline's."""

import hashlib
from typing import Any

import torch
from torch import Tensor

from epochbench.plan.case import Case
from epochbench.worker import loading
from epochbench.worker.data.batches import collated, every_tensor
from epochbench.worker.data.sampling import Sampler
from epochbench.worker.verify.replay.reference import Reference
from epochbench.workload import Workload

_SAMPLES_A_RANK = 128
# A data set that draws its samples at random repeats a few more in one reading than in another.
_CHANCE_SHARE = 0.1


def read(dataset: Any, workload: Workload, case: Case, size: int, rank: int) -> list[bytes]:
    """A digest of each of a rank's first samples."""
    loading.seed_everything(case.seed + 1 + case.layout.dp_rank(rank))
    rows = Sampler(case, size, rank).epoch(1).flatten(0, 1)
    batches = rows[: max(1, _SAMPLES_A_RANK // case.micro_batch)].tolist()
    return [
        digest
        for indices in batches
        for digest in _digests(collated(dataset, indices, workload), len(indices))
    ]


def fault(reference: Reference, on_the_rank: list[bytes], size: int) -> str | None:
    """Each rank reads its own samples again, and its neighbour's, as one process."""
    group, case, workload = reference.group, reference.case, reference.workload
    peer = (group.rank + case.layout.tp_size) % group.size
    on_the_peer = group.gather(on_the_rank)[peer]

    def alone(rank: int, dataset: Any = reference.batches.dataset) -> list[bytes]:
        return read(dataset, workload, case, size, rank)

    own, peers = alone(group.rank), alone(peer)
    is_changed = own != on_the_rank and own == alone(group.rank)
    if is_changed:  # unless it differs each time that it is built
        loading.seed_everything(0)
        is_changed = own == alone(group.rank, workload.dataset())
    is_any_changed = group.largest(is_changed)
    found, distinct = len({*on_the_rank, *on_the_peer}), len({*own, *peers})
    cause = "the data set depends on the rank or the number of ranks. Remove its own sharding"
    if peer != group.rank and found < distinct * (1 if is_any_changed else 1 - _CHANCE_SHARE):
        return (
            f"samples repeat: ranks {group.rank} and {peer} got {found} distinct ones, and one "
            f"process gets {distinct} for the same indices. Likely cause: "
            f"{cause if is_any_changed else 'the data set ignores its index'}."
        )
    if is_changed:
        return (
            f"rank {group.rank} gets other samples than one process does for the same indices. "
            f"Likely cause: {cause}."
        )
    return None


def _digests(batch: Any, samples: int) -> list[bytes]:
    """One for the whole batch, if its tensors have no row for each sample."""
    tensors = [tensor.detach().cpu().to_dense() for tensor in every_tensor(batch)]
    if by_sample := [tensor for tensor in tensors if tensor.shape[:1] == (samples,)]:
        return [_digest(list(rows)) for rows in zip(*by_sample, strict=True)]
    return [_digest(tensors)]


def _digest(tensors: list[Tensor]) -> bytes:
    parts = (t.flatten().clone().view(torch.uint8).numpy().tobytes() for t in tensors)
    return hashlib.sha256(b"".join(parts)).digest()[:8]
