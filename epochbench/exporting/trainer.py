"""JSON for transformers' `TrainingArguments`."""

from epochbench.exporting.setup import Config, Export, Inexpressible, Setup, as_json
from epochbench.plan.choice import ddp_bucket_mib


def export(setup: Setup) -> Export:
    engine, choice, record = setup.engine, setup.choice, setup.record
    arguments: Config = {
        "per_device_train_batch_size": choice.micro_batch,
        "gradient_accumulation_steps": choice.grad_accum,
        "max_grad_norm": record.clip_norm or 0.0,  # its default is 1
        "bf16": setup.mixed_precision == "bf16",
        "fp16": setup.mixed_precision == "fp16",
        **({"use_cpu": True} if setup.is_on_cpu else {"tf32": setup.precision == "tf32"}),
        "gradient_checkpointing": choice.activation_checkpointing and engine != "fsdp",
        "dataloader_drop_last": True,
    }
    notes = list(setup.true_bf16_note())
    if arguments["gradient_checkpointing"]:
        arguments["gradient_checkpointing_kwargs"] = {"use_reentrant": False}
    if record.compile:
        arguments["torch_compile"] = True
        if setup.precision == "fp32" and not setup.is_on_cpu:
            notes.append("precision fp32: with torch_compile, Trainer turns TF32 on.")
    if engine == "ddp":
        arguments["ddp_find_unused_parameters"] = setup.engine_settings.find_unused_parameters
        if choice.bucket_scale != 1:
            arguments["ddp_bucket_cap_mb"] = ddp_bucket_mib(choice.bucket_scale)
    elif engine == "fsdp":
        arguments |= {"fsdp": True, "fsdp_config": _fsdp_config(setup)}
    elif engine == "deepspeed":
        arguments["deepspeed"] = setup.deepspeed_config_for_a_trainer()
        # As with bf16-true. Trainer refuses a config that disagrees with it.
        arguments["bf16"] = bool(arguments["deepspeed"].get("bf16", {}).get("enabled"))
    if engine in ("fsdp", "deepspeed"):
        notes += [*setup.cast_weights_note(), *setup.allowances_note()]
        if setup.is_on_cpu:
            notes.append(f"{choice.strategy}: Trainer shards only on GPUs. There, remove use_cpu.")
    return Export(as_json(arguments), notes)


def _fsdp_config(setup: Setup) -> Config:
    if setup.replicas > 1:
        raise Inexpressible("hsdp's replica on each node")
    config: Config = {
        "version": 2,
        "reshard_after_forward": setup.choice.reshards,
        "activation_checkpointing": setup.choice.activation_checkpointing,
    }
    if setup.engine_settings.block_classes:
        config["transformer_layer_cls_to_wrap"] = list(setup.engine_settings.block_classes)
    return config
