"""The settings of a user's DeepSpeed JSON that would make a case differ from its name."""

import json
from collections.abc import Iterator
from typing import Any

from epochbench.errors import InputError
from epochbench.plan.case import Case

_BATCH = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
_BF16_STATE = "bf16.bf16_master_weights_and_grads", "bf16.bf16_optimizer_states"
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


def refuse(case: Case, defaults: dict[str, Any], merged: dict[str, Any]) -> None:
    """`merged` is the user's config laid over the case's `defaults`."""
    lines = [f"- {conflict}." for conflict in _conflicts(case, defaults, merged)]
    if lines:
        title = f"--deepspeed-config disagrees with {case.strategy.name} at {case.topology}:"
        raise InputError("\n".join([title, *lines]))


def _conflicts(case: Case, defaults: dict[str, Any], merged: dict[str, Any]) -> Iterator[str]:
    user_config = json.loads(case.deepspeed_config or "{}")

    def differences(*names: str) -> str:
        values = ((name, _at(merged, name) or 0, _at(defaults, name) or 0) for name in names)
        return "; ".join(
            f'it sets "{name}" to {json.dumps(given)}, and the case needs {json.dumps(needed)}'
            for name, given, needed in values
            if given != needed
        )

    batch_conflict = differences(*_BATCH)
    if batch_conflict:
        fix = 'Set the batch sizes to "auto"'
        options = _batch_options(user_config, case)
        if options:
            fix += f", or use {options}"
        yield f"{batch_conflict}. {fix}"

    strategy_keys = ["zero_optimization.stage"]
    if _offloads(merged) != _offloads(defaults):
        strategy_keys += [f"zero_optimization.{name}.device" for name in _OFFLOAD]
        strategy_keys += [f"zero_optimization.{name}" for name in _OLD_OFFLOAD]
    strategy_conflict = differences(*strategy_keys)
    if strategy_conflict:
        stage = _at(merged, "zero_optimization.stage")
        strategy = f"deepspeed_zero{stage}"
        if _offloads(user_config) and stage != 1:
            strategy += "_offload"
        fix = "Remove that"
        if stage in (1, 2, 3) and strategy != case.strategy.name:
            fix += f", or use --strategy {strategy}"
        yield f"{strategy_conflict}. {fix}"

    wants_bf16 = _at(merged, "bfloat16.enabled") or _at(merged, "bf16.enabled")
    state_conflict = differences(*_BF16_STATE)
    if bool(wants_bf16) != bool(_at(defaults, "bf16.enabled")):
        option = "--precision bf16-native" if wants_bf16 else "another --precision"
        yield f'it turns "bf16" {"on" if wants_bf16 else "off"}. Remove that, or use {option}'
    elif state_conflict:
        yield f"{state_conflict}. Remove that: --precision bf16-true keeps the state in bf16"
    clipping_conflict = differences("gradient_clipping")
    if clipping_conflict:
        yield f'{clipping_conflict}. Set it to "auto", or change the workload\'s clip_norm'
    for name in ("optimizer", "scheduler"):
        if name in merged:
            yield f'it sets "{name}". Remove it: {_SAME_WORK}'
    if _at(merged, "zero_optimization.reflow") is not None:
        yield (
            'it sets "zero_optimization.reflow". Remove it: that replaces the workload\'s '
            "optimizer, and its ranks unpickle what they get from the network"
        )
    for name, why in _REFUSED.items():
        value = _at(merged, name)
        if value is True or (isinstance(value, int | float) and value > 1):
            yield f'it sets "{name}" to {json.dumps(value)}. Remove it: {why}'


def _batch_options(user_config: dict[str, Any], case: Case) -> str:
    """The options that agree with a config's batch sizes. Empty if no options would.

    global batch = micro-batch x accumulation steps x ranks
    """
    sizes = [None if user_config.get(name) == "auto" else user_config.get(name) for name in _BATCH]
    if not all(size is None or (isinstance(size, int) and size > 0) for size in sizes):
        return ""
    global_batch, micro_batch, grad_accum = sizes
    if global_batch and micro_batch and not grad_accum:
        grad_accum = max(1, global_batch // (micro_batch * case.ranks))
    device_batch = micro_batch * (grad_accum or case.grad_accum) if micro_batch else None

    options = []
    if global_batch:
        options.append(f"--batch {global_batch} --batch-mode global")
    elif device_batch:
        options.append(f"--batch {device_batch} --batch-mode per-device")
    if grad_accum:
        options.append(f"--grad-accum {grad_accum}")
    if global_batch and device_batch:
        if global_batch % device_batch:
            return ""
        options.append(f"--topology 1x{global_batch // device_batch}")
    return " ".join(options)


def _offloads(config: dict[str, Any]) -> bool:
    zero = config.get("zero_optimization") or {}
    devices = {str(_at(zero, f"{name}.device")) for name in _OFFLOAD}
    return bool(devices & {"cpu", "nvme"}) or any(zero.get(name) is True for name in _OLD_OFFLOAD)


def _at(config: Any, name: str) -> Any:
    for key in name.split("."):
        config = config.get(key) if isinstance(config, dict) else None
    return config
