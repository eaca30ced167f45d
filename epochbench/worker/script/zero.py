"""An update by a script's DeepSpeed engine."""

from collections.abc import Iterator
from typing import Any

from deepspeed.utils import safe_get_full_grad
from torch import Tensor, nn

from epochbench.worker.script.events import Update


class ZeroUpdate(Update):
    is_resident = False
    keeps_gradients = False

    def __init__(self, engine: Any) -> None:
        super().__init__(engine.optimizer)
        self._engine = engine

    @property
    def held(self) -> list[nn.Parameter]:
        return [weight for weight in self._engine.module.parameters() if weight.requires_grad]

    @property
    def clip_norm(self) -> float:
        return float(self._engine.gradient_clipping())

    @property
    def loss_scale(self) -> float:
        return float(getattr(self.optimizer, "loss_scale", getattr(self.optimizer, "cur_scale", 1)))

    @property
    def overflow(self) -> Tensor | bool:
        """Known only after the update."""
        return getattr(self.optimizer, "overflow", False)

    def shape_of(self, weight: Tensor) -> tuple[int, ...]:
        return tuple(getattr(weight, "ds_shape", weight.shape))

    def gradients(self) -> Iterator[tuple[nn.Parameter, Tensor | None]]:
        """Before the engine clips them."""
        for weight in self.weights:
            gradient = safe_get_full_grad(weight)
            yield weight, None if gradient is None else gradient / self.loss_scale
