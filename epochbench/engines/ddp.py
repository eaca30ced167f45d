"""DistributedDataParallel: a whole model on each rank, and gradients averaged during backward."""

from contextlib import AbstractContextManager, nullcontext

from lightning.fabric.strategies import DDPStrategy

from epochbench.engines import hazards, setup_code
from epochbench.engines.footprint import Footprint, Parts
from epochbench.engines.objective import Objective
from epochbench.engines.strategy import Strategy
from epochbench.engines.trace import Moments
from epochbench.plan.choice import ddp_bucket_mib
from epochbench.plan.speed import Transfer
from epochbench.plan.traffic import ALL_REDUCE


class DDPFootprint(Footprint):
    def in_passes(self, moments: Moments) -> Parts:
        return self._with_buckets(super().in_passes(moments))

    def in_update(self) -> Parts:
        return self._with_buckets(super().in_update())

    def transfers(self, moments: Moments) -> list[Transfer]:
        return [self.ring(self.step_bytes(ALL_REDUCE), self.case.ranks)]

    def _with_buckets(self, parts: Parts) -> Parts:
        """They are a second copy of the gradients."""
        return parts | {"buffers": parts["buffers"] + self.weights.trained_bytes}


class DDP(Strategy):
    footprint = DDPFootprint

    def fabric_strategy(self) -> DDPStrategy:
        return DDPStrategy(
            find_unused_parameters=self.workload.find_unused_parameters,
            bucket_cap_mb=ddp_bucket_mib(self.case.bucket_scale),
        )

    def needs_like_passes(self) -> bool:
        return not self.workload.find_unused_parameters

    def obstacle(self, use: hazards.WeightUse, objective: Objective) -> str | None:
        if self.workload.find_unused_parameters or not use.unused:
            return None
        return hazards.missing_setting(use.uneven or use.unused, is_uneven=bool(use.uneven))

    def micro_step(self, *, last: bool) -> AbstractContextManager[object]:
        return nullcontext() if last else self.fabric.no_backward_sync(self.model)

    def setup_code(self) -> str | None:
        bucket_mib = ddp_bucket_mib(self.case.bucket_scale)
        if bucket_mib:
            finds = self.workload.find_unused_parameters
            strategy = f"DDPStrategy(bucket_cap_mb={bucket_mib}, find_unused_parameters={finds})"
            imports = ["from lightning.fabric.strategies import DDPStrategy"]
            return setup_code.fabric(self, strategy, imports=imports, skips_sync=True)
        name = "ddp_find_unused_parameters_true" if self.workload.find_unused_parameters else "ddp"
        return setup_code.fabric(self, f'"{name}"', skips_sync=True)
