"""DistributedDataParallel: a whole model on each rank, and gradients averaged during backward."""

from contextlib import AbstractContextManager, nullcontext

from lightning.fabric.strategies import DDPStrategy

from epochbench.engines import setup_code
from epochbench.engines.strategy import Strategy


class DDP(Strategy):
    def fabric_strategy(self) -> DDPStrategy:
        return DDPStrategy(find_unused_parameters=self.workload.find_unused_parameters)

    def micro_step(self, *, last: bool) -> AbstractContextManager[object]:
        return nullcontext() if last else self.fabric.no_backward_sync(self.model)

    def setup_code(self) -> str:
        unused = "_find_unused_parameters_true" * self.workload.find_unused_parameters
        return setup_code.fabric(self, f'"ddp{unused}"', skips_sync=True)
