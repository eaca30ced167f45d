"""Goes through one epoch of the training loader, and counts the distinct samples of all ranks.

It moves the script's sampler and generators, so it comes after the last step.
"""

import itertools
import operator
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import DataLoader, Subset, get_worker_info

from epochbench.accelerator import host_random
from epochbench.results.findings import Finding
from epochbench.results.script import Coverage
from epochbench.worker.script import tape
from epochbench.worker.script.checks.overlap import how_to_split
from epochbench.worker.script.loaders import Loader
from epochbench.worker.script.watcher import Watcher

_MOST_INDICES = 2**24
_MOST_SAMPLES, _MOST_SECONDS = 2**14, 10  # to read, over all ranks
_PROBES = 8  # samples by which two ranks' data sets are compared
_STREAM_CHUNK = 32
_NEARLY_ALL = 0.9


@dataclass
class Epoch:
    coverage: list[Coverage] = field(default_factory=list)
    finding: Finding | None = None
    new_share: float = 1  # of the samples, where loader workers repeat each other


def read_epoch(watcher: Watcher, trained_share: float, *, ranks_load_alike: bool) -> Epoch:
    """`trained_share` is of the samples that it loads. All ranks call this together."""
    is_sliced = trained_share < 1
    loader = watcher.loaders.main
    if watcher.group.largest(bool(loader and loader.is_stream)):
        epoch = Epoch() if is_sliced else _of_stream(watcher, loader)
    else:
        epoch = _of_indexed(watcher, loader)
        if is_sliced and epoch.coverage:  # only how many it takes is known, and not which
            taken = round(epoch.coverage[0].read * trained_share)
            most = min(taken, epoch.coverage[0].distinct)
            coverage = Coverage(by="count", read=most, distinct=most)
            epoch = Epoch([coverage], None if ranks_load_alike else epoch.finding)
    epoch.finding = epoch.finding and epoch.finding.at(loader.line if loader else None)
    return epoch


def _of_indexed(watcher: Watcher, loader: Loader | None) -> Epoch:
    group = watcher.group
    dataset, indices = _indices(watcher, loader) if loader else ((), [])
    probes = _probes(dataset) if indices else []
    # A data set that draws each sample at random, whatever its index, has no epoch to cover.
    if group.largest(len(set(probes)) < 2):
        return Epoch()
    assert loader
    own = set(indices)
    read, distinct = group.sum(torch.tensor([len(indices), len(own)])).tolist()
    epoch = Epoch()
    is_split_by_index = bool(group.largest(_is_split_by_index(loader)))
    # A generator of its own augments it otherwise at each reading, so only its length can be told.
    is_random = is_split_by_index and group.largest(_probes(dataset) != probes)
    identity = tape.digest([len(dataset), None if is_random else probes])
    is_one_data_set = len(set(group.gather(identity, str))) == 1
    if is_one_data_set:
        is_read = torch.zeros(len(dataset), dtype=torch.int32)
        is_read[torch.tensor(indices)] = 1
        of_all = int(group.sum(is_read).count_nonzero())
        epoch.coverage.append(Coverage(by="index", read=read, distinct=of_all))
        if group.size > 1 and read == distinct > _NEARLY_ALL * group.size * len(dataset):
            template = "each rank reads the whole data set, in an order of its own. "
            epoch.finding = Finding.wrong("samples repeat", template + how_to_split(loader))
    if read <= _MOST_SAMPLES and (group.size == 1 or not is_one_data_set):
        digests = list(_in_time(watcher, (_digest_at(dataset, index) for index in own)))
        if not group.largest(len(digests) < len(own)):
            of_all = len(set().union(*group.gather(digests, list[str])))
            epoch.coverage.append(Coverage(by="content", read=read, distinct=of_all))
    if is_split_by_index and not is_one_data_set:
        epoch.finding = Finding.not_verified(
            "data sets differ",
            "the ranks' data sets differ, and their sampler takes them for one. Build the same "
            "one on every rank, with the same seed, order, labels and statistics",
        )
    epoch.coverage.append(Coverage(by="count", read=read, distinct=distinct))
    return epoch


def _is_split_by_index(loader: Loader) -> bool:
    """By a DistributedSampler, or by Accelerate's."""
    replicas = getattr(loader.sampler, "num_replicas", None)
    return (replicas or getattr(loader.parts.batch_sampler, "num_processes", 1)) > 1


