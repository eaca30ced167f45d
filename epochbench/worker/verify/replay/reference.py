"""The workload in one plain process, with no engine and no peers that it can see."""

import copy
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from epochbench import tasks
from epochbench.accelerator import accelerator_for, host_random
from epochbench.accelerator.torch_private import tree_map_only
from epochbench.accelerator.transfer import to_device
from epochbench.engines.objective import Objective
from epochbench.launch.heartbeat import Heartbeat
from epochbench.worker import loading
from epochbench.worker.data.batches import open_batches, without_workers
from epochbench.worker.group import Group, become_alone
from epochbench.worker.verify.gradients import Projection
from epochbench.worker.verify.passes import plain_name
from epochbench.worker.verify.replay.recording import Pass, Snapshots, Step, random_state
from epochbench.worker.verify.state import State, Variables, changed, generators_in, values
from epochbench.worker.verify.tolerance import Tolerance


@dataclass(frozen=True)
class Outcome:
    gradient: Projection
    loss: float
    drew: bytes | None


class Reference:
    def __init__(self, task: tasks.RankTask, group: Group, heartbeat: Heartbeat) -> None:
        """It has the data. `build_model` gives it the rest."""
        self.case, self.group, self.heartbeat = task.case, group, heartbeat
        self.data = task.data
        self.accelerator = accelerator = accelerator_for(task.rank_info)
        become_alone(accelerator)
        # Read anew, in case a file looks at the world's size as it is imported.
        loading.forget_own_modules()
        self.workload = loading.load_workload(self.case.model.path, self.case.context)
        loading.seed_everything(0)
        self.batches = open_batches(
            task.data, self.workload.dataset, without_workers(self.workload), accelerator
        )
        self._drew: bytes | None = None

    def build_model(self, *, in_bf16: bool) -> None:
        loading.seed_everything(self.case.seed)
        # A recomputed block would not see the rounded weights.
        plain = self.case.model_copy(update={"activation_checkpointing": False})
        self.model = Objective(self.workload, plain if in_bf16 else self.case, in_bf16=in_bf16)
        self.model.to(self.accelerator.device)
        self.accelerator.restore_precision(self.case.precision)
        self.accelerator.stop_tuning(repeatable=True)  # the file may have turned it on again
        self.tolerance = Tolerance.of(self.model, self.case)
        dataset = None if self.data.is_stream else self.batches.dataset
        self.state = State.of(self.workload, dataset, self.model.network)
        self.start = self.state.copy()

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

    def copy_weights(self, names: Iterable[str]) -> Variables:
        weights = self.weights
        return {name: values.copied(weights[name]) for name in names}

    @torch.no_grad()
    def put_weights(self, variables: Variables) -> None:
        """Those of the variables that are weights."""
        for name, weight in self.weights.items():
            if variables.get(name, values.NoValue.ABSENT) is not values.NoValue.ABSENT:
                weight.copy_(variables[name].on_host)

    def reset(self, variables: Variables) -> None:
        """To a whole copy of the state, and any weights that are in it."""
        self.put_weights(variables)
        self.state.reset(variables)

    def follow(self, step: Step) -> None:
        """A workload with counters or generators of its own needs every pass, in order."""
        for loss in self._losses(step.passes):
            del loss  # and with it the activations
        self.after_step(step)

    def take_first_pass(self, step: Step) -> float:
        """As the ranks did, and undoes it as they did. Returns its loss."""
        (loss,) = (loss.item() for loss in self._losses(step.passes))
        self._moved_at_first = changed(self.start, self.state.copy())
        self.state.reset(self.start)
        self.start = self.state.copy()  # a lazy module's buffers have their values now
        return loss

    def moved(self) -> set[str]:
        """The variables that its passes so far have moved."""
        return {*self._moved_at_first, *changed(self.start, self.state.copy())}

    @torch.no_grad()
    def after_step(self, step: Step) -> None:
        if self.workload.after_step and step.epochs_done is not None:
            with host_random.unseeded_follow_global():
                self.workload.after_step(self.model.network)

    def run(self, step: Step, passes: Sequence[Pass] | None = None, *, reseed: int = 0) -> Outcome:
        """Each share runs on its own, as on its rank: one large batch would round differently."""
        own = step.passes if passes is None else passes
        shares = self.case.layout.devices_per_rank if passes is None else 1
        self._count_tokens(own, shares)
        outcome = self.run_alone(step, own, reseed=reseed, shares=shares)
        self.model.tokens_per_pass = None
        return outcome

    def run_alone(
        self, step: Step, passes: Sequence[Pass], *, reseed: int = 0, shares: int = 1
    ) -> Outcome:
        """With no collective, and so without the weights that `tokens` gives the passes."""
        assert step.read
        # The scaler's, so that the same values underflow. cuDNN's LSTM is in fp16 under bf16 too.
        scale = 2.0 ** round(math.log2(step.read.scale)) if step.read.scale > 0 else 1
        self.model.zero_grad()
        total, self._drew = 0.0, None
        for loss in self._losses(passes, reseed, shares):
            share = loss / (self.case.grad_accum * shares)
            (share * scale).backward()
            total += share.item()
        gradient = Projection(step.read.applied.names)
        for name, weight in self.weights.items():
            if weight.grad is not None:
                gradient.add(name, weight.grad)
        gradient.scale(1 / scale)
        return Outcome(gradient, total, self._drew)

    def fetch(self, indices: Tensor) -> Any:
        self.heartbeat.tick()
        with host_random.unseeded_follow_global():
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
                state = recorded.state or {}
                self.put_weights(state)
                running_on = generators_in(state) if reseed else {}
                self.state.restore({n: kept for n, kept in state.items() if n not in running_on})
                batch = copy.deepcopy(recorded.batch)
                batch = batch if shares == 1 else _chunk(batch, shares, share)
                batch = to_device(batch, self.accelerator.device)
                loading.seed_everything(recorded.seed + reseed * 2**24)
                seeded = random_state(self.accelerator, self.state)
                with host_random.unseeded_follow_global():
                    loss = self.model.alone(batch)
                drawn = random_state(self.accelerator, self.state)
                if drawn != seeded:
                    self._drew = drawn
                self.heartbeat.tick()
                yield loss
                del loss


def _chunk(batch: Any, count: int, index: int) -> Any:
    plain = dict(batch) if hasattr(batch, "keys") else batch
    return tree_map_only(Tensor, lambda tensor: tensor.chunk(count)[index], plain)
