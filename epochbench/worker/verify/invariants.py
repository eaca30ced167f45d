"""Evidence that a workload's ranks made one training run.

Every rank must call these functions, and gets the same answer.
"""

import torch
from torch import Tensor

from epochbench.results.findings import Cause, Finding
from epochbench.worker.data.streams import Stream
from epochbench.worker.rank import Rank


def rank_count(rank: Rank) -> Finding | None:
    planned, running = rank.case.ranks, rank.strategy.world_size
    agreeing = int(rank.group.sum(torch.tensor([int(running == planned)])))
    if agreeing == planned:
        return None
    cause = Cause.of(
        "no process group",
        "the strategy does not join the process group, so each process trains on its own",
    )
    return Finding.wrong(
        "rank count",
        "{planned} ranks were planned, but the engine runs {running}.",
        planned=planned,
        running=running,
    ).because(cause if running == 1 else None)


def sample_use(rank: Rank, indices: Tensor, dataset_size: int) -> Finding | None:
    if isinstance(rank.batches, Stream):  # it has no indices. Its samples are compared instead
        return None
    counts = torch.bincount(indices.flatten(), minlength=dataset_size).to(torch.int32)
    used = int(rank.group.sum(counts).count_nonzero())
    planned = len(indices) * rank.case.global_batch
    if used == planned:
        return None
    cause = Cause.of(
        "same rank",
        "every rank reads the same batch, because the strategy gives them the same rank",
    )
    return Finding.wrong(
        "samples repeat",
        "the ranks used {used} distinct samples where {planned} were planned.",
        used=used,
        planned=planned,
    ).because(cause if len(set(rank.group.gather(rank.strategy.rank, int))) == 1 else None)


def precision(rank: Rank) -> Finding | None:
    changed = rank.accelerator.restore_precision(rank.case.precision)
    if not rank.group.largest(bool(changed)):
        return None
    return Finding.wrong(
        "precision changed",
        "torch's precision was changed during training, so the case did not run in {precision}. "
        "Remove the line that sets it from the loss or the forward pass, and use --precision.",
        precision=rank.case.precision,
    )
