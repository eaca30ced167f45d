"""Context parallelism: a group of ranks takes the same samples, and splits each sequence."""

from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from epochbench.accelerator import torch_private
from epochbench.engines import transformers_private
from epochbench.engines.ddp import DDP
from epochbench.engines.fsdp import FSDP
from epochbench.engines.layouts import decoder, footprints
from epochbench.engines.layouts.base import SplitsModel
from epochbench.engines.layouts.decoder import Decoder
from epochbench.engines.layouts.sequences import SequenceSplit
from epochbench.engines.objective import Objective
from epochbench.engines.strategy import MakeOptimizer
from epochbench.plan.case import Case
from epochbench.plan.layout import Axes
from epochbench.workload import Workload

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}


class _SplitsSequences(SplitsModel):
    split_class = SequenceSplit
    _split: SequenceSplit | None = None

    @classmethod
    def split_obstacle(cls, case: Case, network: nn.Module, workload: Workload) -> str | None:
        return next(problems(network, cls.axes(case).cp_size), None)

    def wrap(self, objective: Objective, make_optimizer: MakeOptimizer) -> tuple[Any, Optimizer]:
        group, _ = dist.new_subgroups(self.case.cp_size)
        self._split = self.split_class(Decoder.of(objective.network), group, self.accelerator)
        return super().wrap(objective, make_optimizer)

    def close(self) -> None:
        if self._split:
            self._split.close()


class ContextParallel(_SplitsSequences, DDP):
    footprint = footprints.ContextFootprint

    @classmethod
    def axes(cls, case: Case) -> Axes:
        return Axes(cp_size=case.topology.devices)


class ShardedContextParallel(_SplitsSequences, FSDP):
    """A group is a node's ranks, or a pair on one node. The weights are sharded over all ranks."""

    takes_meta_model = True
    footprint = footprints.ShardedContextFootprint

    @classmethod
    def axes(cls, case: Case) -> Axes:
        return Axes(cp_size=case.topology.group_size)

    @classmethod
    def skip_reason(cls, case: Case) -> str | None:
        if cls.axes(case).cp_size == 1:
            return f"at {case.topology}, no two devices of a node make a group. Use cp or fsdp"
        return super().skip_reason(case)


def problems(network: nn.Module, ranks: int) -> Iterator[str]:
    """Why the network's sequences cannot be split among so many ranks."""
    problem = next(decoder.problems(network), None)
    if problem:
        yield problem
        return
    found = Decoder.of(network)
    config, name = found.config, type(found.model).__name__
    layers = [module for block in found.blocks for module in block.modules()]
    layer_types = set(getattr(config, "layer_types", None) or ())
    has_convolutions = any(isinstance(layer, torch_private.Convolution) for layer in layers)
    if has_convolutions or layer_types - _ATTENTION_LAYERS:
        yield f"{name} mixes tokens by other means than attention. Use fsdp or pp"
    if not found.model.is_backend_compatible():
        yield f"{name} does not use transformers' attention interface. Use fsdp or pp"
    if not all(getattr(layer, "is_causal", True) for layer in layers):
        yield f"the attention of {name} is not causal. Use fsdp"
    implementation = transformers_private.attention_implementation(config)
    if implementation != "sdpa":
        yield (
            f"the model's attention is {implementation}. Build it with "
            'attn_implementation="sdpa", or use fsdp or pp'
        )
    if config.num_attention_heads % ranks:
        yield (
            f"the model's {config.num_attention_heads} heads do not divide among {ranks} ranks. "
            "Change --topology"
        )
