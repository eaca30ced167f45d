"""Shows that a data set which each rank builds for itself is the baseline's."""

import math
from collections.abc import Iterable
from itertools import islice
from typing import Any

from epochbench.launch.heartbeat import Heartbeat
from epochbench.plan.case import Case
from epochbench.results.findings import Cause, Finding
from epochbench.worker import loading
from epochbench.worker.data.batches import collated, digest_of, every_tensor
from epochbench.worker.data.sampling import Sampler
from epochbench.worker.data.streams import Reader, Stream
from epochbench.worker.verify.replay.reference import Reference
from epochbench.workload import Workload

_SAMPLES_A_RANK = 128
_SAMPLES_OF_A_STREAM = 8192  # over all ranks
_DUPLICATE_SHARE = 0.005
# A data set that draws its samples at random repeats a few more in one reading than in another.
_CHANCE_SHARE = 0.1

_OVERLAPPING_SHARDS = Cause.of(
    "overlapping shards",
    "the stream's own shards overlap, or each rank shuffles all of it. Remove its own sharding "
    "and seeding",
)
_OWN_SHARDING = Cause.of(
    "own sharding",
    "the data set depends on the rank or the number of ranks. Remove its own sharding",
)
_INDEX_IGNORED = Cause.of("index ignored", "the data set ignores its index")


def read(dataset: Any, workload: Workload, case: Case, size: int, rank: int) -> list[str]:
    """A digest of each of a rank's first samples."""
    loading.seed_everything(case.seed + 1 + case.layout.dp_rank(rank))
    rows = Sampler(case, size, rank).epoch(1).flatten(0, 1)
    batches = rows[: max(1, _SAMPLES_A_RANK // case.micro_batch)].tolist()
    return [
        digest
        for indices in batches
        for digest in _digests(collated(dataset, indices, workload), len(indices))
    ]


def read_stream(stream: Stream, case: Case, size: int, heartbeat: Heartbeat) -> list[str]:
    batches = case.steps_per_epoch(size) * case.grad_accum
    most = max(1, _SAMPLES_OF_A_STREAM // (case.layout.dp_size * case.micro_batch))
    return _ticking(stream.digests(min(batches, most)), heartbeat)


def overlap(reference: Reference, on_the_rank: list[str]) -> Finding | None:
    """The ranks' parts of a stream must hold as many distinct samples as one process reads."""
    case, workload = reference.case, reference.workload
    parts = case.layout.one_per_batch(reference.group.gather(on_the_rank, list[str]))
    if reference.group.rank:
        return None
    together = [digest for part in parts for digest in part]
    loading.seed_everything(0)
    batches = islice(Reader(workload.dataset(), workload, case), len(together) // case.micro_batch)
    alone = _ticking(batches, reference.heartbeat)
    distinct, expected = len(set(together)), len(set(alone))
    repeats = len(alone) - expected
    # Other parts of real data hold other duplicates.
    chance = 4 * math.sqrt(repeats + 1) + _DUPLICATE_SHARE * len(alone)
    if distinct >= expected - chance:
        return None
    return Finding.wrong(
        "samples repeat",
        "samples repeat: the ranks read {read:,} from the stream, of which {distinct:,} are "
        "distinct, and one process gets {expected:,}.",
        read=len(together),
        distinct=distinct,
        expected=expected,
    ).because(_OVERLAPPING_SHARDS)


def _ticking(batches: Iterable[list[str]], heartbeat: Heartbeat) -> list[str]:
    digests: list[str] = []
    for batch in batches:
        digests += batch
        heartbeat.tick()
    return digests


def fault(reference: Reference, on_the_rank: list[str]) -> Finding | None:
    """Each rank reads its own samples again, and its neighbour's, as one process."""
    group, case, workload = reference.group, reference.case, reference.workload
    peer = case.layout.next_dp_peer(group.rank)
    on_the_peer = group.gather(on_the_rank, list[str])[peer]

    def alone(rank: int, dataset: Any = reference.batches.dataset) -> list[str]:
        return read(dataset, workload, case, reference.data.samples, rank)

    own, peers = alone(group.rank), alone(peer)
    is_changed = own != on_the_rank and own == alone(group.rank)
    if is_changed:  # unless it differs each time that it is built
        loading.seed_everything(0)
        is_changed = own == alone(group.rank, workload.dataset())
    is_any_changed = group.largest(is_changed)
    distinct, expected = len({*on_the_rank, *on_the_peer}), len({*own, *peers})
    fewest = expected if is_any_changed else expected * (1 - _CHANCE_SHARE)
    if peer != group.rank and distinct < fewest:
        return Finding.wrong(
            "samples repeat",
            "samples repeat: ranks {rank} and {peer} got {distinct} distinct ones, and one "
            "process gets {expected} for the same indices.",
            rank=group.rank,
            peer=peer,
            distinct=distinct,
            expected=expected,
        ).because(_OWN_SHARDING if is_any_changed else _INDEX_IGNORED)
    if is_changed:
        template = "rank {rank} gets other samples than one process does for the same indices."
        return Finding.wrong("other samples", template, rank=group.rank).because(_OWN_SHARDING)
    return None


def _digests(batch: Any, samples: int) -> list[str]:
    """One for the whole batch, if its tensors have no row for each sample."""
    tensors = [tensor.detach().cpu().to_dense() for tensor in every_tensor(batch)]
    by_sample = [tensor for tensor in tensors if tensor.shape[:1] == (samples,)]
    if by_sample:
        return [digest_of(rows).hex() for rows in zip(*by_sample, strict=True)]
    return [digest_of(tensors).hex()]
