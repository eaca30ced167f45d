"""Takes one process through a training step on fake tensors, and gives its `Trace`."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import fields
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

from epochbench.accelerator import ACCELERATORS
from epochbench.engines import tp_plan
from epochbench.engines.building.blocks import is_experts
from epochbench.engines.objective import Objective
from epochbench.engines.trace import ROOT, Flags, Moments, Trace, Weights
from epochbench.errors import InputError
from epochbench.plan.case import Case
from epochbench.worker.data.batches import every_tensor
from epochbench.worker.estimate.blocks import OUTSIDE, Follower, Place, kind_of
from epochbench.worker.estimate.fake import Faked
from epochbench.worker.estimate.timeline import Split, Stretch, Timeline
from epochbench.worker.estimate.values import Values, tensors_in
from epochbench.workload import Workload

_WORK = [field.name for field in fields(Moments)][6:]


class Tracer:
    def __init__(
        self, case: Case, workload: Workload, tick: Callable[[], None], *, in_bf16: bool
    ) -> None:
        self._case = case
        self._tick = tick
        self._faked = Faked(workload)
        # A loss scaler asks for values, and bf16 takes the memory that fp16 does.
        precision = "bf16" if case.numerics.scales_loss else case.precision
        changes = {"device": "cpu", "precision": precision, "activation_checkpointing": False}
        on_cpu = case.model_copy(update=changes)
        self.is_checkpointed = False
        self._model = model = Objective(self._faked.workload, on_cpu, in_bf16=in_bf16)
        self._stored_itemsizes = {weight: weight.itemsize for weight in model.parameters()}
        if in_bf16:  # in the engine's place
            for weight in model.parameters():
                if weight.is_floating_point():
                    weight.data = weight.data.bfloat16()
        self._splits = dict(_splits(model.network, workload))
        self._kinds = {block: kind_of(block) for block in model.blocks}
        self._is_causal = any(getattr(part, "is_causal", None) is True for part in model.modules())
        self._experts = list(filter(is_experts, model.modules()))
        self._skipped_blocks: set[int] = set()

    def checkpoint_blocks(self) -> None:
        """For all later traces."""
        self._model.checkpoint_blocks()
        self._kinds = dict(zip(self._model.blocks, self._kinds.values(), strict=True))
        self.is_checkpointed = True

    def trace(self, real_batches: dict[int, Any]) -> Trace:
        with self._faked.refusing_values(self._case):
            passes = {size: self._passes(batch) for size, batch in real_batches.items()}
            weights = self._weights()
            state, temporaries = self._update(weights)
        return Trace(
            weights=weights,
            blocks=len(self._kinds),
            buffer_bytes=sum(buffer.nbytes for buffer in self._model.buffers()),
            optimizer_state=state,
            update_temporaries=temporaries,
            passes=passes,
        )

    def _timeline(self, lasting: Iterable[Tensor]) -> Timeline:
        timeline = Timeline(Values(self._faked.mode), self._tick, is_causal=self._is_causal)
        for tensor in lasting:
            for allocation in timeline.allocations([tensor]):
                allocation.kind = "lasting"
                allocation.split = self._splits.get(tensor)
        return timeline

    def _passes(self, real_batch: Any) -> Moments:
        model = self._model
        model.zero_grad()
        timeline = self._timeline([*model.parameters(), *model.buffers()])
        follower = Follower(timeline, self._kinds)

        def label_gradient(weight: Tensor) -> None:
            for allocation in timeline.allocations(tensors_in(weight.grad)):
                allocation.kind = "gradient"

        def count_routed(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            stretch = timeline.stretches[-1]
            if len(inputs) > 1 and not stretch.place.is_backward:
                tokens, choices = inputs[:2]
                stretch.work["routed_bytes"] += tokens.nbytes * choices.size(-1)

        with follower.following(), ExitStack() as hooks:
            for experts in self._experts:
                hooks.enter_context(experts.register_forward_pre_hook(count_routed))
            for weight in model.trainable():
                hooks.enter_context(weight.register_post_accumulate_grad_hook(label_gradient))
            batch = self._faked.batch(real_batch)
            timeline.allocations(every_tensor(batch))
            with timeline:
                loss = model(batch)
                timeline.enter(Place(OUTSIDE, is_backward=True))
                loss.backward()
        self._skipped_blocks = set(follower.skipped)
        return _moments(follower.stretches())

    def _weights(self) -> Weights:
        weights = list(self._model.parameters())
        numbers = {
            weight: number
            for number, block in enumerate(self._kinds)
            for weight in block.parameters()
        }
        blocks = [numbers.get(weight, ROOT) for weight in weights]
        # A weight that no pass reaches gets neither a gradient nor a state.
        is_trained = [
            weight.grad is not None or (weight.requires_grad and block in self._skipped_blocks)
            for weight, block in zip(weights, blocks, strict=True)
        ]
        if not any(is_trained):
            raise InputError("the loss reaches no weight that is trained.")
        return Weights(
            elements=np.array([weight.numel() for weight in weights], float),
            stored_itemsize=np.array([self._stored_itemsizes[weight] for weight in weights], float),
            pass_itemsize=np.array([weight.itemsize for weight in weights], float),
            block=np.array(blocks),
            is_trained=np.array(is_trained),
            is_split=np.array([weight in self._splits for weight in weights]),
            is_expert=_belong_to(weights, self._experts),
            is_embedding=_belong_to(weights, _ends(self._model, "get_input_embeddings")),
            is_head=_belong_to(weights, _ends(self._model, "get_output_embeddings")),
        )

    def _update(self, weights: Weights) -> tuple[float, float]:
        """The optimizer's state and its temporaries, as multiples of the trained weights."""
        traced = [weight for weight in self._model.trainable() if weight.grad is not None]
        timeline = self._timeline([*traced, *tensors_in([weight.grad for weight in traced])])
        with timeline:
            optimizer = self._model.make_optimizer(traced)
            for group in optimizer.param_groups:
                if group.get("foreach", False) is None and not group.get("fused"):
                    group["foreach"] = ACCELERATORS[self._case.device].has_streams
            optimizer.step()
        state = timeline.allocations(tensors_in(list(optimizer.state.values())))
        for allocation in state:
            allocation.kind = "lasting"
        changes = (change for stretch in timeline.stretches for change in stretch.changes)
        sizes = (size for allocation, size in changes if allocation.kind != "lasting")
        temporary_bytes = max(itertools.accumulate(sizes, initial=0))

        traced_bytes = sum(weight.nbytes for weight in traced)
        # foreach kernels need temporaries for all weights at once, and the others for one.
        is_foreach = any(group.get("foreach") for group in optimizer.param_groups)
        served_bytes = traced_bytes if is_foreach else weights.gradient_bytes.sum()
        state_bytes = sum(allocation.size for allocation in state)
        return state_bytes / traced_bytes, temporary_bytes / served_bytes


