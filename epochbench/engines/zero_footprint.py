"""What ZeRO keeps on a device and on the host, and what it sends."""

from typing import Any

import numpy as np

from epochbench.accelerator import ACCELERATORS
from epochbench.engines.footprint import Footprint, Parts
from epochbench.engines.trace import Moments, Trace
from epochbench.plan.case import Case
from epochbench.plan.speed import Transfer
from epochbench.plan.traffic import ZERO_BY_STAGE


class ZeroFootprint(Footprint):
    def __init__(self, case: Case, engine: Any, trace: Trace) -> None:
        super().__init__(case, engine, trace)
        weights = self.weights
        self._stage: int = engine.stage
        self._config = engine.config(case, None, round(weights.elements.sum()))["zero_optimization"]
        self._is_gpu = ACCELERATORS[case.device].has_streams
        trained_elements = weights.elements[weights.is_trained].sum()
        self._gradient_itemsize = weights.gradient_bytes.sum() / trained_elements
        self._master_itemsize = weights.trained_bytes / trained_elements
        self._bucket_bytes = self._config["reduce_bucket_size"] * self._gradient_itemsize
        # This rank's share of the gradients, and of the flat copy that the optimizer updates.
        self._gradient_shard_bytes = self._master_bytes = 0.0
        if not self._leaves_device("offload_optimizer"):
            self._gradient_shard_bytes = weights.gradient_bytes.sum() / case.ranks
            self._master_bytes = weights.trained_bytes / case.ranks
        self._state_bytes = trace.optimizer_state * self._master_bytes

    def in_passes(self, moments: Moments) -> Parts:
        weights = self.weights
        largest_gradient_bytes = weights.gradient_bytes.max()
        unreduced = np.minimum(moments.gradients, largest_gradient_bytes)
        if self._stage == 1 and self.case.grad_accum > 1:  # it reduces in a step's last pass
            unreduced = weights.gradient_bytes.sum() + moments.new_gradients
        buckets = 2 if self._config["overlap_comm"] else 1
        reducing = buckets * self._bucket_bytes + max(self._bucket_bytes, largest_gradient_bytes)
        buffers = self.trace.buffer_bytes + reducing * (
            (moments.gradients > 0) | (self._stage == 3)
        )
        if self._stage == 3:  # the gathered weights
            itemsize = weights.pass_bytes.sum() / weights.elements.sum()
            live_bytes = self._config["stage3_max_live_parameters"] * itemsize
            buffers += live_bytes + weights.pass_bytes.max()
        return {
            "weights": self._weight_bytes(),
            "gradients": self._gradient_shard_bytes + unreduced,
            "optimizer_state": self._state_bytes,
            "activations": moments.activations,
            "buffers": buffers,
        }

    def in_update(self) -> Parts:
        updated_at_once = self._master_bytes
        if self._stage == 3:  # it updates one sub-group at a time
            largest_shard = self.weights.elements[self.weights.is_trained].max() / self.case.ranks
            sub_group = max(self._config["sub_group_size"], largest_shard)
            updated_at_once = min(updated_at_once, self._master_itemsize * sub_group)
        temporaries = 0.0
        if self._state_bytes > self._master_bytes:  # Adam. foreach kernels need one, others two
            temporaries = updated_at_once * (1 if self._is_gpu else 2)
        if self._stage == 3:
            gradients = self._gradient_shard_bytes + updated_at_once
            buffers = temporaries + self._bucket_bytes
        else:
            gradients = self._master_bytes
            buffers = max(temporaries, self._gradient_shard_bytes)
        return {
            "weights": self._weight_bytes(),
            "gradients": gradients,
            "optimizer_state": self._state_bytes,
            "activations": 0,
            "buffers": self.trace.buffer_bytes + buffers,
        }

    def transfers(self, moments: Moments) -> list[Transfer]:
        traffic = ZERO_BY_STAGE.get(self._stage, ZERO_BY_STAGE[1])
        return [self.ring(self.step_bytes(traffic), self.case.ranks)]

    def offloaded_bytes(self) -> float:
        weights, passes = self.weights, self.case.grad_accum
        total = 0.0
        if self._leaves_device("offload_optimizer"):
            total += (passes + 1) * weights.gradient_bytes.sum()  # out, and new weights back
            total += (3 + 2 * self.trace.optimizer_state) * weights.trained_bytes
        if self._leaves_device("offload_param"):
            total += 2 * passes * weights.pass_bytes.sum()
        return total / self.case.ranks

    def _weight_bytes(self) -> float:
        """With their master copy."""
        held = float(self.weights.pass_bytes.sum())
        if self._leaves_device("offload_param"):
            held = 0.0
        elif self._stage == 3:
            held /= self.case.ranks
        is_own_master = (
            self._stage == 3
            and self._gradient_itemsize == self._master_itemsize
            and not self._is_offloaded("offload_optimizer")
        )
        return held if is_own_master else held + self._master_bytes

    def _is_offloaded(self, section: str) -> bool:
        return bool((self._config.get(section) or {}).get("device", "none") != "none")

    def _leaves_device(self, section: str) -> bool:
        """On a CPU, what is offloaded stays in the same memory."""
        return self._is_gpu and self._is_offloaded(section)


def host_bytes(
    model_bytes: int, trained_bytes: int, *, ranks: int, stage: int, offload: bool, is_gpu: bool
) -> float:
    """See `Strategy.host_bytes`."""
    # A master copy, its gradient, two moments, and the optimizer's two temporaries.
    optimizer_bytes = 6 * trained_bytes / ranks
    if is_gpu:
        return optimizer_bytes + model_bytes / ranks if offload else 0
    if stage == 3:
        return optimizer_bytes + model_bytes / ranks
    return optimizer_bytes + model_bytes + trained_bytes
