"""Turns sample indices into batches on the device."""

import hashlib
import itertools
import mmap
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate

from epochbench.accelerator import Accelerator, torch_private
from epochbench.tasks import Data
from epochbench.worker.data.sampling import STREAM_EPOCH
from epochbench.workload import Workload

Columns = list[Tensor] | dict[str, Tensor]


class Batches(Protocol):
    dataset: Any  # None if it was prepared once for all ranks

    def read(self, indices: Tensor) -> Iterator[Any]:
        """One batch for each row of `indices`."""


def open_batches(
    data: Data, build: Callable[[], Any] | None, workload: Workload, accelerator: Accelerator
) -> Batches:
    """Keeps every sample that it reads of a stream, so use a stream for a few batches only."""
    if data.file:
        # Mapped, so that the ranks of a node share one copy.
        return _Prepared(torch.load(data.file, mmap=True, weights_only=True), accelerator)
    assert build
    dataset = Head(build()) if data.is_stream else build()
    return _Loaded(dataset, workload, accelerator)


def without_workers(workload: Workload) -> Workload:
    """For the checks, which must see the state that the data set keeps."""
    return replace(workload, loader_workers=0)


def loader(
    whole_batches: Dataset[Any], workers: int, accelerator: Accelerator, **options: Any
) -> DataLoader[Any]:
    """The loader's workers last for the whole case."""
    return DataLoader(
        whole_batches,
        batch_size=None,
        collate_fn=lambda batch: batch,
        num_workers=workers,
        persistent_workers=workers > 0,
        multiprocessing_context="fork" if workers else None,
        pin_memory=accelerator.has_streams,
        **options,
    )


def collated(dataset: Any, indices: list[int], workload: Workload) -> Any:
    fetch_many = getattr(dataset, "__getitems__", None)
    samples = fetch_many(indices) if fetch_many else [dataset[index] for index in indices]
    return (workload.collate or default_collate)(samples)


def every_tensor(batch: Any, depth: float = 8, *, in_objects: bool = True) -> Iterator[Tensor]:
    """The tensors in nested lists, tuples and mappings, and in the attributes of other objects.

    torch's pytree would miss those in any unregistered class, such as a tokenizer's BatchEncoding.
    """
    if isinstance(batch, Tensor):
        yield batch
        return
    if not depth or isinstance(batch, str | int | float):
        return
    parts: Iterable[Any] = ()
    if isinstance(batch, list | tuple):
        parts = batch
    elif isinstance(batch, Mapping):
        parts = batch.values()
    elif in_objects:
        names = getattr(batch, "__dict__", None) or getattr(batch, "__slots__", ())
        parts = (getattr(batch, name, None) for name in names)
    for part in parts:
        yield from every_tensor(part, depth - 1, in_objects=in_objects)


def first_tensor(batch: Any) -> Tensor | None:
    """The first of `every_tensor`. Timed steps call this, so the usual batches get a short cut."""
    first = batch
    if type(batch) in (list, tuple, dict):
        first = next(iter(batch.values() if type(batch) is dict else batch), None)
    return first if isinstance(first, Tensor) else next(every_tensor(batch), None)


def digest_of(tensors: Iterable[Tensor]) -> bytes:
    dense = (tensor.detach().cpu().to_dense().flatten().clone() for tensor in tensors)
    parts = (tensor.view(torch.uint8).numpy().tobytes() for tensor in dense)
    return hashlib.sha256(b"".join(parts)).digest()[:8]


class _Prepared:
    """Indexes whole tensors, with no Python work for each sample."""

    dataset = None

    def __init__(self, columns: Columns, accelerator: Accelerator) -> None:
        self._names = list(columns) if isinstance(columns, dict) else None
        self._accelerator = accelerator
        tensors = torch_private.tree_leaves(columns)
        fits = accelerator.has_room_for(sum(tensor.nbytes for tensor in tensors))
        self._storage_device = accelerator.device if fits else torch.device("cpu")
        self._tensors = [tensor.to(self._storage_device) for tensor in tensors]
        for tensor in self._tensors:
            if tensor.is_cpu:  # touch every page, so that no epoch waits for the disk
                storage = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
                storage[:: mmap.PAGESIZE].sum()

    def read(self, indices: Tensor) -> Iterator[Any]:
        batches = map(self._take, indices.to(self._storage_device))
        if self._storage_device == self._accelerator.device:
            return batches
        pinned = (
            torch_private.tree_map_only(Tensor, Tensor.pin_memory, batch) for batch in batches
        )
        return self._accelerator.prefetched(pinned)

    def _take(self, row: Tensor) -> Any:
        parts = [tensor.index_select(0, row) for tensor in self._tensors]
        return dict(zip(self._names, parts, strict=True)) if self._names else parts


class _WholeBatches(Dataset[Any]):
    def __init__(self, dataset: Any, workload: Workload) -> None:
        self._dataset = dataset
        self._workload = workload

    def __getitem__(self, indices: list[int]) -> Any:
        return collated(self._dataset, indices, self._workload)


class Head:
    """A stream's first samples by their position, as one process reads them."""

    def __init__(self, stream: Iterable[Any]) -> None:
        self._stream = iter(stream)
        self._samples: list[Any] = []

    def read(self, count: int) -> list[Any]:
        self._samples += itertools.islice(self._stream, max(0, count - len(self._samples)))
        return self._samples

    def __getitem__(self, index: int) -> Any:
        position = index % STREAM_EPOCH
        return self.read(position + 1)[position]


class _Loaded:
    """Any other data set, through a DataLoader."""

    def __init__(self, dataset: Any, workload: Workload, accelerator: Accelerator) -> None:
        self.dataset = dataset
        self._accelerator = accelerator
        self._rows: list[list[int]] = []
        workers = 0 if isinstance(dataset, Head) else workload.loader_workers
        whole = _WholeBatches(dataset, workload)
        self._loader = loader(whole, workers, accelerator, sampler=self._rows)

    def read(self, indices: Tensor) -> Iterator[Any]:
        self._rows[:] = indices.tolist()
        yield from self._accelerator.prefetched(self._loader)