def _indices(watcher: Watcher, loader: Loader) -> tuple[Any, list[int]]:
    """The data set under any Subset, and this rank's indices in it. None, if they are not known."""
    parts = loader.parts
    sampler = parts.sampler if parts.batch_sampler is None else parts.batch_sampler
    if loader.draws:  # so that a sampler with no seed of its own shuffles as it last did
        loader.draws.restore(watcher.accelerator)
    indices: list[int] = []
    batches = 0
    with suppress(TypeError):  # an index is no number, or a sampler has no length
        length = len(sampler)
        for batch in itertools.islice(sampler, length):
            batches += 1
            is_list = isinstance(batch, Iterable) and getattr(batch, "ndim", None) != 0
            indices += map(operator.index, batch if is_list else [batch])
            watcher.heartbeat.tick()
            if len(indices) > _MOST_INDICES:
                break
        dataset = parts.dataset
        while type(dataset) is Subset:
            indices = [int(dataset.indices[index]) for index in indices]
            dataset = dataset.dataset
        # One that goes on from where it was gives only the rest of its epoch.
        if batches == length and all(0 <= index < len(dataset) for index in _ends(indices)):
            return dataset, indices
    return None, []


def _ends(indices: list[int]) -> tuple[int, ...]:
    return (min(indices), max(indices)) if indices else ()


def _probes(dataset: Any) -> list[str]:
    stride = max(1, len(dataset) // _PROBES) | 1
    with suppress(NotImplementedError, TypeError):  # it gives only whole batches
        return [_digest_at(dataset, index) for index in range(0, len(dataset), stride)]
    return []


def _digest_at(dataset: Any, index: int) -> str:
    host_random.seed(0)  # for the same augmentation on each rank
    return tape.digest(dataset[index])


def _in_time(watcher: Watcher, items: Iterator[Any]) -> Iterator[Any]:
    deadline = time.monotonic() + _MOST_SECONDS
    for item in items:
        yield item
        watcher.heartbeat.tick()
        if time.monotonic() > deadline:
            return


def _of_stream(watcher: Watcher, loader: Loader | None) -> Epoch:
    """Under Accelerate one rank may read for all, and the others then have no loader."""
    group = watcher.group
    readers = int(group.sum(torch.tensor([int(bool(loader))])))
    by_worker, is_whole = _read_stream(watcher, loader, _MOST_SAMPLES // readers)
    own = [digest for digests in by_worker.values() for digest in digests]
    # A stream that can be read only once has given the rest of its epoch.
    is_used_up = bool(loader) and is_whole and not _read_stream(watcher, loader, 1)[0]
    if group.largest(is_used_up):
        return Epoch()
    by_rank = group.gather(own, list[str])
    coverage = Coverage(
        by="content",
        read=sum(map(len, by_rank)),
        distinct=len(set().union(*by_rank)),
        is_whole=not group.largest(not is_whole),
    )
    new_share = -group.largest(-_new_share(list(by_worker.values())))
    if new_share == 1:
        return Epoch([coverage])
    finding = Finding.not_verified(
        "workers repeat",
        "the loader's workers yield the same samples, so {repeats:.0%} of them are repeats, which "
        "are not counted. Split the stream by get_worker_info() too",
        repeats=1 - new_share,
    )
    return Epoch([coverage], finding, new_share)


def _read_stream(
    watcher: Watcher, loader: Loader | None, most: int
) -> tuple[dict[int, list[str]], bool]:
    """Each worker's first samples, and whether they are all."""
    by_worker = defaultdict[int, list[str]](list)
    if loader is None:
        return by_worker, True
    if loader.draws:
        loader.draws.restore(watcher.accelerator)
    workers = loader.parts.num_workers
    chunks = DataLoader(
        loader.parts.dataset,
        batch_size=_STREAM_CHUNK if loader.batch_size else 1,
        collate_fn=_digests_by_worker,
        num_workers=workers,
        worker_init_fn=loader.parts.worker_init_fn,
        multiprocessing_context="fork" if workers else None,
    )
    for chunk in _in_time(watcher, itertools.chain(chunks, [None])):
        if chunk is None:
            return by_worker, True
        by_worker[chunk[0]] += chunk[1]
        if sum(map(len, by_worker.values())) >= most:
            break
    return by_worker, False


def _digests_by_worker(samples: list[Any]) -> tuple[int, list[str]]:
    worker = get_worker_info()
    return worker.id if worker else 0, [tape.digest(sample) for sample in samples]


def _new_share(by_worker: list[list[str]]) -> float:
    """1 / workers if each repeats the first. Samples that come twice by chance do not count."""
    if len(by_worker) < 2:
        return 1
    first, *others = by_worker
    known = set(first)

    def repeats_first(other: list[str]) -> bool:
        if len(known) > 1 and all(map(operator.eq, first, other)):
            return True
        is_unique = len(known) > _NEARLY_ALL * len(first)
        return is_unique and len(known.intersection(other)) > _NEARLY_ALL * len(other)

    return 1 - sum(map(repeats_first, others)) / len(by_worker)
