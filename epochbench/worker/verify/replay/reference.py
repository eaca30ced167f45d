"""The workload in one plain process, with no engine and no peers that it can see."""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from epochbench import tasks
from epochbench.accelerator import accelerator_for
from epochbench.accelerator.torch_private import tree_map_only
from epochbench.accelerator.transfer import to_device
from epochbench.engines.objective import Objective
from epochbench.launch.heartbeat import Heartbeat
from epochbench.worker import loading
from epochbench.worker.data.batches import open_batches
from epochbench.worker.group import Group, become_alone
from epochbench.worker.verify.gradients import Projection
from epochbench.worker.verify.passes import plain_name
from epochbench.worker.verify.replay.recording import Pass, Snapshots, Step, Tensors, random_state
from epochbench.worker.verify.tolerance import Tolerance


@dataclass(frozen=True)
class Outcome:
    gradient: Projection
    loss: float
    drew: bytes | None


class Reference:
    def __init__(
        self, task: tasks.RankTask, group: Group, heartbeat: Heartbeat, *, in_bf16: bool
    ) -> None:
        self.case, self.group, self.heartbeat = task.case, group, heartbeat
        self.data = task.data
        self.accelerator = accelerator = accelerator_for(task.rank_info)
        become_alone(accelerator)
        # Read anew, in case a file looks at the world's size as it is imported.
        loading.forget_own_modules()
        self.workload = loading.load_workload(self.case.model.path, self.case.context)
        loading.seed_everything(0)
        self.batches = open_batches(task.data, self.workload.dataset, self.workload, accelerator)
        loading.seed_everything(self.case.seed)
        # A recomputed block would not see the rounded weights.
        plain = self.case.model_copy(update={"activation_checkpointing": False})
        self.model = Objective(self.workload, plain if in_bf16 else self.case, in_bf16=in_bf16)
        self.model.to(accelerator.device)
        accelerator.restore_precision(self.case.precision)
        accelerator.stop_tuning(repeatable=True)  # the file may have turned it on again
        self.tolerance = Tolerance.of(self.model, self.case)
        self._drew: bytes | None = None

    @property
    def weights(self) -> dict[str, Tensor]:
        return {plain_name(name): weight for name, weight in self.model.named_parameters()}

    @torch.no_grad()
    def load(self, weights: Snapshots, *, jitter: int = 0) -> None:
        """Rank 0's. A `jitter` seeds a change in their last bits, such as rounding makes."""
        generator = torch.Generator().manual_seed(jitter)
        for name, weight in self.weights.items():
            if self.group.rank == 0:
                own = weights[name].restored(weight.shape)
            else:
                own = torch.empty(weight.shape, dtype=weight.dtype)
            as_bytes = own.to(weight.dtype).reshape(-1).view(torch.uint8)
            value = self.group.of_rank_zero(as_bytes).view(weight.dtype).view(weight.shape)
            if jitter and value.is_floating_point():
                noise = torch.randn(value.shape, generator=generator) * self.tolerance.rounding
                value = value + value * noise
            weight.copy_(value)

    def follow(self, step: Step) -> None:
        """A workload with counters or generators of its own needs every pass, in order."""
        for loss in self._losses(step.passes):
            del loss  # and with it the activations
        self.after_step(step)

    @torch.no_grad()
    def after_step(self, step: Step) -> None:
        if self.workload.after_step and step.epochs_done is not None:
            self.workload.after_step(self.model.network)

    def run(self, step: Step, passes: Sequence[Pass] | None = None, *, reseed: int = 0) -> Outcome:
        """Each share runs on its own, as on its rank: one large batch would round differently."""
        assert step.read
        own = step.passes if passes is None else passes
        shares = self.case.layout.devices_per_rank if passes is None else 1
        # The scaler's, so that the same values underflow. cuDNN's LSTM is in fp16 under bf16 too.
        scale = 2.0 ** round(math.log2(step.read.scale)) if step.read.scale > 0 else 1
        self.model.zero_grad()
        total, self._drew = 0.0, None
        self._count_tokens(own, shares)
        for loss in self._losses(own, reseed, shares):
            share = loss / (len(own) * shares)
            (share * scale).backward()
            total += share.item()
        self.model.tokens_per_pass = None
        gradient = Projection(step.read.applied.names)
        for name, weight in self.weights.items():
            if weight.grad is not None:
                gradient.add(name, weight.grad)
        gradient.scale(1 / scale)
        return Outcome(gradient, total, self._drew)

    def fetch(self, indices: Tensor) -> Any:
        self.heartbeat.tick()
        return next(self.batches.read(indices.unsqueeze(0)))

    def _count_tokens(self, passes: Sequence[Pass], shares: int) -> None:
        if self.workload.tokens:
            device = self.accelerator.device
            batches = (to_device(copy.deepcopy(recorded.batch), device) for recorded in passes)
            own = sum(int(self.model.tokens(batch)) for batch in batches), len(passes) * shares
            tokens, count = self.group.sum(torch.tensor(own))
            self.model.tokens_per_pass = (tokens / count).to(device)

    def _losses(self, passes: Sequence[Pass], reseed: int = 0, shares: int = 1) -> Iterator[Tensor]:
        for recorded in passes:
            for share in range(shares):
                self._restore(recorded.buffers or {})
                batch = copy.deepcopy(recorded.batch)
                batch = batch if shares == 1 else _chunk(batch, shares, share)
                batch = to_device(batch, self.accelerator.device)
                loading.seed_everything(recorded.seed + reseed * 2**24)
                seeded = random_state(self.accelerator)
                loss = self.model.alone(batch)
                state = random_state(self.accelerator)
                if state != seeded:
                    self._drew = state
                self.heartbeat.tick()
                yield loss
                del loss

    @torch.no_grad()
    def _restore(self, buffers: Tensors) -> None:
        for name, buffer in self.model.named_buffers():
            kept = buffers.get(plain_name(name))
            if kept is not None:
                buffer.data = kept.to(buffer.device, copy=True)  # its shape may have changed


def _chunk(batch: Any, count: int, index: int) -> Any:
    plain = dict(batch) if hasattr(batch, "keys") else batch
    return tree_map_only(Tensor, lambda tensor: tensor.chunk(count)[index], plain)
