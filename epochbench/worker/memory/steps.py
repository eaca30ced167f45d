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

# Later passes of a step take what its second does.
_MOST_PASSES = 2


class Step(NamedTuple):
    segments: slice  # of the timeline
    sent_bytes: float


class FakeTraining(Observer):
    def __init__(self, case: Case, strategy: Strategy, faked: Faked, heartbeat: Heartbeat) -> None:
        """`case` is the one to forecast, and `strategy` has been started on a CPU."""
        self.timeline = Timeline(heartbeat.tick)
        self._case, self._strategy, self._faked = case, strategy, faked
        self._hooked: set[int] = set()

    @contextmanager
    def set_up(self, *, in_bf16: bool) -> Iterator[Objective]:
        strategy, timeline = self._strategy, self.timeline
        model = Objective(strategy.workload, strategy.case, in_bf16=in_bf16)
        if in_bf16 and not strategy.has_bf16_mode:  # in DeepSpeed's place
            for weight in model.parameters():
                weight.data = weight.data.bfloat16()
        # It is where it should be, and torch cannot move a fake weight.
        with patch.object(Objective, "to", lambda module, *_, **__: module):
            strategy.setup(model, model.make_optimizer, strategy.workload.clip_norm)
        for group in strategy.optimizer.param_groups:
            if group.get("foreach", False) is None and not group.get("fused"):
                group["foreach"] = ACCELERATORS[self._case.device].has_streams
        timeline.tell("weights", model.parameters())
        timeline.tell("buffers", model.buffers())
        (passes := Passes(model)).follow_sharding(model)
        self.after_gathering()
        with self._faked.running(self._case), passes.observed_by(self):
            yield model

    def step(self, real_batch: Any) -> Step:
        strategy, timeline, parts = self._strategy, self.timeline, self._case.grad_accum
        first, sent = len(timeline.segments), 0.0
        with timeline.recording():
            for part in range(traced := min(parts, _MOST_PASSES)):
                timeline.begin("passes")
                timeline.sent_bytes = 0
                timeline.tell("activations", every_tensor(batch := self._faked.batch(real_batch)))
                with strategy.micro_step(last=part == traced - 1):
                    strategy.backward(strategy.forward(batch))
                sent += timeline.sent_bytes * (1 if part == traced - 1 else parts - 1)
            timeline.tell("gradients", (weight.grad for weight in strategy.objective.parameters()))
            timeline.begin("update")
            strategy.step()
            state = strategy.optimizer.state.values()
            timeline.tell("optimizer_state", torch_private.tree_leaves(list(state)))
        return Step(slice(first, len(timeline.segments)), sent)

    def after_gathering(self) -> None:
        for weight in self._strategy.objective.trainable():
            if id(weight) not in self._hooked:
                self._hooked.add(id(weight))
                weight.register_hook(self._got_gradient)

    def _got_gradient(self, gradient: Tensor) -> None:
        self.timeline.tell("gradients", [gradient])
        self.timeline.begin("passes")
