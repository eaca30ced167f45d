"""Our use of DeepSpeed's private parts. Tested from deepspeed 0.19.9."""

import os
from collections import defaultdict
from typing import Any

import deepspeed
from deepspeed.runtime.utils import see_memory_usage
from deepspeed.runtime.zero.config import get_zero_config

__all__ = ["get_zero_config", "see_memory_usage"]

MODEL_STEP = "_take_model_step"  # of the engine: the part of `step` that updates the weights
MUON = "deepspeed.runtime.zero.muon.muon_optimizer"
LAZY_IMPORTS = (
    "deepspeed.comm.mori",
    "deepspeed.module_inject.auto_ep_layer",
    "deepspeed.runtime.quantization.config",
)


def use_plain_gloo(ranks_per_node: int) -> None:
    # DeepSpeed would compile a shared-memory transport, where the others use gloo.
    # The table is replaced, because reading it probes the compilers for half a second.
    deepspeed.ops.__compatible_ops__ = defaultdict(bool)
    # Or stage 3 would start numactl at every step, to count the devices.
    os.environ["LOCAL_SIZE"] = str(ranks_per_node)


def refresh_master_copy(weight: Any) -> None:
    """Copies a weight to the optimizer's fp32 copy. Under stage 3 it must be partitioned."""
    shard = getattr(weight, "ds_tensor", None)
    if shard is None:
        deepspeed.utils.safe_set_full_fp32_param(weight, weight.detach().float())
    else:  # safe_set_full_fp32_param fails on a weight whose size the ranks do not divide
        deepspeed.utils.safe_set_local_fp32_param(weight, shard.float())


class LossScale:
    """GradScaler's policy for fp16, applied through ZeRO's own scaling.

    The GradScaler of DeepSpeed's "torch_autocast" never hears of an overflow, so it skips for ever.
    """

    _FIRST = 2.0**16
    _STEPS_TO_DOUBLE = 2000

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._good_steps = 0
        optimizer.override_loss_scale(self._FIRST)

    def state_dict(self) -> dict[str, Any]:
        """With GradScaler's keys."""
        return {"scale": float(self._optimizer.loss_scale), "_growth_tracker": self._good_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._good_steps = state["_growth_tracker"]
        self._optimizer.override_loss_scale(state["scale"])

    def update(self) -> None:
        optimizer = self._optimizer
        if optimizer.overflow:
            self._good_steps = 0
            optimizer.override_loss_scale(optimizer.loss_scale / 2)
            return
        self._good_steps += 1
        if self._good_steps % self._STEPS_TO_DOUBLE == 0:
            optimizer.override_loss_scale(optimizer.loss_scale * 2)
