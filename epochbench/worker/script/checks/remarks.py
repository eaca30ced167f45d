"""Finds habits of a script that are not wrong, but cost it time or quality."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from itertools import islice
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils.data import DistributedSampler

from epochbench.results.findings import SourceLine, prefix
from epochbench.worker.script.events import script_line
from epochbench.worker.script.loaders import Loader
from epochbench.worker.script.watcher import Watcher
from epochbench.worker.split import stacks
from epochbench.worker.split.operators import WAITING


def debugging_remarks() -> Iterator[str]:
    """Its cost is spread over every line of both passes, so no line would be named."""
    if torch.is_anomaly_enabled():
        yield (
            "autograd's anomaly detection is on, which slows both passes. Remove "
            "set_detect_anomaly(True)"
        )


class Shuffling:
    """Whether the training loader's DistributedSampler is told of each epoch."""

    def __init__(self) -> None:
        self._told: set[int] = set()
        set_epoch = DistributedSampler.set_epoch

        def telling(sampler: DistributedSampler[Any], epoch: int) -> None:
            self._told.add(id(sampler))
            set_epoch(sampler, epoch)

        DistributedSampler.set_epoch = telling  # type: ignore[method-assign, assignment]

    def remarks(self, loader: Loader | None) -> Iterator[str]:
        sampler = loader.sampler if loader else None
        if loader and isinstance(sampler, DistributedSampler) and sampler.shuffle:
            epochs = loader.sampler_epochs
            is_stuck = len(epochs) > 2 and len(set(epochs)) == 1
            if is_stuck or not (id(sampler) in self._told or sampler.epoch):
                yield (
                    f"{prefix(loader.line)}the DistributedSampler's set_epoch is not called for "
                    "each epoch, so all have one order. Call sampler.set_epoch(epoch) before "
                    "this loop"
                )


class Waits:
    """The script's own lines that bring a value from the device to the host."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._steps: defaultdict[SourceLine | None, set[int]] = defaultdict(set)

    @contextmanager
    def steps(self) -> Iterator[None]:
        """Only after the timed steps, as compiled code would be compiled again."""
        first = self._watcher.steps
        waiting = *((Tensor, name) for name in WAITING), *self._watcher.accelerator.waiting_calls
        with ExitStack() as patches:
            for owner, name in waiting:
                patches.enter_context(patch.object(owner, name, self._noting(getattr(owner, name))))
            yield
        self._watched = self._watcher.steps - first

    def remarks(self) -> Iterator[str]:
        waits = "waits for the" if self._watcher.accelerator.has_streams else "would wait for a"
        for line, steps in self._steps.items():
            if len(steps) == self._watched:
                yield (
                    f"{prefix(line)}this line {waits} GPU in every step. Run it every few "
                    "steps instead"
                )

    def _noting(self, call: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(call)
        def noting(*args: Any, **kwargs: Any) -> Any:
            device = self._watcher.accelerator.device
            is_on_device = not (args and isinstance(args[0], Tensor)) or args[0].device == device
            if is_on_device and _is_called_by_user():
                self._steps[script_line()].add(self._watcher.steps)
            return call(*args, **kwargs)

        return noting


def _is_called_by_user() -> bool:
    """No variable may hold its own frame. That cycle would keep torch's guards in force."""
    return any(map(stacks.line_of, islice(stacks.frames(inspect.currentframe()), 2, 3)))
