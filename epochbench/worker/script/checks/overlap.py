"""Finds ranks that read the same samples."""

from collections import defaultdict
from typing import Any

import torch
from torch import nn
from torch.utils.data import IterableDataset

from epochbench.accelerator import host_random
from epochbench.results.findings import Finding
from epochbench.worker.data.batches import digest_of, every_tensor
from epochbench.worker.group import Group
from epochbench.worker.script.events import Loader, ScriptListener

_ADVICE = "Give the DataLoader a DistributedSampler."
_SAMPLES_COMPARED = 4


class Overlap(ScriptListener):
    """Listens on untimed steps."""

    def __init__(self) -> None:
        self._loaded: defaultdict[Loader | None, list[str]] = defaultdict(list)
        self._passed: list[str] = []

    def loader_gave(self, loader: Loader, batch: Any) -> None:
        self._loaded[loader] += _digests(batch)

    def before_forward(self, model: nn.Module, inputs: Any) -> None:
        if torch.is_grad_enabled():
            self._passed += _digests(inputs)

    def fault(self, group: Group, loader: Loader | None, *, is_sliced: bool) -> Finding | None:
        """Ask this last of the script's data, as it reseeds the generators."""
        # A script that slices its loader's batches may load the same ones on every rank.
        fault = _same_batches(group, self._passed)
        if not is_sliced:
            fault = fault or _same_batches(group, self._loaded[loader])
            fault = fault or _whole_data_set(group, loader)
        return fault and fault.at(loader.line if loader else None)


def _same_batches(group: Group, own_digests: list[str]) -> Finding | None:
    by_rank = group.gather(own_digests, list[str])
    for rank, digests in enumerate(by_rank):
        first = by_rank.index(digests)
        if digests and first < rank:
            template = "ranks {first} and {rank} train on the same batches. " + _ADVICE
            return Finding.wrong("samples repeat", template, first=first, rank=rank)
    return None


def _whole_data_set(group: Group, loader: Loader | None) -> Finding | None:
    passes = group.gather(_one_pass(loader), tuple[list[str], int] | None)
    first = passes[0]
    if first and first[0] and passes.count(first) > 1:
        template = "each rank reads the whole data set, in an order of its own. " + _ADVICE
        return Finding.wrong("samples repeat", template)
    return None


def _digests(batch: Any) -> list[str]:
    tensors = list(every_tensor(batch))
    return [digest_of(tensors).hex()] if tensors else []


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
