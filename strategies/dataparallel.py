"""nn.DataParallel: one process, with a thread for each of a node's GPUs."""

from collections.abc import Mapping
from dataclasses import is_dataclass
from typing import Any

from lightning.fabric.strategies import DataParallelStrategy
from torch import Tensor

from epochbench import InputError
from epochbench.accelerator.torch_private import tree_leaves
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
        plain = dict(batch) if isinstance(batch, Mapping) else batch
        if len(self.rank_info.gpus) > 1:
            _require_divisible(plain)
        return super().forward(plain).mean()

    def setup_code(self) -> str:
        return setup_code.fabric(self, '"dp"')


def _require_divisible(batch: Any) -> None:
    """nn.DataParallel would give every GPU the whole of any other object."""
    for part in tree_leaves(batch):
        if not isinstance(part, Tensor) and (hasattr(part, "to") or is_dataclass(part)):
            raise InputError(
                f"dataparallel cannot divide a {type(part).__name__} among the GPUs. Have collate "
                "return tensors in a tuple, list or dict, or use ddp."
            )


strategy = DataParallel
