"""Expert parallelism: each rank holds some of the experts, and the tokens travel to them.

All ranks read different batches, and FSDP2 shards the rest of the model.
"""

import copy
import inspect
from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.functional import pad
from torch.optim import Optimizer

from epochbench.engines.building.blocks import is_experts
from epochbench.engines.fsdp import FSDP
from epochbench.engines.layouts import exchange, footprints
from epochbench.engines.layouts.base import SplitsModel
from epochbench.engines.objective import Objective
from epochbench.engines.strategy import MakeOptimizer
from epochbench.plan.case import Case
from epochbench.plan.layout import Axes
from epochbench.workload import Workload


class Dispatcher:
    """Stands in for the `forward` of a layer's experts."""

    def __init__(self, module: Any, mesh: DeviceMesh, *, in_bf16: bool) -> None:
        """Leaves the module this rank's experts only."""
        self.group = mesh.get_group()
        self.tokens_by_rank: list[list[int]] | None = None  # for each call, while it is a list
        self._module = module
        self._in_bf16 = in_bf16
        self._signature = inspect.signature(module.forward)
        # The model's own code computes them, in a copy that has no weights and fewer experts.
        no_weights = {id(w): nn.Parameter(w.new_empty(0)) for w in module.parameters()}
        self._own_experts = copy.deepcopy(module, no_weights)
        self._own_experts.num_experts //= mesh.size()
        for name, weight in list(module.named_parameters()):
            # Every rank has the same weights, so none need be sent.
            part = distribute_tensor(weight.detach(), mesh, [Shard(0)], src_data_rank=None)
            setattr(module, name, nn.Parameter(part.clone(), weight.requires_grad))
        module.forward = self.forward

    def forward(self, *arguments: Tensor, **keywords: Tensor) -> Tensor:
        hidden, choices, shares = self._signature.bind(*arguments, **keywords).args
        ranks, rank = self.group.size(), self.group.rank()
        order = choices.flatten().argsort(stable=True)
        own_counts = choices.flatten().bincount(minlength=self._module.num_experts)
        # By the sending rank, the receiving rank, and the expert among that rank's.
        counts = exchange.all_gather(own_counts, self.group).view(ranks, ranks, -1)
        traffic = counts.sum(2).cpu()
        sent, received = traffic[rank].tolist(), traffic[:, rank].tolist()
        if self.tokens_by_rank is not None:
            self.tokens_by_rank.append(traffic.sum(0).tolist())

        tokens = exchange.all_to_all(hidden[order // choices.size(1)], self.group, sent, received)
        experts = torch.arange(counts.size(2), device=counts.device).repeat(ranks)
        experts = experts.repeat_interleave(counts[:, rank].flatten(), output_size=len(tokens))
        outputs = exchange.all_to_all(self.compute(tokens, experts), self.group, received, sent)
        by_choice = outputs[order.argsort()].unflatten(0, choices.shape)
        result: Tensor = (by_choice * shares.unsqueeze(-1)).sum(1).to(hidden.dtype)
        return result

    def compute(self, tokens: Tensor, experts: Tensor) -> Tensor:
        """One more token keeps a rank that got none in the backward pass, where others await it."""
        tokens, experts = pad(tokens, (0, 0, 0, 1)), pad(experts, (0, 1)).unsqueeze(1)
        weights = {name: self.own_part(w) for name, w in self._module.named_parameters()}
        inputs = tokens, experts, torch.ones_like(experts, dtype=tokens.dtype)
        self._own_experts.train(self._module.training)
        outputs: Tensor = torch.func.functional_call(self._own_experts, weights, inputs)
        return outputs[:-1]

    def own_part(self, weight: Any) -> Tensor:
        """Its gradient is a sum over all ranks' tokens, and the optimizer must get their mean."""
        part: Tensor = weight.to_local()
        ranks = self.group.size()
        if part.requires_grad and torch.is_grad_enabled():
            part.register_hook(lambda gradient: gradient / ranks)
        return part.bfloat16() if self._in_bf16 else part


class ExpertParallel(SplitsModel, FSDP):
    takes_meta_model = True
    footprint = footprints.ExpertFootprint
    dispatcher_class = Dispatcher

    @classmethod
    def axes(cls, case: Case) -> Axes:
        return Axes(ep_size=case.topology.devices)

    @classmethod
    def split_obstacle(cls, case: Case, network: nn.Module, workload: Workload) -> str | None:
        return next(problems(network, cls.axes(case).ep_size), None)

    def wrap(self, objective: Objective, make_optimizer: MakeOptimizer) -> tuple[Any, Optimizer]:
        self._dispatchers: list[Dispatcher] = []
        self._expert_weights: set[nn.Parameter] = set()
        return super().wrap(objective, make_optimizer)

    def shard_module(self, module: nn.Module, mesh: DeviceMesh) -> None:
        if not is_experts(module):
            super().shard_module(module, mesh)
            return
        in_bf16 = self.objective.in_bf16
        self._dispatchers.append(self.dispatcher_class(module, mesh, in_bf16=in_bf16))
        self._expert_weights.update(module.parameters())

    def not_sharded(self) -> set[nn.Parameter]:
        return self._expert_weights

    @contextmanager
    def measuring(self, readings: MutableMapping[str, int | float]) -> Iterator[None]:
        calls: list[list[int]] = []
        for dispatcher in self._dispatchers:
            dispatcher.tokens_by_rank = calls
        yield
        for dispatcher in self._dispatchers:
            dispatcher.tokens_by_rank = None
        if calls:  # each layer waits for its busiest rank
            mean_tokens = sum(map(sum, calls)) / self.case.ep_size
            readings["expert_imbalance"] = sum(map(max, calls)) / mean_tokens


def problems(network: nn.Module, ranks: int) -> Iterator[str]:
    """Why the network's experts cannot be split among so many ranks."""
    counts = [len(next(m.parameters())) for m in network.modules() if is_experts(m)]
    if not counts:
        yield "the model has no experts with stacked weights, as transformers 5 builds. Use fsdp"
    for count in counts:
        if count % ranks:
            yield f"its {count} experts do not divide among {ranks} ranks. Change --topology"
