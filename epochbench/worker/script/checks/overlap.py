"""Finds ranks that train on the same batches."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from epochbench.results.findings import Finding
from epochbench.worker.data.batches import digest_of, every_tensor
from epochbench.worker.script.events import Fetch, ScriptListener
from epochbench.worker.script.loaders import Loader
from epochbench.worker.script.watcher import Watcher

_ONE_INPUT = Finding.not_verified(
    "one input",
    "its model gets the same input on every rank, so it cannot be seen whether their samples "
    "differ. Read them through a DataLoader",
)


class Overlap(ScriptListener):
    """Listens on untimed steps. All ranks call its other methods together."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._loaded: defaultdict[Loader | None, list[str]] = defaultdict(list)
        self._passed: list[str] = []
        self._losses: list[str] = []

    def loader_gave(self, fetch: Fetch) -> None:
        self._loaded[fetch.loader] += _digests(fetch.batch)

    def before_forward(self, model: nn.Module, inputs: Any) -> None:
        if torch.is_grad_enabled():
            self._passed += _digests(inputs)

    def before_backward(self, loss: Tensor) -> None:
        self._losses += _digests(loss)

    def has_one_input(self) -> bool:
        """Whether its model gets the same in every step, and on every rank."""
        by_rank = self._watcher.group.gather(self._passed, list[str])
        return len(set().union(*by_rank)) == 1

    def ranks_load_alike(self) -> bool:
        """One rank may be a batch ahead, if each takes every other."""
        own = self._loaded[self._watcher.loaders.main]
        first, *others = map(set, self._watcher.group.gather(own, list[str]))
        return any(first and 2 * len(first & other) >= len(first) for other in others)

    def fault(self, *, is_sliced: bool) -> Finding | None:
        loader = self._watcher.loaders.main
        ranks = self._same_batches(self._passed)
        if self.has_one_input() and not self._same_batches(self._losses):
            if not self._watcher.group.largest(bool(self._loaded[loader])):
                return _ONE_INPUT
            ranks = None  # its batches go to the loss
        # A script that slices its loader's batches may load the same ones on every rank.
        if not is_sliced:
            ranks = ranks or self._same_batches(self._loaded[loader])
        if not ranks:
            return None
        template = "ranks {first} and {rank} train on the same batches. " + how_to_split(loader)
        fault = Finding.wrong("samples repeat", template, first=ranks[0], rank=ranks[1])
        return fault.at(loader.line if loader else None)

    def _same_batches(self, own_digests: list[str]) -> tuple[int, int] | None:
        by_rank = self._watcher.group.gather(own_digests, list[str])
        for rank, digests in enumerate(by_rank):
            first = by_rank.index(digests)
            if digests and first < rank:
                return first, rank
        return None


def how_to_split(loader: Loader | None) -> str:
    if loader is None:
        return "Give each rank its own samples, or its own seed to draw them with."
    if loader.is_stream:
        return "An iterable data set takes no sampler: split the stream by rank."
    if getattr(loader.sampler, "num_replicas", None):
        return "Give the sampler this process's global rank, and the world size."
    return "Give the DataLoader a DistributedSampler."


def _digests(batch: Any) -> list[str]:
    tensors = list(every_tensor(batch))
    return [digest_of(tensors).hex()] if tensors else []
