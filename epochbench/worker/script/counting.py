"""Counts the samples, tokens and loss of a script's steps. Nothing here waits for the device."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from epochbench.errors import InputError
from epochbench.worker.data.batches import every_tensor
from epochbench.worker.script.events import Loader, ScriptListener
from epochbench.worker.script.watcher import Watcher

_READ_AHEAD = 1.1  # a loader that is a batch ahead moves a few samples across a window's ends


@dataclass
class Tally:
    samples: int = 0
    tokens: list[Any] = field(default_factory=list)


@dataclass
class Step:
    loaded: Tally = field(default_factory=Tally)
    passed: Tally = field(default_factory=Tally)  # through the model, and then backward
    losses: list[Tensor] = field(default_factory=list)


class Counter(ScriptListener):
    """A script may slice its loader's batches, or pass one through its models several times.

    So both are counted, and the smaller count is the samples that it trained on.
    """

    def __init__(self, watcher: Watcher) -> None:
        self.steps = [Step()]
        self.loader: Loader | None = None  # the one that it trains on
        self._watcher = watcher
        self._last: Loader | None = None
        self._unused: dict[Loader, Tally] = {}
        self._pass = Tally()
        self._losses: list[Tensor] = []

    def loader_gave(self, loader: Loader, batch: Any) -> None:
        self._last, tally = loader, self._unused.setdefault(loader, Tally())
        tally.samples += loader.samples_in(_shape(batch))
        tally.tokens += _tokens([batch]) if loader.trains or not self.loader else []

    def before_forward(self, model: nn.Module, inputs: Any) -> None:
        shape = _shape(inputs) if torch.is_grad_enabled() else ()
        if not shape:
            return
        samples = self.loader.samples_in(shape) if self.loader else shape[0]
        if samples > self._pass.samples:
            arguments, keywords = inputs
            self._pass = Tally(samples, _tokens([keywords, *arguments]))

    def before_backward(self, loss: Tensor) -> None:
        step = self.steps[-1]
        if self._last:
            self.loader, self._last.trains = self._last, True
        loaded = self._unused.get(self.loader, Tally()) if self.loader else Tally()
        for total, part in ((step.loaded, loaded), (step.passed, self._pass)):
            total.samples += part.samples
            total.tokens += part.tokens
        self._unused, self._last, self._pass = {}, None, Tally()
        self._losses.append(loss)

    def before_update(self, optimizer: Optimizer) -> None:
        if optimizer is self._watcher.optimizer:
            scale = self._watcher.first_update.loss_scale
            self.steps[-1].losses = [loss if scale == 1 else loss / scale for loss in self._losses]

    def after_update(self, optimizer: Optimizer) -> None:
        self._losses = []

    def after_step(self) -> None:
        self.steps.append(Step())

    def losses(self, steps: slice) -> Tensor:
        """What this rank back-propagated for the first optimizer, in each step."""
        return torch.tensor(
            [sum(float(x.sum()) for x in step.losses) for step in self.steps[steps]]
        )

    def totals(self, steps: slice) -> tuple[Tensor, int | None, bool]:
        """Over all ranks: each step's samples, the tokens, and whether batches were sliced."""
        rows = [
            [(tally.samples, sum(map(int, tally.tokens))) for tally in (step.loaded, step.passed)]
            for step in self.steps[steps]
        ]
        loaded, passed = self._watcher.group.sum(torch.tensor(rows)).permute(1, 2, 0)
        is_passed = passed[0].any() and not 0 < _READ_AHEAD * loaded[0].sum() < passed[0].sum()
        (samples, tokens), other = (passed, loaded) if is_passed else (loaded, passed)
        if not samples.any():
            raise InputError(
                f"{self._watcher.case.model.path.name} has no batch that can be seen, so its "
                "samples cannot be counted. Read them through a DataLoader."
            )
        count = tokens.sum() or other[1].sum() * samples.sum() // other[0].sum().clamp(min=1)
        return samples, int(count) or None, bool(_READ_AHEAD * samples.sum() < loaded[0].sum())


def _shape(batch: Any) -> tuple[int, ...]:
    return next((tuple(tensor.shape) for tensor in every_tensor(batch) if tensor.ndim), ())


def _tokens(candidates: list[Any]) -> list[Any]:
    """Where a batch has transformers' names for them."""
    for batch in candidates:
        ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
        if isinstance(ids, Tensor):
            labels, mask = batch.get("labels"), batch.get("attention_mask")
            if isinstance(labels, Tensor) and labels.shape == ids.shape:
                return [(labels != -100).sum()]
            has_mask = isinstance(mask, Tensor) and mask.shape == ids.shape
            return [torch.count_nonzero(batch["attention_mask"]) if has_mask else ids.numel()]
    return []
