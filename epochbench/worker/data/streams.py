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

_SAMPLES_THAT_TELL = 8
_BATCHES, _FIRST_SAMPLES, _DIGESTS = range(3)  # what a reader is asked for


class Stream:
    """Takes the place of `Batches`. All ranks make it together."""

    dataset = None

    def __init__(
        self, workload: Workload, case: Case, accelerator: Accelerator, group: Group
    ) -> None:
        self._case, self._accelerator, self._rank = case, accelerator, group.rank
        self._reader = reader = Reader(workload.dataset(), workload, case)
        self._loader = loader(reader, workload.loader_workers, accelerator)
        self._open: Iterator[Any] = iter(())
        self._next = -1, 0  # the epoch and the batch that `_open` is at

        by_worker = list(self._begin(0, _FIRST_SAMPLES))
        by_rank = case.layout.one_per_batch(group.gather(by_worker, list[str]))
        # In the order in which their batches are used.
        firsts = [first for workers in zip(*by_rank, strict=True) for first in workers]
        own = range(case.layout.dp_rank(group.rank), len(firsts), len(by_rank))
        turns = [(firsts[:at].count(firsts[at]), firsts.count(firsts[at])) for at in own]
        reader.turns.copy_(torch.tensor(turns))

    def read(self, indices: Tensor) -> Iterator[Any]:
        yield from self._accelerator.prefetched(map(self._batch, indices[:, 0].tolist()))

    def digests(self, batches: int) -> Iterator[list[str]]:
        """Of each sample, in this rank's first batches."""
        return itertools.islice(self._begin(1, _DIGESTS), batches)

    def _batch(self, index: int) -> Any:
        case, (epoch, position) = self._case, divmod(index, STREAM_EPOCH)
        number = position // (case.micro_batch * case.layout.dp_size)
        if epoch != self._next[0] or number < self._next[1]:
            self._open, self._next = self._begin(epoch, _BATCHES), (epoch, 0)
        for batch in itertools.islice(self._open, number - self._next[1], None):
            self._next = epoch, number + 1
            return batch
        raise InputError(
            f"the stream ran dry on rank {self._rank}, after {number * case.micro_batch:,} samples "
            "of an epoch. Lower --steps or the workload's `samples`, or give each rank as much."
        )

    def _begin(self, epoch: int, wanted: int) -> Iterator[Any]:
        self._next = -1, 0
        self._reader.order.copy_(torch.tensor([epoch, wanted]))
        return iter(self._loader)


class Reader(IterableDataset[Any]):
    def __init__(self, stream: Iterable[Any], workload: Workload, case: Case) -> None:
        self._stream, self._case = stream, case
        self._collate = workload.collate or default_collate
        # Shared, since the workers last for the whole case.
        self.order = torch.tensor([1, _DIGESTS]).share_memory_()
        self.turns = torch.tensor([[0, 1]] * max(1, workload.loader_workers)).share_memory_()

    def __iter__(self) -> Iterator[Any]:
        (epoch, wanted), worker = self.order.tolist(), get_worker_info()
        if wanted == _FIRST_SAMPLES:
            yield "".join(map(self._digest, next(self._cut(epoch, _SAMPLES_THAT_TELL), [])))
            return
        turn, readers = self.turns[worker.id if worker else 0].tolist()
        for samples in self._cut(epoch, size := self._case.micro_batch, turn, readers):
            if len(samples) == size:
                yield (
                    self._collate(samples) if wanted == _BATCHES else [*map(self._digest, samples)]
                )

    def _cut(self, epoch: int, size: int, turn: int = 0, readers: int = 1) -> Iterator[list[Any]]:
        # The stream's draws must not follow the model's, which differ between ranks.
        own = host_random.Fork(self._case.seed * 1_000_003 + epoch)
        with own.drawing():
            getattr(self._stream, "set_epoch", lambda _: None)(epoch)
            stream = iter(self._stream)
        for skipped in itertools.chain([turn * size], itertools.repeat((readers - 1) * size)):
            with own.drawing():
                samples = list(itertools.islice(stream, skipped, skipped + size))
            if not samples:
                return
            yield samples

    def _digest(self, sample: Any) -> str:
        """Of what the model would get. A file's name beside it must not make it differ."""
        with host_random.Fork(0).drawing():
            batch = self._collate([sample])
        tensors = list(every_tensor(batch))
        if tensors:
            return digest_of(tensors).hex()
        return hashlib.sha256(repr(batch).encode(errors="backslashreplace")).hexdigest()
