"""What tensor parallelism keeps on a device, and what it sends."""

from epochbench.engines.footprint import Footprint
from epochbench.engines.fsdp_footprint import FSDPFootprint
from epochbench.engines.trace import Moments, Trace
from epochbench.plan.speed import Transfer


class TensorParallelFootprint(Footprint):
    axes = frozenset({"tp_size"})

    def own_part(self, trace: Trace) -> Trace:
        return trace.split(self.case.tp_size)

    def transfers(self, moments: Moments) -> list[Transfer]:
        step_bytes = 2 * self.case.grad_accum * moments.reduced_bytes.sum()
        # The next layer needs each sum, so no computing hides these.
        sums = self.ring(step_bytes, self.case.tp_size).model_copy(update={"overlaps": False})
        return [sums, *super().transfers(moments)]


class ShardedTensorParallelFootprint(TensorParallelFootprint, FSDPFootprint):
    pass
