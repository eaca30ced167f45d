"""What the timed run, the check and the profile share: a rank's set-up, and one training step."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from epochbench.engines.objective import Objective
from epochbench.engines.strategy import Strategy
from epochbench.launch import tasks
from epochbench.launch.pulse import Pulse, Stage
from epochbench.measure import devices, group, loading
from epochbench.measure.batches import Batches, open_batches
from epochbench.measure.sampling import Sampler
from epochbench.plan.case import Case
from epochbench.workload import Workload


@dataclass(frozen=True)
class Rank:
    case: Case
    seat: tasks.Seat
    device: torch.device
    pulse: Pulse
    group: group.Group
    workload: Workload
    strategy: Strategy
    batches: Batches
    sampler: Sampler

    def build_model(self) -> Objective:
        """The same weights on every rank, and from then on random numbers of its own."""
        loading.seed_everything(self.case.seed)
        model = Objective(self.workload, self.case)
        loading.seed_everything((self.case.seed + 1) * 1_000_003 + self.seat.rank)
        return model

    def set_up_for_training(self) -> None:
        model = self.build_model()
        self.strategy.setup(model, self.workload.optimizer, self.workload.clip_norm)
        if self.case.compile:
            model.network.compile()

    def step(
        self,
        batches: Iterator[Any],
        loss_scale: float = 1,
        phase: Callable[[str], AbstractContextManager[object]] = nullcontext,
    ) -> Tensor:
        """One optimizer step over the next `grad_accum` batches. Returns their mean loss."""
        strategy, tick, parts = self.strategy, self.pulse.tick, self.case.grad_accum
        losses, weight = [], loss_scale / parts
        for part in range(1, parts + 1):
            with phase("data"):
                batch = next(batches)
            with strategy.micro_step(last=part == parts):
                tick()  # the ticks tell which rank is behind when the others wait for it
                with phase("forward"):
                    loss = strategy.forward(batch)
                tick()
                with phase("backward"):
                    strategy.backward(loss if weight == 1 else loss * weight)
            losses.append(loss.detach())
        tick()
        with phase("optimizer"):
            strategy.step()
        return losses[0] if parts == 1 else torch.stack(losses).mean()


@contextmanager
def start(task: tasks.Seated, pulse: Pulse) -> Iterator[Rank]:
    case, seat = task.case, task.seat
    device = devices.claim(
        seat, case.precision, repeatable=isinstance(task, tasks.CheckEquivalence)
    )
    with group.joined(seat, device) as peers:
        pulse.enter(Stage.LOADING_DATA)
        workload = loading.load_workload(case.model.path, case.context)
        loading.seed_everything(0)
        batches = open_batches(task.data, workload, device, seat.memory_limit)

        pulse.enter(Stage.SETTING_UP)
        strategy = loading.load_strategy(case.strategy.path)(case, workload, seat, device)
        strategy.start()
        # The engine's own idea of its rank picks the samples, so that the audit can catch it out.
        sampler = Sampler(case, task.data.samples, strategy.rank)
        yield Rank(case, seat, device, pulse, peers, workload, strategy, batches, sampler)
        strategy.close()
