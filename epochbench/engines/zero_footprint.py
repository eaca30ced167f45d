"""What ZeRO keeps on a device and on the host, and what it sends."""

from typing import Any

from epochbench.accelerator import ACCELERATORS
from epochbench.engines.footprint import Footprint, ModelSize, Parts, Phase
from epochbench.plan.case import Case
from epochbench.plan.traffic import ZERO_BY_STAGE, Traffic

_FP32_BYTES = 4


class ZeroFootprint(Footprint):
    def __init__(self, case: Case, engine: Any, size: ModelSize) -> None:
        super().__init__(case, engine, size)
        self._stage: int = engine.stage
        self._config = engine.config(case, None, size.elements)["zero_optimization"]
        self._bucket_bytes = self._config["reduce_bucket_size"] * size.element_bytes
        self._is_gpu = ACCELERATORS[case.device].has_streams
        # This rank's share of the gradients, and of the flat fp32 copy that the optimizer updates.
        self._gradient_shard_bytes = self._master_bytes = 0.0
        if not self._leaves_device("offload_optimizer"):
            self._gradient_shard_bytes = size.gradient_bytes / case.ranks
            self._master_bytes = _FP32_BYTES * size.trained_elements / case.ranks

    def traffic(self) -> Traffic:
        return ZERO_BY_STAGE.get(self._stage, ZERO_BY_STAGE[1])

    def adjust(self, phase: Phase, parts: Parts) -> Parts:
        state = parts["optimizer_state"] / self.size.gradient_bytes * self._master_bytes
        if phase == "update":
            gradients, buffers = self._in_update(state)
        else:
            gradients, buffers = self._in_passes(parts)
        return {
            "weights": self._weights(parts["weights"]),
            "gradients": gradients,
            "optimizer_state": state,
            "activations": parts["activations"],
            "buffers": buffers,
        }

    def _weights(self, whole_bytes: float) -> float:
        """With their master copy."""
        if self._leaves_device("offload_param"):
            held = 0.0
        elif self._stage == 3:
            held = whole_bytes / self.case.ranks
        else:
            held = whole_bytes
        is_own_master = (
            self._stage == 3
            and self.size.element_bytes == _FP32_BYTES
            and not self._is_offloaded("offload_optimizer")
        )
        return held if is_own_master else held + self._master_bytes

    def _in_update(self, state_bytes: float) -> tuple[float, float]:
        """The bytes of gradients, and of buffers."""
        updated_at_once = self._master_bytes
        if self._stage == 3:  # it updates one sub-group at a time
            largest_shard = self.size.largest_weight_elements / self.case.ranks
            sub_group = max(self._config["sub_group_size"], largest_shard)
            updated_at_once = min(updated_at_once, _FP32_BYTES * sub_group)
        temporaries = 0.0
        if state_bytes > self._master_bytes:  # Adam. Its foreach kernels need one, the others two
            temporaries = updated_at_once * (1 if self._is_gpu else 2)
        if self._stage == 3:
            return self._gradient_shard_bytes + updated_at_once, temporaries + self._bucket_bytes
        return self._master_bytes, max(temporaries, self._gradient_shard_bytes)

    def _in_passes(self, parts: Parts) -> tuple[float, float]:
        """The bytes of gradients, and of buffers."""
        size = self.size
        largest_bytes = size.largest_weight_elements * size.element_bytes
        unreduced = min(parts["gradients"], largest_bytes)
        if self._stage == 1 and self.case.grad_accum > 1:  # it reduces in a step's last pass
            unreduced = parts["gradients"]
        buffers = parts["buffers"]
        if parts["gradients"] > 0 or self._stage == 3:
            buckets = 2 if self._config["overlap_comm"] else 1
            buffers += buckets * self._bucket_bytes + max(self._bucket_bytes, largest_bytes)
        if self._stage == 3:  # the gathered weights
            live_bytes = self._config["stage3_max_live_parameters"] * size.element_bytes
            buffers += live_bytes + largest_bytes
        return self._gradient_shard_bytes + unreduced, buffers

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
