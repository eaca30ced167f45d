"""Takes an engine through training steps on fake tensors, as one rank of many."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

from torch import Tensor

from epochbench.accelerator import ACCELERATORS, torch_private
from epochbench.engines.objective import Objective
from epochbench.engines.strategy import Strategy
from epochbench.launch.heartbeat import Heartbeat
from epochbench.plan.case import Case
from epochbench.worker.data.batches import every_tensor
from epochbench.worker.memory.fake import Faked
from epochbench.worker.memory.timeline import Timeline
from epochbench.worker.verify.passes import Observer, Passes

# Later micro-batches of a step need the memory that its second does.
_MOST_MICRO_BATCHES = 2


class Step(NamedTuple):
    segments: slice  # of the timeline
    sent_bytes: float


class FakeTraining(Observer):
    def __init__(self, case: Case, strategy: Strategy, faked: Faked, heartbeat: Heartbeat) -> None:
        """`case` is the one to forecast, and `strategy` has been started on a CPU."""
        self.timeline = Timeline(heartbeat.tick)
        self._case = case
        self._strategy = strategy
        self._faked = faked
        self._hooked: set[int] = set()

    @contextmanager
    def set_up(self, *, in_bf16: bool) -> Iterator[Objective]:
        strategy = self._strategy
        timeline = self.timeline
        model = Objective(strategy.workload, strategy.case, in_bf16=in_bf16)
        if in_bf16 and not strategy.has_bf16_mode:  # in DeepSpeed's place
            for weight in model.parameters():
                weight.data = weight.data.bfloat16()
        # The model is on its device already, and torch cannot move a fake weight.
        with patch.object(Objective, "to", lambda module, *_, **__: module):
            strategy.setup(model, model.make_optimizer, strategy.workload.clip_norm)
        for group in strategy.optimizer.param_groups:
            if group.get("foreach", False) is None and not group.get("fused"):
                group["foreach"] = ACCELERATORS[self._case.device].has_streams
        timeline.label("weights", model.parameters())
        timeline.label("buffers", model.buffers())
        passes = Passes(model)
        passes.follow_sharding(model)
        self.after_gathering()
        with self._faked.running(self._case), passes.observed_by(self):
            yield model

    def step(self, real_batch: Any) -> Step:
        strategy = self._strategy
        timeline = self.timeline
        micro_batches = self._case.grad_accum
        traced = min(micro_batches, _MOST_MICRO_BATCHES)
        first_segment = len(timeline.segments)
        sent_bytes = 0.0
        with timeline.recording():
            for number in range(traced):
                is_last = number == traced - 1
                timeline.begin("passes")
                timeline.sent_bytes = 0
                batch = self._faked.batch(real_batch)
                timeline.label("activations", every_tensor(batch))
                with strategy.micro_step(last=is_last):
                    strategy.backward(strategy.forward(batch))
                # The first micro-batch stands for all but the last.
                sent_bytes += timeline.sent_bytes * (1 if is_last else micro_batches - 1)
            timeline.label("gradients", (weight.grad for weight in strategy.objective.parameters()))
            timeline.begin("update")
            strategy.step()
            state = strategy.optimizer.state.values()
            timeline.label("optimizer_state", torch_private.tree_leaves(list(state)))
        return Step(slice(first_segment, len(timeline.segments)), sent_bytes)

    def after_gathering(self) -> None:
        for weight in self._strategy.objective.trainable():
            if id(weight) not in self._hooked:
                self._hooked.add(id(weight))
                weight.register_hook(self._got_gradient)

    def _got_gradient(self, gradient: Tensor) -> None:
        self.timeline.label("gradients", [gradient])
        self.timeline.begin("passes")
