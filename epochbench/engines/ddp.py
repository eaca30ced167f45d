"""DistributedDataParallel: a whole model on each rank, and gradients averaged during backward."""

from contextlib import AbstractContextManager, nullcontext

from lightning.fabric.strategies import DDPStrategy

from epochbench.engines import hazards, setup_code
from epochbench.engines.footprint import Footprint, Parts, Phase
from epochbench.engines.objective import Objective
from epochbench.engines.strategy import Strategy
from epochbench.plan.traffic import ALL_REDUCE, Traffic


class _DDPFootprint(Footprint):
    def adjust(self, phase: Phase, parts: Parts) -> Parts:
        """The buckets are a second copy of the gradients."""
        return parts | {"buffers": parts["buffers"] + self.size.gradient_bytes}

    def traffic(self) -> Traffic:
        return ALL_REDUCE


class DDP(Strategy):
    footprint = _DDPFootprint

    def fabric_strategy(self) -> DDPStrategy:
        return DDPStrategy(find_unused_parameters=self.workload.find_unused_parameters)

    def needs_like_passes(self) -> bool:
        return not self.workload.find_unused_parameters

    def obstacle(self, use: hazards.WeightUse, objective: Objective) -> str | None:
        if self.workload.find_unused_parameters or not use.unused:
            return None
        return hazards.missing_setting(use.uneven or use.unused, is_uneven=bool(use.uneven))

    def micro_step(self, *, last: bool) -> AbstractContextManager[object]:
        return nullcontext() if last else self.fabric.no_backward_sync(self.model)

    def setup_code(self) -> str | None:
        name = "ddp_find_unused_parameters_true" if self.workload.find_unused_parameters else "ddp"
        return setup_code.fabric(self, f'"{name}"', skips_sync=True)
