"""Runs the whole batch at 1x1 with what each rank had to itself: its draws and its batch norm."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn import functional

from epochbench.accelerator.torch_private import TorchDispatchMode
from epochbench.worker.script.draws import Draws
from epochbench.worker.script.watcher import Watcher


class AsRanks(TorchDispatchMode):
    """It splits a tensor's first dimension among the ranks, in proportion to their samples."""

    supports_higher_order_operators = True

    def __init__(self, watcher: Watcher) -> None:
        super().__init__()
        self.draws: list[Draws] = []  # each rank's
        self.is_exact = True
        self.has_split = False  # so the order of the rows matters
        self._sizes: list[int] = []
        self._watcher = watcher

    def begin_pass(self, sizes: list[int], draws: list[Draws]) -> None:
        self._sizes, self.draws = sizes, draws
        self.is_exact, self.has_split = True, False

    @contextmanager
    def running(self, *, splits_draws: bool, splits_batch_norm: bool) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            if splits_batch_norm:
                self._batch_norm = functional.batch_norm
                stack.enter_context(patch.object(functional, "batch_norm", self._split_batch_norm))
            if splits_draws:
                stack.enter_context(self)
            yield

    def _lengths(self, rows: int) -> list[int] | None:
        total = sum(self._sizes)
        if not total or not rows or rows % total:
            self.is_exact = False
            return None
        self.has_split = True
        return [size * rows // total for size in self._sizes]

    def _split_batch_norm(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        lengths = self._lengths(len(input)) if training else None
        rest: tuple[Any, ...] = running_mean, running_var, weight, bias, training, *args
        if lengths is None:
            return self._batch_norm(input, *rest, **kwargs)
        return torch.cat([self._batch_norm(part, *rest, **kwargs) for part in input.split(lengths)])

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in getattr(func, "tags", ()):
            return func(*args, **kwargs)
        accelerator = self._watcher.accelerator
        before = Draws.now(accelerator)
        result = func(*args, **kwargs)
        if kwargs.get("generator") is not None:
            self.is_exact = False
        elif not before.is_at(Draws.now(accelerator)):  # attention draws only for its dropout
            before.restore(accelerator)
            self._draw_again(func, args, kwargs, result)
        return result

    def _draw_again(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        """Each rank's rows of the result, from that rank's generators."""
        outputs = result if isinstance(result, tuple) else (result,)
        shape = list(outputs[0].shape)
        has_rows = bool(shape) and all(list(output.shape) == shape for output in outputs)
        has_size = any(a == shape if isinstance(a, list) else _has_rows(a, shape) for a in args)
        lengths = self._lengths(shape[0]) if has_rows and has_size else None
        if lengths is None or self._watcher.in_backward:
            self.is_exact = False
            return
        accelerator, first = self._watcher.accelerator, 0
        outer = Draws.now(accelerator)
        for rank, length in enumerate(lengths):
            self.draws[rank].restore(accelerator)
            parts = func(*(_rows_of(a, shape, first, length) for a in args), **kwargs)
            self.draws[rank] = Draws.now(accelerator)
            parts = parts if isinstance(parts, tuple) else (parts,)
            for output, part in zip(outputs, parts, strict=True):
                output.narrow(0, first, length).copy_(part)
            first += length
        outer.restore(accelerator)


def _has_rows(argument: Any, shape: list[int]) -> bool:
    return isinstance(argument, Tensor) and list(argument.shape[:1]) == shape[:1]


def _rows_of(argument: Any, shape: list[int], first: int, length: int) -> Any:
    if _has_rows(argument, shape):
        return argument.narrow(0, first, length).clone()
    return [length, *shape[1:]] if isinstance(argument, list) and argument == shape else argument
