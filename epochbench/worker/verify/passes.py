"""Watches the objective's forward and backward passes, under whatever an engine wraps it in."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from epochbench.engines.building.blocks import unwrapped
from epochbench.engines.objective import Objective


def plain_name(name: str) -> str:
    """As the workload's own model has it."""
    return unwrapped(name).removeprefix("network").removeprefix(".")


class Observer:
    """Under DataParallel, each device's thread calls these with its own copy of the objective."""

    def before_forward(self, objective: Objective, batch: Any) -> None: ...

    def after_forward(self, batch: Any, loss: Tensor) -> None: ...

    def after_gathering(self) -> None:
        """FSDP has gathered some weights, into other parameters than the optimizer's."""


class Passes:
    """Its hooks stay for the whole run, as compiled code would miss later ones."""

    def __init__(self, objective: Objective) -> None:
        self.loss_scale = 1.0
        self._observers: list[Observer] = []

        # Closures, as a copy of the objective would take a method's whole object along.
        def before(module: Objective, inputs: tuple[Any]) -> None:
            for observer in self._observers:
                observer.before_forward(module, inputs[0])

        def after(_: Objective, inputs: tuple[Any], loss: Tensor) -> Tensor:
            loss = loss if self.loss_scale == 1 else loss * self.loss_scale
            for observer in self._observers:
                observer.after_forward(inputs[0], loss)
            return loss

        objective.register_forward_pre_hook(torch.compiler.disable(before))
        objective.register_forward_hook(torch.compiler.disable(after))

    def follow_sharding(self, objective: Objective) -> None:
        def gathered(*_: object) -> None:
            for observer in self._observers:
                observer.after_gathering()

        for module in objective.modules():
            if isinstance(module, FSDPModule):
                module.register_forward_pre_hook(torch.compiler.disable(gathered))

    @contextmanager
    def observed_by(self, observer: Observer) -> Iterator[None]:
        self._observers.append(observer)
        try:
            yield
        finally:
            self._observers.remove(observer)
