"""Sees a pass decide something between two blocks, as LayerDrop and an early exit do.

The ranks may then call different blocks, however seldom, or only once the model has learnt.
"""

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from epochbench.engines.hazards import named_blocks
from epochbench.engines.objective import Objective
from epochbench.plan.hazard import Hazard

_GIVE_A_VALUE = {
    Tensor.__bool__, Tensor.__float__, Tensor.__index__, Tensor.__int__, Tensor.item, Tensor.numpy,
    Tensor.tolist, Tensor.equal, torch.equal, Tensor.allclose, torch.allclose,
}  # fmt: skip
_COMPARE = {Tensor.lt, Tensor.__lt__, Tensor.ge, Tensor.__ge__}


class Decisions(TorchFunctionMode):
    """A decision is a tensor's value read into Python, or a random number drawn there."""

    def __init__(self, model: Objective) -> None:
        super().__init__()
        self.hazards: list[Hazard] = []
        self._blocks = named_blocks(model)
        self._last_block: str | None = None
        self._has_read = False
        self._generators: object = None
        self._draw: Tensor | None = None
        self._certain: Tensor | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as hooks, self:
            for name, block in self._blocks.items():
                if not isinstance(block, torch.jit.ScriptModule):
                    before, after = partial(self._before, name), partial(self._after, name)
                    hooks.enter_context(block.register_forward_pre_hook(before, prepend=True))
                    hooks.enter_context(block.register_forward_hook(after))
            yield

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is torch.rand:
            self._draw = result
        elif func in _COMPARE and args[0] is self._draw and _is_zero(args[1]):
            self._certain = result  # as transformers' models draw with LayerDrop off
        elif func in _GIVE_A_VALUE and args[0] is not self._certain:
            self._has_read = True
        return result

    def _after(self, name: str, *_: object) -> None:
        self._last_block, self._has_read, self._generators = name, False, _generators()

    def _before(self, name: str, *_: object) -> None:
        # Before the first block of a list, models look at their inputs, such as a mask.
        holder = name.rpartition(".")[0]
        follows_a_neighbour = self._last_block and self._last_block.rpartition(".")[0] == holder
        if follows_a_neighbour and (self._has_read or _generators() != self._generators):
            scope = holder.rpartition(".")[0]
            self.hazards.append(Hazard(kind="may vary", module=name, scope=scope))
        self._last_block = None


def _is_zero(value: object) -> bool:
    return isinstance(value, int | float) and value == 0


def _generators() -> object:
    _, keys, *rest = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), rest
