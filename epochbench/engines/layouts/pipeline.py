"""Pipeline parallelism: each stage has some of the blocks, and micro-batches pass through them.

The schedule is 1F1B. torch's own fixes the shapes at the first step, and sends them as pickles.
"""

import re
from collections import deque
from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from lightning.fabric.strategies import ModelParallelStrategy
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

from epochbench.accelerator.interface import StepClock
from epochbench.accelerator.torch_private import local, whole
from epochbench.engines.building import meta
from epochbench.engines.fsdp import FSDP
from epochbench.engines.layouts import decoder, footprints, holders
from epochbench.engines.layouts.base import SplitsModel
from epochbench.engines.layouts.decoder import Decoder
from epochbench.engines.layouts.links import Links
from epochbench.engines.layouts.stage import Ends, Stage
from epochbench.engines.objective import Objective
from epochbench.engines.strategy import MakeOptimizer, MarkPhase, ShowGradient
from epochbench.plan.case import Case
from epochbench.plan.layout import Axes
from epochbench.workload import Workload

_CLOCKED_STEPS = 100  # the last of the timed ones


def schedule(stage: int, stages: int, micro_batches: int) -> list[str]:
    """A stage goes forward until the first gradient can be back, and then takes turns."""
    ahead = min(stages - 1 - stage, micro_batches)
    in_turns = ["forward", "backward"] * (micro_batches - ahead)
    return ["forward"] * ahead + in_turns + ["backward"] * ahead


