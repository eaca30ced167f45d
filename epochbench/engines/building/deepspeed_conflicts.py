"""The settings of a user's DeepSpeed JSON that would make a case differ from its name."""

import json
from collections.abc import Iterator
from typing import Any

from epochbench.errors import InputError
from epochbench.plan.case import Case

_BATCH = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
_OFFLOAD = "offload_optimizer", "offload_param"
_OLD_OFFLOAD = "cpu_offload", "cpu_offload_param"
_SAME_WORK = "every strategy must use the workload's, or they would not do the same work"
_OTHER_STRATEGY = "it would be another strategy"
_OTHER_WORK = "it changes the work"
# No option makes these agree. Each counts if it is true, or a size above 1.
_REFUSED = {
    "fp16.enabled": "--precision fp16 is autocast with a loss scaler",
    "amp.enabled": "--precision chooses the precision",
    "torch_autocast.enabled": "--precision chooses the precision",
    "tensor_parallel.autotp_size": "--strategy tp is tensor parallelism",
    "tensor_parallel.tp.tp_size": "--strategy tp is tensor parallelism",
    "sequence_parallel_size": _OTHER_STRATEGY,
    "zero_optimization.mics_shard_size": _OTHER_STRATEGY,
    "hybrid_engine.enabled": _OTHER_STRATEGY,
    "compile.deepcompile": "--compile compiles the model",
    "autotuning.enabled": _OTHER_WORK,
    "elasticity.enabled": _OTHER_WORK,
    "curriculum_learning.enabled": _OTHER_WORK,
    "data_efficiency.enabled": _OTHER_WORK,
    "progressive_layer_drop.enabled": _OTHER_WORK,
    "quantize_training.enabled": _OTHER_WORK,
}


def refuse(case: Case, ours: dict[str, Any], merged: dict[str, Any]) -> None:
    """`merged` is the user's laid over ours."""
    if found := [f"- {conflict}." for conflict in _conflicts(case, ours, merged)]:
        title = f"--deepspeed-config disagrees with {case.strategy.name} at {case.topology}:"
        raise InputError("\n".join([title, *found]))


def _conflicts(case: Case, ours: dict[str, Any], merged: dict[str, Any]) -> Iterator[str]:
    def differing(*names: str) -> str:
        values = ((name, _at(merged, name) or 0, _at(ours, name) or 0) for name in names)
        return "; ".join(
            f'it sets "{name}" to {json.dumps(theirs)}, and the case needs {json.dumps(needed)}'
            for name, theirs, needed in values
            if theirs != needed
        )

    if said := differing(*_BATCH):
        options = _batch_options(json.loads(case.deepspeed_config or "{}"), case)
        yield f'{said}. Set the batch sizes to "auto"' + f", or use {options}" * bool(options)
    stage, offloads = _at(merged, "zero_optimization.stage"), _offloads(merged)
    names = [f"zero_optimization.{name}.device" for name in _OFFLOAD]
    names += [f"zero_optimization.{name}" for name in _OLD_OFFLOAD]
    if said := differing("zero_optimization.stage", *names * (offloads != _offloads(ours))):
        has_offload = _offloads(json.loads(case.deepspeed_config or "{}")) and stage != 1
        name = f"deepspeed_zero{stage}" + "_offload" * has_offload
        agrees = stage in (1, 2, 3) and name != case.strategy.name
        yield f"{said}. Remove that" + f", or use --strategy {name}" * agrees
    wants_bf16 = _at(merged, "bfloat16.enabled") or _at(merged, "bf16.enabled")
    if bool(wants_bf16) != case.numerics.is_native:
        option = "--precision bf16-native" if wants_bf16 else "another --precision"
        yield f'it turns "bf16" {"on" if wants_bf16 else "off"}. Remove that, or use {option}'
    if said := differing("gradient_clipping"):
        yield f'{said}. Set it to "auto", or change the workload\'s clip_norm'
    for name in ("optimizer", "scheduler"):
        if name in merged:
            yield f'it sets "{name}". Remove it: {_SAME_WORK}'
    if _at(merged, "zero_optimization.reflow") is not None:
        yield (
            'it sets "zero_optimization.reflow". Remove it: that replaces the workload\'s '
            "optimizer, and its ranks unpickle what they get from the network"
        )
    for name, why in _REFUSED.items():
        if (value := _at(merged, name)) is True or (isinstance(value, int | float) and value > 1):
            yield f'it sets "{name}" to {json.dumps(value)}. Remove it: {why}'


def _batch_options(theirs: dict[str, Any], case: Case) -> str:
    """Empty if the three contradict each other, or are no counts."""
    given = [None if theirs.get(name) == "auto" else theirs.get(name) for name in _BATCH]
    if not all(value is None or (isinstance(value, int) and value > 0) for value in given):
        return ""
    total, micro, parts = given
    if total and micro and not parts:
        parts = max(1, total // (micro * case.ranks))
    options = [f"--grad-accum {parts}"] if parts else []
    each = micro and micro * (parts or case.grad_accum)
    if total and each:
        if total % each:
            return ""
        options.append(f"--topology 1x{total // each}")
    if batch := total or each:
        options.insert(0, f"--batch {batch} --batch-mode {'global' if total else 'per-device'}")
    return " ".join(options)


def _offloads(config: dict[str, Any]) -> bool:
    zero = config.get("zero_optimization") or {}
    devices = {str(_at(zero, f"{name}.device")) for name in _OFFLOAD}
    return bool(devices & {"cpu", "nvme"}) or any(zero.get(name) is True for name in _OLD_OFFLOAD)


def _at(config: Any, name: str) -> Any:
    for key in name.split("."):
        config = config.get(key) if isinstance(config, dict) else None
    return config
