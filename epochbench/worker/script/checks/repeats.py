"""Counts how many of each step's samples are new, by what the models are given.

This sees what a sampler cannot tell: an epoch that is cut short, or a script with no DataLoader.
"""

from typing import Any

import torch
from torch import Tensor, nn

from epochbench.files import MIB
from epochbench.results.findings import Finding
from epochbench.results.script import Coverage, StepSamples
from epochbench.worker.data.batches import digest_of, every_tensor
from epochbench.worker.events import Listener
from epochbench.worker.script.events import is_data
from epochbench.worker.script.loaders import Loader
from epochbench.worker.script.watcher import Watcher

# It listens in the timed steps too, where it may only copy a few small tensors.
_MOST_BYTES = 2 * MIB
_MOST_ROWS = 2**13


class Repeats(Listener):
    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._steps: list[list[list[Tensor]]] = []
        self._passes: list[list[Tensor]] = []  # of this step
        self._inputs: list[Tensor] = []  # of this pass
        self._bytes = self._rows = 0

    @property
    def _is_full(self) -> bool:
        return self._bytes > _MOST_BYTES or self._rows > _MOST_ROWS

    def before_forward(self, model: nn.Module, inputs: Any) -> None:
        if self._is_full or not torch.is_grad_enabled():
            return
        for tensor in filter(is_data, every_tensor(inputs)):
            self._bytes += tensor.nbytes
            if not self._is_full:
                self._inputs.append(tensor.clone())

    def before_backward(self, loss: Tensor) -> None:
        if self._inputs:
            self._rows += len(self._inputs[0])
            self._passes.append(self._inputs)
            self._inputs = []

    def after_step(self) -> None:
        if self._passes and not self._is_full:
            self._steps.append(self._passes)
        self._passes = []

    def count(self) -> list[StepSamples]:
        """From the second step on, over all ranks. All ranks call this together."""
        own = [[row for inputs in step for row in _rows_of(inputs)] for step in self._steps]
        by_rank = self._watcher.group.gather(own, list[list[str]])
        seen: set[str] = set()
        counts = []
        for step in zip(*by_rank, strict=False):
            rows = [row for of_rank in step for row in of_rank]
            counts.append(StepSamples(read=len(rows), new=len(set(rows) - seen)))
            seen.update(rows)
        return counts


def one_batch_only(
    steps: tuple[StepSamples, ...], epoch: list[Coverage], loader: Loader | None
) -> Finding | None:
    if not (loader and epoch and len(steps) > 2) or any(step.new for step in steps[1:]):
        return None
    is_read_on = loader.fetched > len(loader.sampler_epochs) + 1  # its batches go elsewhere then
    if is_read_on or epoch[0].distinct < 2 * steps[0].read:
        return None
    return Finding.not_verified(
        "one batch",
        "it trains on the same batch in every step, although its loader has {samples:,} samples. "
        "Take each step's batch from the loader",
        samples=epoch[0].distinct,
    ).at(loader.line)


def _rows_of(inputs: list[Tensor]) -> list[str]:
    """Two rows count as the same only if they agree in every input that has such rows."""
    columns = [tensor.cpu() for tensor in inputs if len(tensor) == len(inputs[0])]
    return [digest_of(row).hex() for row in zip(*columns, strict=True)]
