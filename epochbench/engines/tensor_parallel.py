"""Tensor parallelism: a group of ranks takes the same samples, and each holds part of a layer."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from lightning.fabric.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.experimental import implicit_replication
from torch.distributed.tensor.parallel import parallelize_module
from torch.optim import Optimizer

from epochbench.accelerator.torch_private import whole
from epochbench.engines import setup_code, tp_footprint, tp_plan
from epochbench.engines.building import meta
from epochbench.engines.footprint import Footprint
from epochbench.engines.fsdp import FSDP
from epochbench.engines.objective import Objective
from epochbench.engines.strategy import MakeOptimizer, Strategy
from epochbench.plan.case import Case
from epochbench.plan.layout import Axes
from epochbench.workload import Workload

_IMPORTS = (
    "from lightning.fabric.strategies import ModelParallelStrategy",
    "from torch.distributed.tensor import Replicate",
    "from torch.distributed.tensor.experimental import implicit_replication",
    "from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel",
    "from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module",
)


class TensorParallel(Strategy):
    takes_meta_model = True
    splits_model = True
    footprint: ClassVar[type[Footprint] | None] = tp_footprint.TensorParallelFootprint

    @classmethod
    def axes(cls, case: Case) -> Axes:
        return Axes(tp_size=case.topology.devices)

    @classmethod
    def split_obstacle(cls, case: Case, network: nn.Module, workload: Workload) -> str | None:
        return next(tp_plan.problems(network, workload, cls.axes(case).tp_size), None)

    @classmethod
    def skip_reason(cls, case: Case) -> str | None:
        if case.numerics.scales_loss:
            return "the fp16 loss scaler cannot unscale a model that is only partly split. Use bf16"
        return None

    def fabric_strategy(self) -> ModelParallelStrategy:
        layout = self.case.layout
        return ModelParallelStrategy(
            self._split, data_parallel_size=layout.dp_size, tensor_parallel_size=layout.tp_size
        )

    def wrap(self, objective: Objective, make_optimizer: MakeOptimizer) -> tuple[Any, Optimizer]:
        self._plan = tp_plan.of(objective.network, self.workload)
        return super().wrap(objective, make_optimizer)

    def _split(self, objective: Objective, mesh: DeviceMesh) -> Objective:
        plan = {objective.network.get_submodule(name): self._plan[name] for name in self._plan}
        for module in objective.materialising():
            if module in plan:  # every rank has the same weights, so none need be sent
                style = tp_plan.style_of(plan[module])
                parallelize_module(module, mesh["tensor_parallel"], style, src_data_rank=None)
            self.shard_module(module, mesh["data_parallel"])
        return objective

    def shard_module(self, module: nn.Module, mesh: DeviceMesh) -> None:
        """With one group there is nothing to shard, so unsplit tensors just move to the device."""
        for tensor in meta.own_tensors(module).values():
            if tensor.device != self.device:
                tensor.data = tensor.to(self.device)

    def step(self) -> None:
        with implicit_replication():  # foreach kernels get split and whole weights together
            super().step()

    def clip(self, norm: float) -> None:
        """`clip_grad_norm_` cannot add up the norms of gradients with different placements."""
        by_placements: defaultdict[object, list[Any]] = defaultdict(list)
        for weight in self.objective.trainable():
            if weight.grad is not None:
                by_placements[getattr(weight.grad, "placements", None)].append(weight)
        norms = [
            whole(nn.utils.get_total_norm([weight.grad for weight in weights]))
            for weights in by_placements.values()
        ]
        for weights in by_placements.values():
            nn.utils.clip_grads_with_norm_(weights, norm, torch.stack(norms).norm())

    def explain(self, error: Exception) -> str | None:
        known = super().explain(error)
        if not known and "mixed torch.Tensor and DTensor" in str(error):
            return (
                "a split weight was used outside its module's forward pass, with a plain tensor. "
                "Leave that module out of the workload's `tp_plan`, or use fsdp."
            )
        if "is invalid for input of size" not in str(error):
            return known
        return (
            "a split layer gives each rank only its own heads, and the model reshapes to all of "
            "them. Write -1 for the number of heads."
        )

    def setup_code(self) -> str:
        return self._code(imports=[], sharding=[])

    def _code(self, imports: list[str], sharding: list[str]) -> str:
        layout = self.case.layout
        split = 'parallelize_module(network, mesh["tensor_parallel"], PLAN)'
        helpers = [*self._plan_code(), *setup_code.shard_function([split, *sharding])]
        sizes = f"data_parallel_size={layout.dp_size}, tensor_parallel_size={layout.tp_size}"
        return setup_code.fabric(
            self,
            f"ModelParallelStrategy(shard, {sizes})",
            imports=list(dict.fromkeys([*_IMPORTS, *imports])),
            helpers=helpers,
            shards=bool(sharding),
            splits=True,
        )

    def _plan_code(self) -> Iterator[str]:
        yield "PLAN = {"
        for pattern, style in tp_plan.patterns(self.objective.network, self.workload).items():
            if any(tp_plan.matches(name, pattern) for name in self._plan):
                code = tp_plan.STYLES[style].code if isinstance(style, str) else "...,  # your own"
                yield f'    "{pattern}": {code},'
        yield "}"


class ShardedTensorParallel(TensorParallel, FSDP):
    """Tensor parallel within a node and sharded across nodes. On one node, the groups are pairs."""

    takes_meta_model = True
    footprint = tp_footprint.ShardedTensorParallelFootprint

    @classmethod
    def axes(cls, case: Case) -> Axes:
        return Axes(tp_size=case.topology.group_size)

    @classmethod
    def skip_reason(cls, case: Case) -> str | None:
        if cls.axes(case).tp_size == 1:
            return f"at {case.topology}, no two devices of a node make a group. Use fsdp"
        return super().skip_reason(case)

    def shard_module(self, module: nn.Module, mesh: DeviceMesh) -> None:
        FSDP.shard_module(self, module, mesh)

    def setup_code(self) -> str:
        return self._code(*self.sharding_code('mesh["data_parallel"]'))