class Pipeline(SplitsModel):
    """A rank keeps every parameter's name. Those of other stages have no elements."""

    takes_meta_model = True
    footprint: ClassVar[Any] = footprints.PipelineFootprint
    stage_class = Stage
    _clocks: deque[StepClock] | None = None

    @classmethod
    def axes(cls, case: Case) -> Axes:
        return Axes(pp_size=case.topology.devices)

    @classmethod
    def skip_reason(cls, case: Case) -> str | None:
        stages = cls.axes(case).pp_size
        if case.numerics.scales_loss:
            return "each stage's fp16 loss scaler would skip other steps. Use bf16"
        if case.grad_accum < stages:
            return (
                f"{stages} stages need at least {stages} micro-batches, and a step has "
                f"{case.grad_accum}. Raise --grad-accum"
            )
        return super().skip_reason(case)

    @classmethod
    def split_obstacle(cls, case: Case, network: nn.Module, workload: Workload) -> str | None:
        problem = next(decoder.problems(network), None)
        if problem:
            return problem
        blocks, stages = len(Decoder.of(network).blocks), cls.axes(case).pp_size
        if blocks < stages:
            return f"the model's {blocks} blocks do not fill {stages} stages. Change --topology"
        return None

    def fabric_strategy(self) -> ModelParallelStrategy:
        # Fabric names the mesh's dimensions. Here they are the stages, and a stage's ranks.
        layout = self.case.layout
        return ModelParallelStrategy(
            self._split, data_parallel_size=layout.pp_size, tensor_parallel_size=layout.dp_size
        )

    def wrap(self, objective: Objective, make_optimizer: MakeOptimizer) -> tuple[Any, Optimizer]:
        self._index = self.case.layout.stage(self.rank_info.rank)
        self._shapes = {name: weight.shape for name, weight in objective.named_parameters()}
        self.holders = holders.of_weights(objective, self.case.pp_size)
        self._elsewhere = {
            weight
            for name, weight in objective.named_parameters()
            if self._index not in self.holders[name]
        }
        return super().wrap(objective, make_optimizer)

    def _split(self, objective: Objective, mesh: DeviceMesh) -> Objective:
        # Every stage draws all weights, one module at a time, so that they are one process's.
        for module in objective.materialising():
            for tensor in meta.own_tensors(module).values():
                if tensor in self._elsewhere:
                    tensor.data = tensor.new_empty((0,) * max(1, tensor.ndim))
                tensor.data = tensor.to(self.device)
            if not self._elsewhere.issuperset(module.parameters()):
                self.shard_module(module, mesh["tensor_parallel"])
        self._links = Links(mesh.get_group("data_parallel"))
        self._stage = self.stage_class(objective, self._links, self.accelerator)
        last = self.case.pp_size - 1
        self._groups: dict[holders.Holders, Any] = {tuple(range(last + 1)): self._links.peers}
        if (0, last) not in self._groups:
            pairs = mesh.mesh[[0, last]].T.tolist()
            self._groups[0, last], _ = dist.new_subgroups_by_enumeration(pairs)
        # NCCL needs all ranks in a group's first call, and a send has only two.
        self._links.sum(torch.zeros((), device=self.device))
        return objective

    def shard_module(self, module: nn.Module, mesh: DeviceMesh) -> None:
        """With one rank in a stage there is nothing to shard."""

    def forward_backward(self, batches: Iterator[Any], phase: MarkPhase) -> Tensor:
        micro_batches = self.case.grad_accum
        actions = schedule(self._index, self.case.pp_size, micro_batches)
        waiting = deque[tuple[Tensor, Ends]]()
        total = torch.zeros((), device=self.device)
        with self._clocked():
            for action, following in zip(actions, [*actions[1:], None], strict=True):
                turns_round = following not in (action, None)
                if action == "forward":
                    with phase("data"):
                        batch = next(batches)
                    with phase("forward"):
                        waiting.append(self._go_forward(batch, turns_round))
                    total += waiting[-1][0].detach()
                else:
                    with phase("backward"):
                        self._go_backward(*waiting.popleft(), turns_round)
            self._links.sum(total)
        self.sum_shared_gradients()
        return total / micro_batches

    def _go_forward(self, batch: Any, turns_round: bool) -> tuple[Tensor, Ends]:
        loss = self.forward(batch)
        ends, self._stage.ends = self._stage.ends, Ends()
        if ends.output is not None:
            self._links.send(ends.output, self._index + 1, with_next_receive=turns_round)
        return loss, ends

    def _go_backward(self, loss: Tensor, ends: Ends, turns_round: bool) -> None:
        if ends.output is not None:
            gradient = self._links.receive(ends.output, self._index + 1)
            ends.output.register_hook(lambda _: gradient)
        self.backward(loss / self.case.grad_accum)
        if ends.received is not None:
            assert ends.received.grad is not None
            self._links.send(ends.received.grad, self._index - 1, with_next_receive=turns_round)

    def evaluate(self, batch: Any) -> Any:
        outputs = super().evaluate(batch)
        if self._stage.ends.output is not None:
            self._links.send(self._stage.ends.output, self._index + 1)
        return outputs

    def sum_shared_gradients(self) -> None:
        """Each stage that holds a weight has the gradient of its own uses, or none."""
        for stages, group in self._groups.items():
            weights = [
                weight
                for name, weight in self.objective.named_parameters()
                if self.holders[name] == stages and self._index in stages and weight.requires_grad
            ]
            if not weights:
                continue
            users = torch.tensor([int(w.grad is not None) for w in weights], device=self.device)
            dist.all_reduce(users, group=group)
            for weight, is_used in zip(weights, users.tolist(), strict=True):
                if is_used:
                    weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
                    dist.all_reduce(local(weight.grad), group=group)

    def counts_towards_norm(self, name: str) -> bool:
        """A weight that several stages hold counts once."""
        return self._index == self.holders[name][0]

    def clip(self, norm: float) -> None:
        counted = [
            local(weight.grad)
            for name, weight in self.objective.named_parameters()
            if weight.grad is not None and self.counts_towards_norm(name)
        ]
        squares = nn.utils.get_total_norm(counted).to(self.device, torch.float32).square()
        dist.all_reduce(squares)
        nn.utils.clip_grads_with_norm_(self.objective.trainable(), norm, squares.sqrt())

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        for name, weight in self.objective.named_parameters():
            yield name, self._on_every_stage(name, whole(weight))

    @contextmanager
    def showing_gradients(self, show: ShowGradient) -> Iterator[None]:
        weights = dict(self.objective.named_parameters())

        def show_on_every_stage(name: str, gradient: Tensor | None) -> None:
            holding = self._links.sum(torch.tensor(int(gradient is not None), device=self.device))
            if not holding:
                show(name, None)
                return
            own = whole(torch.zeros_like(weights[name])) if gradient is None else gradient
            show(name, self._on_every_stage(name, own))

        with super().showing_gradients(show_on_every_stage):
            yield

    def _on_every_stage(self, name: str, own: Tensor) -> Tensor:
        """Each holder keeps its own, so that the checks see if they disagree."""
        stages, shape = self.holders[name], self._shapes[name]
        sent = own.contiguous() if self._index == stages[0] else own.new_empty(shape)
        dist.broadcast(sent, group=self._links.peers, group_src=stages[0])
        return own.reshape(shape) if self._index in stages else sent

    @contextmanager
    def measuring(self, readings: MutableMapping[str, int | float]) -> Iterator[None]:
        self._clocks = clocks = deque[StepClock](maxlen=_CLOCKED_STEPS)
        yield
        self._clocks = None
        steps = [clock.intervals() for clock in clocks]  # work and waits, in turns
        waited_seconds = sum(sum(intervals[1::2]) for intervals in steps)
        readings["pipeline_bubble"] = waited_seconds / sum(map(sum, steps))

    @contextmanager
    def _clocked(self) -> Iterator[None]:
        if self._clocks is not None:
            self._links.clock = self.accelerator.step_clock()
            self._links.clock.mark()
            self._clocks.append(self._links.clock)
        yield
        self._links.clock = None

    def host_bytes(self, model_bytes: int, trained_bytes: int) -> float:
        return super().host_bytes(model_bytes, trained_bytes) / self.case.pp_size

    def explain(self, error: Exception) -> str | None:
        if re.search(r"\b0x0\b|\[0(, 0)*\]|\(0\)|size 0\b", str(error)):
            return (
                "a weight was used outside its module's forward pass, on a stage that does not "
                "hold it. Use fsdp or cp."
            )
        return super().explain(error)


class ShardedPipeline(Pipeline, FSDP):
    """A stage is a node's ranks, or half of them on one node, and is sharded over those."""

    takes_meta_model = True
    footprint = footprints.ShardedPipelineFootprint

    @classmethod
    def axes(cls, case: Case) -> Axes:
        topology = case.topology
        if topology.nodes > 1:
            return Axes(pp_size=topology.nodes)
        return Axes(pp_size=2 if topology.per_node % 2 == 0 else 1)

    @classmethod
    def skip_reason(cls, case: Case) -> str | None:
        if cls.axes(case).pp_size == 1:
            return f"at {case.topology}, the devices do not make two equal stages. Use pp or fsdp"
        if case.recipe.find_unused_parameters:
            return "it cannot allow for the workload's find_unused_parameters. Use pp or fsdp"
        return super().skip_reason(case)

    def shard_module(self, module: nn.Module, mesh: DeviceMesh) -> None:
        FSDP.shard_module(self, module, mesh)

    def not_sharded(self) -> set[nn.Parameter]:
        return self._elsewhere

    def host_bytes(self, model_bytes: int, trained_bytes: int) -> float:
        return FSDP.host_bytes(self, model_bytes, trained_bytes)
