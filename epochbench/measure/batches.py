"""Turns sample indices into batches on the device."""

import mmap
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import Any, Protocol

import torch
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor
from torch.utils._pytree import tree_map
from torch.utils.data import DataLoader, Dataset, default_collate

from epochbench.launch.tasks import Data
from epochbench.measure import memory
from epochbench.workload import Workload

Columns = list[Tensor] | dict[str, Tensor]


class Batches(Protocol):
    def read(self, indices: Tensor) -> Iterator[Any]:
        """One batch for each row of `indices`."""


def open_batches(
    data: Data, workload: Workload, device: torch.device, memory_limit: int | None = None
) -> Batches:
    if data.file:
        # Mapped, so that the ranks of a node share one copy.
        return _Prepared(torch.load(data.file, mmap=True, weights_only=True), device, memory_limit)
    return _Loaded(workload, device)


def collated(dataset: Any, indices: list[int], workload: Workload) -> Any:
    if fetch_many := getattr(dataset, "__getitems__", None):
        samples = fetch_many(indices)
    else:
        samples = [dataset[index] for index in indices]
    return (workload.collate or default_collate)(samples)


def tensors_in(batch: Any) -> list[Tensor]:
    if isinstance(batch, Tensor):
        return [batch]
    if isinstance(batch, Mapping):
        return tensors_in(list(batch.values()))
    if isinstance(batch, list | tuple):
        return [tensor for part in batch for tensor in tensors_in(part)]
    return []


class _Prepared:
    """Indexes whole tensors, with no Python work for each sample."""

    def __init__(self, columns: Columns, device: torch.device, memory_limit: int | None) -> None:
        self._names = list(columns) if isinstance(columns, dict) else None
        self._device = device
        tensors = tensors_in(columns)
        fits = memory.has_room_for(sum(tensor.nbytes for tensor in tensors), device, memory_limit)
        self._home = device if fits else torch.device("cpu")
        self._tensors = [tensor.to(self._home) for tensor in tensors]
        for tensor in self._tensors:
            if tensor.is_cpu:  # touch every page, so that no epoch waits for the disk
                storage = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
                storage[:: mmap.PAGESIZE].sum()

    def read(self, indices: Tensor) -> Iterator[Any]:
        batches = map(self._take, indices.to(self._home))
        if self._home == self._device:
            return batches
        pinned = (tree_map(Tensor.pin_memory, batch) for batch in batches)
        return _prefetched(pinned, self._device)

    def _take(self, row: Tensor) -> Any:
        parts = [tensor.index_select(0, row) for tensor in self._tensors]
        return dict(zip(self._names, parts, strict=True)) if self._names else parts


class _WholeBatches(Dataset[Any]):
    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._dataset = workload.dataset()

    def __getitem__(self, indices: list[int]) -> Any:
        return collated(self._dataset, indices, self._workload)


class _Loaded:
    """Any other data set, through a DataLoader whose workers last for the whole case."""

    def __init__(self, workload: Workload, device: torch.device) -> None:
        self._device = device
        self._rows: list[list[int]] = []
        self._loader = DataLoader(
            _WholeBatches(workload),
            batch_size=None,
            sampler=self._rows,
            collate_fn=lambda batch: batch,
            num_workers=workload.loader_workers,
            persistent_workers=workload.loader_workers > 0,
            multiprocessing_context="fork" if workload.loader_workers else None,
            pin_memory=device.type == "cuda",
        )

    def read(self, indices: Tensor) -> Iterator[Any]:
        self._rows[:] = indices.tolist()
        yield from _prefetched(self._loader, self._device)


def _prefetched(batches: Iterable[Any], device: torch.device) -> Iterator[Any]:
    """Copies each pinned batch on a stream of its own, while the batch before it is trained on."""
    if device.type == "cpu":
        yield from batches
        return
    copying, training = _copy_stream(device), torch.cuda.current_stream(device)
    ahead: list[Any] = []
    for batch in batches:
        training.wait_stream(copying)  # for the batch ahead, and not for this one
        with torch.cuda.stream(copying):
            ahead.append(move_data_to_device(batch, device))
        # Or its memory could go to the next copy while a step still reads it.
        for tensor in tensors_in(ahead[-1]):
            if tensor.is_cuda and not tensor.is_sparse:
                tensor.record_stream(training)
        if len(ahead) > 1:
            yield ahead.pop(0)
    training.wait_stream(copying)
    yield from ahead


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
