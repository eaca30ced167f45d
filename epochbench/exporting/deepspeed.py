"""DeepSpeed's JSON, for `deepspeed.initialize`."""

from epochbench.exporting.setup import Export, Inexpressible, Setup, as_json

_AUTOCAST_DTYPES = {"bf16": "bfloat16", "fp16": "float16"}


def export(setup: Setup) -> Export:
    if setup.engine != "deepspeed":
        raise Inexpressible(f"the strategy {setup.choice.strategy}")
    config = setup.deepspeed_config()
    if setup.precision in _AUTOCAST_DTYPES:
        config["torch_autocast"] = {
            "enabled": True,
            "dtype": _AUTOCAST_DTYPES[setup.precision],
            "lower_precision_safe_modules": [],  # gradients are reduced in fp32, as in the case
        }
    notes = [
        setup.micro_batch_note(),
        *setup.true_bf16_note(),
        *setup.tf32_note(),
        *setup.checkpointing_note(),
        *setup.compile_note(),
        *setup.allowances_note(),
    ]
    return Export(as_json(config), notes)
