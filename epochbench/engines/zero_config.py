"""DeepSpeed's configuration for a case, and a user's JSON laid over it."""

import json
from typing import Any

from epochbench.accelerator import ACCELERATORS
from epochbench.engines import deepspeed_conflicts
from epochbench.errors import InputError
from epochbench.plan.case import Case

Config = dict[str, Any]

_LARGEST_BUCKET = 50_000_000  # elements
_SMALLEST_BUCKET = 500_000
_BUCKETS_PER_MODEL = 16


def build(
    case: Case, *, stage: int, offload: bool, clip_norm: float | None, parameters: int
) -> Config:
    defaults = _defaults(case, stage, offload, clip_norm, parameters)
    overrides = json.loads(case.deepspeed_config or "{}")
    merged = _overlay(defaults, overrides)
    deepspeed_conflicts.refuse(case, defaults, merged)
    return merged


def _defaults(
    case: Case, stage: int, offload: bool, clip_norm: float | None, parameters: int
) -> Config:
    # With DeepSpeed's defaults, the buffers outweigh a small model and sharding saves nothing.
    bucket = min(_LARGEST_BUCKET, max(_SMALLEST_BUCKET, parameters // _BUCKETS_PER_MODEL))
    bucket = int(bucket * case.bucket_scale)
    bucket -= bucket % 1000  # DeepSpeed wants it aligned
    has_streams = ACCELERATORS[case.device].has_streams
    zero: Config = {
        "stage": stage,
        "overlap_comm": has_streams,
        "reduce_bucket_size": bucket,
        "allgather_bucket_size": bucket,
    }
    if stage == 3:
        zero |= {
            "sub_group_size": bucket,
            "stage3_prefetch_bucket_size": bucket,
            "stage3_max_live_parameters": 2 * bucket,
            "stage3_max_reuse_distance": 2 * bucket,
        }
    if offload:
        targets = ["offload_optimizer", "offload_param"] if stage == 3 else ["offload_optimizer"]
        zero |= {target: {"device": "cpu", "pin_memory": has_streams} for target in targets}
    return {
        "train_batch_size": case.global_batch,
        "train_micro_batch_size_per_gpu": case.micro_batch,
        "gradient_accumulation_steps": case.grad_accum,
        "gradient_clipping": clip_norm or 0.0,  # DeepSpeed alone clips by default
        "zero_optimization": zero,
        **_precision(case),
        # The workload's own optimizer, which also needs no compiler.
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        # This timer waits for the GPU at every step.
        "timers": {"throughput": {"enabled": False}},
    }


def has_bf16_state(case: Case) -> bool:
    """With LoRA the optimizer has only the adapters, which stay in fp32."""
    return case.numerics.casts_weights and not case.lora


def _precision(case: Case) -> Config:
    if has_bf16_state(case):  # by default, ZeRO would keep a master copy and moments in fp32
        in_bf16 = {"bf16_master_weights_and_grads": True, "bf16_optimizer_states": True}
        return {"bf16": {"enabled": True, **in_bf16}}
    return {"bf16": {"enabled": True}} if case.numerics.is_native else {}


def _overlay(defaults: Config, overrides: Config, prefix: str = "") -> Config:
    merged = dict(defaults)
    for key, value in overrides.items():
        if value == "auto":  # as in configurations written for Hugging Face's Trainer
            continue
        default = defaults.get(key)
        if isinstance(value, dict):
            value = _overlay(default if isinstance(default, dict) else {}, value, f"{prefix}{key}.")
        elif isinstance(default, dict):
            raise InputError(f'--deepspeed-config: "{prefix}{key}" must be an object, in braces.')
        merged[key] = value
    return merged
