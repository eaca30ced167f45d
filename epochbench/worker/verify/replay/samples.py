"""Shows that a data set which each rank builds for itself is the baseline's.

A process of its own first reads samples from all over the data set for 0.1 s: at least 128, and at
most 16,384. Every process that trains must find the same size and the same samples. A tensor that
differs between two readings in one process is taken for augmentation.

The ranks' first samples of a stream must be as distinct as one process's, within 0.5% and chance.

Forked ranks share Python's hash seed. So a data set that follows the order of a set differs only
between nodes, or with --cold-start.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Any

from epochbench import tasks
from epochbench.launch.heartbeat import Heartbeat
from epochbench.plan.case import Case
from epochbench.results.findings import Cause, Finding, Findings
from epochbench.worker import loading
from epochbench.worker.data import identity
from epochbench.worker.data.batches import collated, digest_of, every_tensor
from epochbench.worker.data.sampling import Sampler
from epochbench.worker.data.streams import Reader, Stream
from epochbench.worker.rank import Rank
from epochbench.worker.verify.replay.reference import Reference
from epochbench.worker.verify.state import State
from epochbench.workload import Workload

_SAMPLES_A_RANK = 128
_SAMPLES_OF_A_STREAM = 8192  # over all ranks
_DUPLICATE_SHARE = 0.005
# A data set that draws its samples at random repeats a few more in one reading than in another.
_CHANCE_SHARE = 0.1

_OVERLAPPING_SHARDS = Cause.of(
    "overlapping shards",
    "the ranks' parts of the stream overlap. Remove its own sharding and seeding",
)
_OWN_SHARDING = Cause.of(
    "own sharding",
    "the data set depends on the rank or the number of ranks. Remove its own sharding",
)
_INDEX_IGNORED = Cause.of("index ignored", "the data set ignores its index")


@dataclass(frozen=True)
class OnTheRank:
    difference: str | None = None  # from the data set that was built first
    size: int | None = None
    digests: tuple[str, ...] = ()  # of its first samples


def look(rank: Rank, data: tasks.Data) -> OnTheRank:
    dataset = rank.batches.dataset
    if isinstance(rank.batches, Stream):  # which may shard itself
        digests = _read_stream(rank.batches, rank.case, data.samples, rank.heartbeat)
        return OnTheRank(digests=tuple(digests))
    if dataset is None:
        return OnTheRank()
    difference = identity.difference(dataset, rank.workload, data)
    if len(dataset) != data.samples:
        return OnTheRank(difference, len(dataset))
    with State.of(rank.workload, dataset).preserved():
        digests = _read(dataset, rank.workload, rank.case, data.samples, rank.info.rank)
    return OnTheRank(difference, len(dataset), tuple(digests))


def check(reference: Reference, seen: OnTheRank, findings: Findings) -> None:
    """All ranks call this together."""
    group, data, dataset = reference.group, reference.data, reference.batches.dataset
    if dataset is None:
        return
    findings.checks.append("data")
    difference = group.first(identity.difference(dataset, reference.workload, data))
    doubt = identity.each_build_differs(difference) if difference else None
    if data.is_stream:
        findings.add(doubt or _overlap(reference, list(seen.digests)))
    elif doubt and (group.size > 1 or seen.size != data.samples):
        # Ranks that each train on a data set of their own do not make one training run.
        findings.add(Finding.wrong(doubt.kind, f"{doubt.template}.", **doubt.figures))
    elif doubt:
        findings.add(doubt)
    elif group.largest(seen.size != data.samples):
        findings.add(_other_size(seen, group.rank, data))
    else:
        with State.of(reference.workload, dataset).preserved():
            findings.add(_other_samples(reference, seen))


def _other_size(seen: OnTheRank, rank: int, data: tasks.Data) -> Finding | None:
    if seen.size in (None, data.samples):
        return None
    return Finding.wrong(
        "data set size",
        "the data set has {samples:,} samples on rank {rank}, and {expected:,} in one process.",
        samples=seen.size or 0,
        rank=rank,
        expected=data.samples,
    ).because(_OWN_SHARDING)


def _read(dataset: Any, workload: Workload, case: Case, size: int, rank: int) -> list[str]:
    """A digest of each of a rank's first samples."""
    loading.seed_everything(case.seed + 1 + case.layout.dp_rank(rank))
    rows = Sampler(case, size, rank).epoch(1).flatten(0, 1)
    batches = rows[: max(1, _SAMPLES_A_RANK // case.micro_batch)].tolist()
    return [
        digest
        for indices in batches
        for digest in _digests(collated(dataset, indices, workload), len(indices))
    ]


def _read_stream(stream: Stream, case: Case, size: int, heartbeat: Heartbeat) -> list[str]:
    batches = case.steps_per_epoch(size) * case.grad_accum
    most = max(1, _SAMPLES_OF_A_STREAM // (case.layout.dp_size * case.micro_batch))
    return _ticking(stream.digests(min(batches, most)), heartbeat)


def _overlap(reference: Reference, on_the_rank: list[str]) -> Finding | None:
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
        return _strays(reference, together)
    overlaps = distinct < sum(len(set(part)) for part in parts)
    return Finding.wrong(
        "samples repeat",
        "samples repeat: the ranks read {read:,} from the stream, of which {distinct:,} are "
        "distinct, and one process gets {expected:,}.",
        read=len(together),
        distinct=distinct,
        expected=expected,
    ).because(_OVERLAPPING_SHARDS if overlaps else None)


def _strays(reference: Reference, together: list[str]) -> Finding | None:
    """If one process can read all of the stream, and twice alike, the ranks get nothing else."""
    case, workload = reference.case, reference.workload

    def read_all(seed: int) -> set[str] | None:
        loading.seed_everything(0)
        reader = Reader(workload.dataset(), workload, case.model_copy(update={"seed": seed}))
        digests = list(islice(reader.every_digest(), _SAMPLES_OF_A_STREAM + 1))
        reference.heartbeat.tick()
        # A stream that draws with replacement misses some samples in any one reading.
        has_replacement = len(set(digests)) < len(digests) * (1 - _CHANCE_SHARE)
        return None if has_replacement or len(digests) > _SAMPLES_OF_A_STREAM else set(digests)

    known = read_all(case.seed) if reference.data.samples <= _SAMPLES_OF_A_STREAM else None
    strays = set(together) - known if known else set()
    if not strays or read_all(case.seed + 1) != known:
        return None
    return Finding.wrong(
        "other samples",
        "the ranks read {strays:,} samples that one process never gets from the stream.",
        strays=len(strays),
    )


def _ticking(batches: Iterable[list[str]], heartbeat: Heartbeat) -> list[str]:
    digests: list[str] = []
    for batch in batches:
        digests += batch
        heartbeat.tick()
    return digests


def _other_samples(reference: Reference, seen: OnTheRank) -> Finding | None:
    """Each rank reads its own samples again, and its neighbour's, as one process."""
    group, case, workload = reference.group, reference.case, reference.workload
    peer = case.layout.next_dp_peer(group.rank)
    on_the_rank = list(seen.digests)
    on_the_peer = group.gather(on_the_rank, list[str])[peer]
    dataset, size = reference.batches.dataset, reference.data.samples
    own, peers = (_read(dataset, workload, case, size, rank) for rank in (group.rank, peer))
    is_changed = bool(seen.difference)
    is_any_changed = group.largest(is_changed)
    distinct, expected = len({*on_the_rank, *on_the_peer}), len({*own, *peers})
    fewest = expected if is_any_changed else expected * (1 - _CHANCE_SHARE)
    if peer != group.rank and distinct < fewest:
        cause = _INDEX_IGNORED if on_the_rank == on_the_peer else None
        return Finding.wrong(
            "samples repeat",
            "samples repeat: ranks {rank} and {peer} got {distinct} distinct ones, and one "
            "process gets {expected} for the same indices.",
            rank=group.rank,
            peer=peer,
            distinct=distinct,
            expected=expected,
        ).because(_OWN_SHARDING if is_any_changed else cause)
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
