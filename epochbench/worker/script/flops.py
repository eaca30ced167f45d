"""Counts the floating-point operations of one of a script's steps, as for a workload."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils.flop_counter import flop_registry, shape_wrapper

from epochbench.accelerator.torch_private import TorchDispatchMode
from epochbench.worker.script.events import Fetch, ScriptListener
from epochbench.worker.script.watcher import Watcher
from epochbench.worker.telemetry.flops import UNCOUNTED_BY_TORCH

_FORMULAS = flop_registry | {op: shape_wrapper(count) for op, count in UNCOUNTED_BY_TORCH.items()}


class FlopCounter(TorchDispatchMode, ScriptListener):
    """torch's own counter hooks every module, which not every engine survives."""

    supports_higher_order_operators = True

    def __init__(self, watcher: Watcher) -> None:
        super().__init__()
        self.total = 0
        self._watcher = watcher

    @contextmanager
    def step(self) -> Iterator[None]:
        # Until it takes a batch or calls its model, the script may be evaluating.
        self._is_training = not self._watcher.loaders.main
        with torch.compiler.set_stance("force_eager"), self._watcher.listening(self), self:
            yield

    def loader_gave(self, fetch: Fetch) -> None:
        self._is_training = fetch.loader.trains

    def before_forward(self, model: nn.Module, inputs: Any) -> None:
        self._is_training = torch.is_grad_enabled()

    def after_backward(self) -> None:
        self._is_training = False  # an optimizer's matrix products are not the model's

    def backward_starts_at(self, root: torch.Tensor) -> None:
        self._is_training = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        formula = _FORMULAS.get(getattr(func, "overloadpacket", func))
        # Recomputed activations are work that the model does not need.
        is_recomputed = self._watcher.in_backward and torch.is_grad_enabled()
        if formula and self._is_training and not is_recomputed:
            self.total += formula(*args, **(kwargs or {}), out_val=result)
        return result
