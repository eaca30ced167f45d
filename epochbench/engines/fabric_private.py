"""Our use of Lightning Fabric's private parts. Tested from lightning 2.6."""

from functools import cache
from typing import Any

from lightning.fabric import Fabric
from lightning.fabric.plugins import DeepSpeedPrecision, Precision
from lightning.fabric.strategies import DeepSpeedStrategy, ParallelStrategy, Strategy
from lightning.fabric.utilities import registry


def find_callback_factories() -> None:
    """Once, where each new Fabric would search the installed packages for them."""
    module: Any = registry
    module.entry_points = cache(module.entry_points)
    module.entry_points(group="lightning.fabric.callbacks_factory")


def without_wrapper(model: Any) -> Any:
    """Fabric's own wrapper has no precision to apply here, and would add 1% to a short step."""
    return getattr(model, "_forward_module", model)


def adds_to_backward(fabric: Fabric) -> bool:
    """Whether `fabric.backward(loss)` does more than `loss.backward()`."""
    strategy, precision = fabric.strategy, fabric.strategy.precision
    methods = [(strategy, Strategy, "backward"), (fabric, Fabric, "backward")]
    methods += [(precision, Precision, f"{when}backward") for when in ("pre_", "", "post_")]
    return any(
        getattr(getattr(owner, name), "__func__", None) is not getattr(base, name)
        for owner, base, name in methods
    )


class KeepingWeightTypes(DeepSpeedPrecision):
    """Fabric's plugin would cast every weight to fp32, which no other engine does."""

    def convert_module(self, module: Any) -> Any:
        return module


class DeepSpeedOnAnyDevice(DeepSpeedStrategy):
    """Fabric's strategy requires CUDA, and GPUs numbered from 0. This one does not."""

    def setup_environment(self) -> None:
        import deepspeed  # here, as the other engines must work without it

        ParallelStrategy.setup_environment(self)
        deepspeed.init_distributed(self._get_process_group_backend(), auto_mpi_discovery=False)

    def _initialize_engine(
        self, model: Any, optimizer: Any = None, scheduler: Any = None
    ) -> tuple[Any, Any, Any]:
        import deepspeed

        engine, optimizer, _, scheduler = deepspeed.initialize(
            config=self.config, model=model, optimizer=optimizer, dist_init_required=False
        )
        return engine, optimizer, scheduler
