"""Divides an IterableDataset among its readers: each rank, or each of a rank's loader workers.

All readers open it under one seed. Those that then see the same first samples take its batches in
turns, so a stream that does not shard itself gives every topology the same global batches.
"""

import hashlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import IterableDataset, default_collate, get_worker_info

from epochbench.accelerator import Accelerator, host_random
from epochbench.errors import InputError
from epochbench.plan.case import Case
from epochbench.worker.data.batches import digest_of, every_tensor, loader
from epochbench.worker.data.sampling import STREAM_EPOCH
from epochbench.worker.group import Group
from epochbench.workload import Workload

_SAMPLES_TO_COMPARE = 8
_BATCHES, _FIRST_SAMPLES, _DIGESTS = range(3)  # what a reader is asked for


class Stream:
    """Takes the place of `Batches`. All ranks must construct a Stream together."""

    dataset = None

    def __init__(
        self, workload: Workload, case: Case, accelerator: Accelerator, group: Group
    ) -> None:
        self._case = case
        self._accelerator = accelerator
        self._rank = group.rank
        self._reader = Reader(workload.dataset(), workload, case)
        self._loader = loader(self._reader, workload.loader_workers, accelerator)
        self._batches: Iterator[Any] = iter(())
        self._epoch: int | None = None  # that `_batches` is reading
        self._batches_read = 0

        by_worker = list(self._begin(0, _FIRST_SAMPLES))
        by_rank = case.layout.one_per_batch(group.gather(by_worker, list[str]))
        # A digest of each reader's first samples, in the order in which their batches are used.
        digests = [digest for workers in zip(*by_rank, strict=True) for digest in workers]
        turns = []
        for reader in range(case.layout.dp_rank(group.rank), len(digests), len(by_rank)):
            digest = digests[reader]
            turns.append((digests[:reader].count(digest), digests.count(digest)))
        self._reader.turns.copy_(torch.tensor(turns))

    def read(self, indices: Tensor) -> Iterator[Any]:
        yield from self._accelerator.prefetched(map(self._batch, indices[:, 0].tolist()))

    def digests(self, batches: int) -> Iterator[list[str]]:
        """A digest of each sample in this rank's first batches."""
        return itertools.islice(self._begin(1, _DIGESTS), batches)

    def _batch(self, index: int) -> Any:
        case = self._case
        epoch, position = divmod(index, STREAM_EPOCH)
        number = position // (case.micro_batch * case.layout.dp_size)
        if epoch != self._epoch or number < self._batches_read:
            self._batches = self._begin(epoch, _BATCHES)
            self._epoch = epoch
            self._batches_read = 0
        for batch in itertools.islice(self._batches, number - self._batches_read, None):
            self._batches_read = number + 1
            return batch
        raise InputError(
            f"the stream ran dry on rank {self._rank}, after {number * case.micro_batch:,} samples "
            "of an epoch. Lower --steps or the workload's `samples`, or give each rank as much."
        )

    def _begin(self, epoch: int, request: int) -> Iterator[Any]:
        self._epoch = None
        self._reader.epoch_and_request.copy_(torch.tensor([epoch, request]))
        return iter(self._loader)


class Reader(IterableDataset[Any]):
    def __init__(self, stream: Iterable[Any], workload: Workload, case: Case) -> None:
        self._stream = stream
        self._case = case
        self._collate = workload.collate or default_collate
        # Shared, since the workers last for the whole case.
        self.epoch_and_request = torch.tensor([1, _DIGESTS]).share_memory_()
        # For each worker: its turn, and the number of readers that see the same samples.
        self.turns = torch.tensor([[0, 1]] * max(1, workload.loader_workers)).share_memory_()

    def __iter__(self) -> Iterator[Any]:
        epoch, request = self.epoch_and_request.tolist()
        if request == _FIRST_SAMPLES:
            samples = next(self._chunks(epoch, _SAMPLES_TO_COMPARE), [])
            yield "".join(map(self._digest, samples))
            return
        worker = get_worker_info()
        turn, readers = self.turns[worker.id if worker else 0].tolist()
        for samples in self._chunks(epoch, self._case.micro_batch, turn, readers):
            if len(samples) < self._case.micro_batch:
                continue
            if request == _BATCHES:
                yield self._collate(samples)
            else:
                yield [self._digest(sample) for sample in samples]

    def every_digest(self) -> Iterator[str]:
        """Of the first epoch, those of a last incomplete batch included."""
        for samples in self._chunks(1, self._case.micro_batch):
            yield from map(self._digest, samples)

    def _chunks(
        self, epoch: int, size: int, turn: int = 0, readers: int = 1
    ) -> Iterator[list[Any]]:
        """Of each `readers` chunks of `size` samples, yields the one at `turn`."""
        # The stream's draws must not follow the model's, which differ between ranks.
        random_state = host_random.Fork(self._case.seed * 1_000_003 + epoch)
        with random_state.drawing():
            if hasattr(self._stream, "set_epoch"):
                self._stream.set_epoch(epoch)
            stream = iter(self._stream)
        for skipped in itertools.chain([turn * size], itertools.repeat((readers - 1) * size)):
            with random_state.drawing():
                samples = list(itertools.islice(stream, skipped, skipped + size))
            if not samples:
                return
            yield samples

    def _digest(self, sample: Any) -> str:
        """Covers only the tensors that the model would get, and not a file name beside them."""
        with host_random.Fork(0).drawing():
            batch = self._collate([sample])
        tensors = list(every_tensor(batch))
        if tensors:
            return digest_of(tensors).hex()
        return hashlib.sha256(repr(batch).encode(errors="backslashreplace")).hexdigest()
