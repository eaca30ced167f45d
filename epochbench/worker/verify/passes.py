"""Watches the objective's forward and backward passes, under whatever an engine wraps it in."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from epochbench.engines.objective import Objective

# What torch.compile and checkpointing put into a parameter's name.
_WRAPPERS = "_orig_mod.", "_checkpoint_wrapped_module."


def plain_name(name: str) -> str:
    """As the workload's own model has it."""
    for wrapper in _WRAPPERS:
        name = name.replace(wrapper, "")
    return name.removeprefix("network.")


class Observer:
    """Under DataParallel, each device's thread calls these with its own copy of the objective."""

    def before_forward(self, objective: Objective, batch: Any) -> None: ...

    def after_forward(self, batch: Any, loss: Tensor) -> None: ...

    def after_gathering(self) -> None:
        """FSDP has gathered some weights, into other parameters than the optimizer's."""


class Passes:
    """Its hooks stay for the whole run, as compiled code would miss later ones."""

    def __init__(self, objective: Objective) -> None:
        self.observers: list[Observer] = []
        objective.register_forward_pre_hook(
            self._hook(lambda observer, module, inputs: observer.before_forward(module, inputs[0]))
        )
        objective.register_forward_hook(
            self._hook(lambda observer, _, inputs, loss: observer.after_forward(inputs[0], loss))
        )

    def follow_sharding(self, objective: Objective) -> None:
        hook = self._hook(lambda observer, *_: observer.after_gathering())
        for module in objective.modules():
            if isinstance(module, FSDPModule):
                module.register_forward_pre_hook(hook)

    @contextmanager
    def observed_by(self, observer: Observer) -> Iterator[None]:
        self.observers.insert(0, observer)
        yield
        self.observers.remove(observer)

    def _hook(self, tell: Callable[..., None]) -> Any:
        def hook(*arguments: Any) -> None:
            for observer in self.observers:
                tell(observer, *arguments)

        return torch.compiler.disable(hook)
