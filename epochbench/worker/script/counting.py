"""Counts the samples, tokens and loss of a script's steps. Nothing here waits for the device."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from epochbench.errors import InputError
from epochbench.worker.data.batches import every_tensor
from epochbench.worker.script.events import Fetch, ScriptListener
from epochbench.worker.script.loaders import Loader
from epochbench.worker.script.watcher import Watcher

_READ_AHEAD = 1.1  # a loader that is a batch ahead moves a few samples across a window's ends


@dataclass
class Tally:
    rows: int = 0  # along the batch dimension of the first tensor
    # Of a loader: the data set's samples. Of a model: the rows of all its calls together.
    count: int = 0
    tokens: list[Any] = field(default_factory=list)

    def add(self, other: "Tally") -> None:
        self.rows += other.rows
        self.count += other.count
        self.tokens += other.tokens


@dataclass
class Step:
    loaded: Tally = field(default_factory=Tally)
    passed: Tally = field(default_factory=Tally)  # through the model, and then backward
    losses: list[Tensor] = field(default_factory=list)


class Totals(NamedTuple):
    """Over all ranks."""

    samples: Tensor  # of each step
    tokens: int | None
    trained_share: float = 1  # of the loaded samples. Less if it slices or skips batches


class Counter(ScriptListener):
    """A batch's samples are counted as it is collated, so they need not be its rows.

    A script may slice its loader's batches, or have no loader. So its models' rows are counted too.
    """

    def __init__(self, watcher: Watcher) -> None:
        self.steps = [Step()]
        self._watcher = watcher
        self._unused: dict[Loader, Tally] = {}
        self._pass = Tally()
        self._losses: list[Tensor] = []
        self._predicts_tokens: dict[nn.Module, bool] = {}

    def loader_gave(self, fetch: Fetch) -> None:
        loader = fetch.loader
        rows = loader.samples_in(_shape(fetch.batch))
        may_train = loader.trains or not self._watcher.loaders.main
        tokens = count_tokens([fetch.batch]) if may_train else []
        self._unused.setdefault(loader, Tally()).add(Tally(rows, fetch.size or rows, tokens))

    def before_forward(self, model: nn.Module, inputs: Any) -> None:
        shape = _shape(inputs) if torch.is_grad_enabled() else ()
        if not shape:
            return
        loader = self._watcher.loaders.main
        dimension = int(self._watcher.is_time_first and len(shape) > 1)
        rows = loader.samples_in(shape) if loader else shape[dimension]
        if model in self._watcher.models:  # and not the module inside a wrapper
            self._pass.count += rows
        if rows > self._pass.rows:
            arguments, keywords = inputs
            tokens = count_tokens([keywords, *arguments]) or self._count_ids(model, arguments)
            self._pass.rows, self._pass.tokens = rows, tokens

    def _count_ids(self, model: nn.Module, arguments: tuple[Any, ...]) -> list[Any]:
        """Of a language model that is called with a plain tensor of token ids."""
        if model not in self._predicts_tokens:
            self._predicts_tokens[model] = _predicts_tokens(model)
        ids = arguments[0] if arguments else None
        is_ids = isinstance(ids, Tensor) and ids.ndim == 2 and ids.dtype == torch.int64
        return [arguments[0].numel()] if is_ids and self._predicts_tokens[model] else []

    def before_backward(self, loss: Tensor) -> None:
        step, loader = self.steps[-1], self._watcher.loaders.main
        if loader in self._unused:
            step.loaded.add(self._unused[loader])
        self._pass.count = max(self._pass.count, self._pass.rows)
        step.passed.add(self._pass)
        self._unused, self._pass = {}, Tally()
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

    def fullness(self, step: slice, usual: slice) -> float:
        """The size of one step beside the usual, as the last of an epoch may be smaller."""
        (own,) = self.steps[step]
        is_loaded = bool(own.loaded.count) and own.loaded.count != own.loaded.rows
        sizes = [s.loaded.count if is_loaded else s.passed.rows for s in (own, *self.steps[usual])]
        return sizes[0] / (statistics.median_high(sizes[1:]) or 1) or 1

    def totals(self, steps: slice, *, ranks_load_alike: bool, has_one_input: bool) -> Totals:
        table = [
            [(t.rows, t.count, sum(map(int, t.tokens))) for t in (step.loaded, step.passed)]
            for step in self.steps[steps]
        ]
        loaded, passed = self._watcher.group.sum(torch.tensor(table)).permute(1, 2, 0)
        loaded_rows, samples, loaded_tokens = loaded.sum(dim=1).tolist()
        passed_rows, rows_of_all_calls, passed_tokens = passed.sum(dim=1).tolist()
        if not (samples or passed_rows):
            raise InputError(
                f"{self._watcher.case.model.path.name} has no batch that can be seen, so its "
                "samples cannot be counted. Read them through a DataLoader."
            )
        if samples and has_one_input and not ranks_load_alike:  # such as a whole graph
            return Totals(loaded[1], loaded_tokens or None)
        rows_are_samples = loaded_rows == samples
        if ranks_load_alike:
            is_sliced = 0 < _READ_AHEAD * passed_rows < loaded_rows
        else:
            is_sliced = rows_are_samples and 0 < _READ_AHEAD * rows_of_all_calls < loaded_rows
        is_close = 1 / _READ_AHEAD <= passed_rows / max(1, samples) <= _READ_AHEAD
        if is_sliced:
            tokens = passed_tokens or loaded_tokens * passed_rows // loaded_rows
            return Totals(
                passed[0] * samples // loaded_rows, tokens or None, passed_rows / loaded_rows
            )
        if not samples or (rows_are_samples and is_close):
            tokens = passed_tokens or loaded_tokens * passed_rows // max(1, samples)
            return Totals(passed[0], tokens or None)
        return Totals(loaded[1], loaded_tokens or passed_tokens or None)


def _predicts_tokens(model: nn.Module) -> bool:
    """Whether its last linear layer has one output for each entry of an embedding."""
    outputs = [part.out_features for part in model.modules() if isinstance(part, nn.Linear)]
    entries = {part.num_embeddings for part in model.modules() if isinstance(part, nn.Embedding)}
    return bool(outputs) and outputs[-1] in entries


def _shape(batch: Any) -> tuple[int, ...]:
    return next((tuple(tensor.shape) for tensor in every_tensor(batch) if tensor.ndim), ())


def count_tokens(candidates: list[Any]) -> list[Any]:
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
