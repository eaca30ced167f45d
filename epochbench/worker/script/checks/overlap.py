"""Finds ranks that read the same samples."""

from collections import defaultdict
from typing import Any

import torch
from torch import nn
from torch.utils.data import IterableDataset

from epochbench.accelerator import host_random
from epochbench.worker.data.batches import digest_of, every_tensor
from epochbench.worker.group import Group
from epochbench.worker.script.events import Listener, Loader

_ADVICE = "Give the DataLoader a DistributedSampler."
_SAMPLES_COMPARED = 4


class Overlap(Listener):
    """Listens on untimed steps."""

    def __init__(self) -> None:
        self._loaded: defaultdict[Loader | None, list[str]] = defaultdict(list)
        self._passed: list[str] = []

    def batch(self, loader: Loader, batch: Any) -> None:
        self._loaded[loader] += _digests(batch)

    def forward(self, model: nn.Module, inputs: tuple[Any, Any]) -> None:
        if torch.is_grad_enabled():
            self._passed += _digests(inputs)

    def fault(self, group: Group, loader: Loader | None, *, is_sliced: bool) -> str | None:
        """The last thing that is asked of the script's data, as it reseeds the generators."""
        line = loader.line if loader else ""
        for own in [self._passed, *[self._loaded[loader]] * (not is_sliced)]:
            seen = group.gather(own, list[str])
            for rank, digests in enumerate(seen):
                if digests and (first := seen.index(digests)) < rank:
                    return f"{line}ranks {first} and {rank} train on the same batches. {_ADVICE}"
        own_pass = None if is_sliced else _one_pass(loader)
        passes = group.gather(own_pass, tuple[list[str], int] | None)
        if (found := passes[0]) and found[0] and passes.count(found) > 1:
            return f"{line}each rank reads the whole data set, in an order of its own. {_ADVICE}"
        return None


def _digests(batch: Any) -> list[str]:
    return [digest_of(tensors).hex()] if (tensors := list(every_tensor(batch))) else []


def _one_pass(loader: Loader | None) -> tuple[list[str], int] | None:
    """Some of the data set's samples and its size, if one pass of this rank takes them all."""
    source: Any = loader and loader.source()
    if not loader or source is None or isinstance(source.dataset, IterableDataset):
        return None
    try:
        size, batch_size = len(source.dataset), source.batch_sampler.batch_size
        taken = len(source) * batch_size
    except (AttributeError, TypeError):  # it has no length, or batches of its own making
        return None
    if taken <= max(size - batch_size, batch_size) or getattr(loader.sampler, "replacement", False):
        return None
    digests = []
    for index in range(0, size, max(1, size // _SAMPLES_COMPARED)):
        host_random.seed(index)  # for the same augmentation on each rank
        digests += _digests(source.collate_fn([source.dataset[index]]))
    return digests, size
