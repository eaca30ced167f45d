"""Shows that a process has built the data set that was built first: its size, samples and order."""

import json
import multiprocessing
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from itertools import islice
from typing import Any

import numpy as np
import torch

from epochbench import tasks
from epochbench.accelerator import host_random, torch_private
from epochbench.errors import InputError
from epochbench.results.findings import Finding
from epochbench.worker.data.batches import Head, collated, every_tensor
from epochbench.worker.verify import signatures
from epochbench.worker.verify.state import State
from epochbench.workload import Workload

_BATCH_SIZE = 32
# Every process that trains reads these batches again, so a slow data set gets the fewest.
_FEWEST_BATCHES, _MOST_BATCHES, _SECONDS = 4, 512, 0.1
_TOLERANCE = 1e-5  # CPUs differ in the last bit that they draw
_READINGS_FOR_NOISE = 4

_EACH_BUILD_DIFFERS = "each call of dataset() gives another data set"
_ADVICE = "Seed its split, shuffle and labels, and sort what comes from a set"

Batch = tuple[tuple[float, float], ...]  # a norm and a projection for each of its tensors


def describe(dataset: Any, workload: Workload, data: tasks.Data) -> tuple[Batch, ...]:
    described: list[Batch] = []
    ends = time.monotonic() + _SECONDS
    for batch in islice(_read(_opened(dataset, workload, data), workload, data), _MOST_BATCHES):
        described.append(batch)
        if len(described) >= _FEWEST_BATCHES and time.monotonic() > ends:
            break
    return tuple(described)


def difference(dataset: Any, workload: Workload, data: tasks.Data) -> str | None:
    """How this process's data set differs, in words."""
    if data.file:  # all processes read this one copy
        return None
    if not data.is_stream and len(dataset) != data.samples:
        return f"{len(dataset):,} samples, where the first had {data.samples:,}"

    source = _opened(dataset, workload, data)
    state = State.of(workload, source)

    def read() -> list[Batch]:
        with state.preserved() if data.is_stream else nullcontext():  # it may count its epochs
            return list(islice(_read(source, workload, data), len(data.batches)))

    with state.preserved():
        own = read()
        differing = differing_tensors(own, data.batches)
        # A tensor differs in one process too under a curriculum, or noise that cannot be seeded.
        for _ in range(_READINGS_FOR_NOISE):
            if differing:
                differing -= differing_tensors(own, read())
    return "other samples than the first for the same indices" if differing else None


def each_build_differs(how: str) -> Finding:
    template = f"{_EACH_BUILD_DIFFERS}: one had {{how}}. {_ADVICE}"
    return Finding.not_verified("each data set differs", template, how=how)


def check(dataset: Any, workload: Workload, data: tasks.Data, ranks: int) -> Finding | None:
    """In a process that is about to train on it."""
    if data.is_stream and ranks > 1:  # it may shard itself. The check reads it as one process
        return None

    def compare() -> str | None:
        return difference(dataset, workload, data)

    # A file that the data set opened here would be shared by all of the loader's workers.
    how = _in_a_fork(compare) if workload.loader_workers and not data.file else compare()
    if not how:
        return None
    finding = each_build_differs(how)
    if not data.is_stream and len(dataset) != data.samples:  # the sampler's indices would not fit
        raise InputError(f"{finding.describe()}.")
    return finding


def _opened(dataset: Any, workload: Workload, data: tasks.Data) -> Any:
    """A stream is opened anew, as it may be readable only once."""
    if not data.is_stream:
        return dataset
    with host_random.Fork(0).drawing():
        return workload.dataset()


def _read(dataset: Any, workload: Workload, data: tasks.Data) -> Iterator[Batch]:
    """With the same random numbers in every process, the data set's own generators included."""
    State.of(workload, dataset).seed_generators()
    draws = host_random.Fork(0)
    if data.is_stream:
        with draws.drawing(), host_random.unseeded_follow_global():
            dataset = Head(dataset)
            order = torch.arange(len(dataset.read(_FEWEST_BATCHES * _BATCH_SIZE)))
    else:
        order = torch.randperm(data.samples, generator=torch.Generator().manual_seed(0))
    for indices in order.split(_BATCH_SIZE):
        with draws.drawing(), host_random.unseeded_follow_global():
            batch = collated(dataset, indices.tolist(), workload)
        yield signature_of(batch)


def signature_of(batch: Any) -> Batch:
    """Covers only the tensors that the model would get, and not a file name beside them."""
    tensors = [part for tensor in every_tensor(batch) for part in _unnested(tensor)]
    if not tensors:
        leaves = torch_private.tree_leaves(batch)
        arrays = (leaf for leaf in leaves if isinstance(leaf, np.ndarray | int | float | str))
        texts = [ascii(np.asarray(leaf).tolist()).encode() for leaf in arrays]
        tensors = [torch.tensor([zlib.crc32(text) % 997 for text in texts])]
    described = []
    for norm, *projections in map(signatures.of, tensors):
        described.append((norm, float(np.cos(range(len(projections))) @ projections)))
    return tuple(described)


def _unnested(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return tensor.unbind() if tensor.is_nested else (tensor,)


def differing_tensors(own: list[Batch], expected: Any) -> set[int]:
    """Their positions in a batch. -1 stands for the number of batches or of tensors."""
    differing = set() if len(own) == len(expected) else {-1}
    for batch, expected_batch in zip(own, expected, strict=False):
        if len(batch) != len(expected_batch):
            differing.add(-1)
        for position, pair in enumerate(zip(batch, expected_batch, strict=False)):
            if signatures.difference(*pair) > _TOLERANCE:
                differing.add(position)
    return differing


def _in_a_fork(compare: Callable[[], str | None]) -> str | None:
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def answer() -> None:
        torch.set_num_threads(1)  # as in a loader's worker: OpenMP's threads do not survive a fork
        sender.send_bytes(json.dumps(compare()).encode())

    child = context.Process(target=answer)
    child.start()
    sender.close()
    child.join()
    if child.exitcode:
        return compare()  # so that its exception is raised here
    how: str | None = json.loads(receiver.recv_bytes())
    return how
