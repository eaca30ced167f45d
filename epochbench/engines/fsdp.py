"""FSDP2: weights, gradients and optimizer state divided among ranks, and gathered block by block.

Fabric's "fsdp" is the older FSDP and refuses CPUs. Its ModelParallelStrategy does neither.
"""

from collections.abc import Collection, Iterator
from functools import cached_property
from typing import Any

import torch
from lightning.fabric.strategies import ModelParallelStrategy
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.optim import Optimizer

from epochbench.accelerator import ACCELERATORS
from epochbench.engines import explanations, hazards, setup_code, unused_weights, versions
from epochbench.engines.fsdp_footprint import FSDPFootprint
from epochbench.engines.objective import Objective
from epochbench.engines.strategy import MakeOptimizer, Strategy
from epochbench.plan.case import Case
from epochbench.plan.hazard import Hazard


class FSDP(Strategy):
    has_bf16_mode = True
    takes_meta_model = True
    footprint = FSDPFootprint
    _scalars: Collection[str] = ()  # the names of the parameters that were 0-dimensional
    _usage: unused_weights.Usage | None = None

    @classmethod
    def known_fault(cls, case: Case) -> str | None:
        if ACCELERATORS[case.device].backend != "gloo":
            return None
        return versions.fault_of("torch", "2.9", "crashes or sums FSDP's gradients over gloo")

    def replicas(self) -> int | None:
        """Into how many groups to divide the ranks, each with a whole model. None: no groups."""
        return None

    def fabric_strategy(self) -> ModelParallelStrategy:
        # Fabric calls the mesh's second dimension tensor-parallel. Here it is the sharded one.
        replicas = self.replicas() or 1
        return ModelParallelStrategy(
            self._shard,
            data_parallel_size=replicas,
            tensor_parallel_size=self.rank_info.ranks // replicas,
        )

    @cached_property
    def _blocks(self) -> list[nn.Module]:
        """Those that are sharded on their own. The root has the weights of the others."""
        return hazards.safe_blocks(self.objective, self.hazards)

    def needs_like_passes(self) -> bool:
        return True

    def must_allow_for(self, hazard: Hazard, objective: Objective) -> bool:
        return hazards.affects_blocks(hazard, objective)

    def obstacle(self, use: hazards.WeightUse, objective: Objective) -> str | None:
        if self.workload.find_unused_parameters or not use.uneven:
            return None
        return hazards.missing_setting(use.uneven, is_uneven=True)

    def remarks(self) -> list[str]:
        if not self.hazards:
            return []
        total = len(self.objective.blocks)
        return [
            f"{self.hazards[0].describe()}. So {total - len(self._blocks)} of its {total} "
            "blocks stay gathered for the whole pass, which takes more memory"
        ]

    def wrap(self, objective: Objective, make_optimizer: MakeOptimizer) -> tuple[Any, Optimizer]:
        objective.leave_weights_in_place()
        self._scalars = {name for name, weight in objective.named_parameters() if not weight.ndim}
        for weight in map(objective.get_parameter, self._scalars):
            weight.data = weight.data.reshape(1)  # FSDP shards along a first dimension
        # fully_shard moves one block at a time, so a model larger than the device still fits.
        model = self.fabric.setup_module(objective, move_to_device=False)
        if self.workload.find_unused_parameters:
            unused_weights.give_zero_gradients(objective, self._blocks)
            self._usage = unused_weights.Usage(objective)
        return model, make_optimizer(objective.trainable())

    def step(self) -> None:
        if self._usage:
            self._usage.drop_unused_gradients()
        super().step()

    def host_bytes(self, model_bytes: int, trained_bytes: int) -> float:
        shards = self.rank_info.ranks // (self.replicas() or 1)
        return super().host_bytes(model_bytes, trained_bytes) / shards

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        for name, weight in super().weights():
            yield name, weight.reshape(()) if name in self._scalars else weight

    def explain(self, error: Exception) -> str | None:
        known = super().explain(error)
        if known:
            return known
        if "uniform original parameter dtype" in str(error):
            dtypes = [weight.dtype for weight in self.objective.trainable()]
            return (
                f"it trains weights in {explanations.names_of(dtypes)}, and FSDP "
                "needs one type in each block. Give them one type, or use ddp."
            )
        if "mixed torch.Tensor and DTensor" not in str(error):
            return None
        return (
            "a sharded weight was used outside its block's forward pass, with a plain tensor. "
            "Leave that module out of the workload's `blocks`, and keep an EMA inside the model."
        )

    def _shard(self, objective: Objective, mesh: DeviceMesh) -> Objective:
        if self.replicas() is None:
            mesh = mesh["tensor_parallel"]
        for module in objective.materialising():
            self.shard_module(module, mesh)
        return objective

    def shard_module(self, module: nn.Module, mesh: DeviceMesh) -> None:
        if module is self.objective or module in self._blocks:
            # The objective casts the batch. A block's other inputs stay as the model made them.
            dtype = torch.bfloat16 if self.objective.in_bf16 else None
            policy = MixedPrecisionPolicy(dtype, cast_forward_inputs=False)
            reshards = None if self.case.reshards else False  # None: all but the root
            fully_shard(
                module,
                mesh=mesh,
                mp_policy=policy,
                reshard_after_forward=reshards,
                ignored_params=self.not_sharded(),
            )

    def not_sharded(self) -> set[nn.Parameter]:
        """The weights that another axis of parallelism has placed already."""
        return set()

    def setup_code(self) -> str | None:
        replicas = self.replicas() or 1
        mesh = "mesh" if self.replicas() else 'mesh["tensor_parallel"]'
        imports, body = self.sharding_code(mesh)
        shards = self.rank_info.ranks // replicas
        sizes = f"data_parallel_size={replicas}, tensor_parallel_size={shards}"
        strategy = f"ModelParallelStrategy(shard, {sizes})"
        helpers = setup_code.shard_function(body)
        return setup_code.fabric(self, strategy, imports=imports, helpers=helpers, shards=True)

    def sharding_code(self, mesh: str) -> tuple[list[str], list[str]]:
        """The imports, and the body of `shard(network, mesh)`. `mesh` is an expression."""
        names = "fully_shard"
        options = f"mesh={mesh}"
        if not self.case.reshards:
            options += ", reshard_after_forward=False"
        if self.objective.in_bf16:
            names = f"MixedPrecisionPolicy, {names}"
            options += ", mp_policy=MixedPrecisionPolicy(torch.bfloat16)"
        imports = [
            "from lightning.fabric.strategies import ModelParallelStrategy",
            f"from torch.distributed.fsdp import {names}",
        ]
        body = []
        if self._scalars:
            body += [
                "for weight in network.parameters():",
                "    weight.data = torch.atleast_1d(weight.data)  # FSDP takes no scalars",
            ]
        blocks = "BLOCKS"
        if self.hazards:
            names_of = {block: name for name, block in self.objective.network.named_modules()}
            blocks = repr([names_of[block] for block in self._blocks])
            body.append(f"# Not all blocks, as {self.hazards[0].describe()}.")
        body += [
            f"for module in (*map(network.get_submodule, {blocks}), network):",
            f"    fully_shard(module, {options})",
        ]
        return imports, body
