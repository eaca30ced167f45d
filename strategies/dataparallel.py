"""nn.DataParallel: one process, with a thread for each of a node's GPUs."""

from collections.abc import Mapping
from typing import Any

from lightning.fabric.strategies import DataParallelStrategy
from torch import Tensor

from epochbench.engines import setup_code
from epochbench.engines.strategy import Strategy
from epochbench.plan.case import Case


class DataParallel(Strategy):
    one_process = True

    @classmethod
    def skip_reason(cls, case: Case) -> str | None:
        if case.device == "cpu":  # where Fabric would run DDP in its place
            return "DataParallel needs GPUs: it divides a batch among the GPUs of one process"
        if case.compile and case.topology.devices > 1:
            return "dataparallel copies the model at every step, which torch.compile cannot follow"
        return None

    def fabric_strategy(self) -> DataParallelStrategy:
        return DataParallelStrategy()

    def forward(self, batch: Any) -> Tensor:
        # It can divide a dict but no other mapping, and returns one loss for each GPU.
        return super().forward(dict(batch) if isinstance(batch, Mapping) else batch).mean()

    def setup_code(self) -> str:
        return setup_code.fabric(self, '"dp"')


strategy = DataParallel