def _ends(model: Objective, getter: str) -> list[nn.Module]:
    """A transformers model's embedding or head, if the network holds one."""
    owner = next((part for part in model.modules() if hasattr(part, getter)), None)
    with suppress(NotImplementedError):
        module = getattr(owner, getter)() if owner else None
        return [] if module is None else [module]
    return []


def _belong_to(weights: list[nn.Parameter], modules: list[nn.Module]) -> Flags:
    owned = {weight for module in modules for weight in module.parameters()}
    return np.array([weight in owned for weight in weights])


def _splits(network: nn.Module, workload: Workload) -> Iterator[tuple[Tensor, Split]]:
    """Each weight that tensor parallelism would split, and how."""
    for name, entry in tp_plan.of(network, workload).items():
        if isinstance(entry, str) and entry not in tp_plan.STYLES:
            continue  # the tensor-parallel strategies skip such a model
        style = tp_plan.style_of(entry)
        module = network.get_submodule(name)
        if isinstance(module, nn.Linear) and isinstance(style, ColwiseParallel | RowwiseParallel):
            is_colwise = isinstance(style, ColwiseParallel)
            yield module.weight, "colwise" if is_colwise else "rowwise"


def _moments(stretches: Iterable[tuple[Place, Stretch]]) -> Moments:
    rows = []
    activations = split = gradients = 0
    for place, stretch in stretches:
        where = place.visit.block, place.is_backward
        peak, at_start = (activations, split), activations
        for allocation, change in stretch.changes:
            if allocation.kind == "gradient":
                rows.append((*where, *peak, gradients, activations - at_start, *[0] * len(_WORK)))
                gradients += change
                peak, at_start = (activations, split), activations
            elif allocation.kind == "activation":
                activations += change
                split += change if allocation.split else 0
                peak = max(peak, (activations, split))
        work = (stretch.work[name] for name in _WORK)
        rows.append((*where, *peak, gradients, activations - at_start, *work))
    block, is_backward, *figures = np.array(rows, float).T
    return Moments(block.astype(int), is_backward.astype(bool), *figures)
