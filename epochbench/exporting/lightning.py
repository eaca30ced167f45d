"""The arguments of Lightning's `Trainer`, as JSON. An object has a class_path and init_args."""

from collections.abc import Iterator

from epochbench.exporting.setup import Config, Export, Inexpressible, Setup, as_json
from epochbench.plan.choice import ddp_bucket_mib

_PRECISIONS = {
    "fp32": "32-true",
    "tf32": "32-true",
    "bf16": "bf16-mixed",
    "fp16": "16-mixed",
    "bf16-native": "bf16-mixed",
    "bf16-true": "bf16-true",
}


def export(setup: Setup) -> Export:
    record = setup.record
    arguments: Config = {
        "accelerator": record.device,
        "num_nodes": record.topology.nodes,
        "devices": record.topology.per_node,
        "strategy": _strategy(setup),
        "precision": _precision(setup),
        "accumulate_grad_batches": setup.choice.grad_accum,
        "gradient_clip_val": record.clip_norm,
    }
    notes = list(_notes(setup))
    if isinstance(arguments["strategy"], dict):
        notes.append("strategy: build it with lightning.pytorch.cli.instantiate_class((), ...).")
    return Export(as_json(arguments), notes)


def _precision(setup: Setup) -> str:
    if setup.precision == "fp16" and (setup.engine == "fsdp" or setup.is_on_cpu):
        raise Inexpressible("fp16 on CPUs" if setup.is_on_cpu else "fp16 under FSDP2")
    if setup.precision not in _PRECISIONS:
        raise Inexpressible(f"the precision {setup.precision}")
    return _PRECISIONS[setup.precision]


def _strategy(setup: Setup) -> str | Config:
    if setup.engine == "single":
        return "auto"
    if setup.engine == "deepspeed":
        config = setup.deepspeed_config_for_a_trainer()
        del config["gradient_accumulation_steps"]  # Lightning insists on setting that itself
        return _object("DeepSpeedStrategy", config=config)
    if setup.engine == "fsdp":
        if setup.replicas > 1:
            raise Inexpressible("hsdp's replica on each node")
        devices = setup.record.topology.devices
        return _object("ModelParallelStrategy", data_parallel_size=devices, tensor_parallel_size=1)
    finds_unused = setup.engine_settings.find_unused_parameters
    bucket_mib = ddp_bucket_mib(setup.choice.bucket_scale)
    if not bucket_mib:
        return "ddp_find_unused_parameters_true" if finds_unused else "ddp"
    ddp = {"bucket_cap_mb": bucket_mib, "find_unused_parameters": finds_unused}
    return _object("DDPStrategy", **ddp)


def _object(name: str, **arguments: object) -> Config:
    return {"class_path": f"lightning.pytorch.strategies.{name}", "init_args": arguments}


def _notes(setup: Setup) -> Iterator[str]:
    yield setup.micro_batch_note()
    yield from setup.tf32_note()
    yield from setup.checkpointing_note()
    yield from setup.compile_note()
    if setup.engine == "fsdp":
        options = ['mesh=self.device_mesh["data_parallel"]']
        if not setup.choice.reshards:
            options.append("reshard_after_forward=False")
        if setup.precision == "bf16-native":
            options.append("mp_policy=MixedPrecisionPolicy(torch.bfloat16)")
        yield (
            f"sharding: in configure_model, call fully_shard(module, {', '.join(options)}) on each "
            f"{setup.block_names}, and then on the model."
        )
    if setup.engine == "deepspeed":
        yield from setup.cast_weights_note()
        if setup.is_on_cpu:
            yield f"{setup.choice.strategy}: Lightning runs DeepSpeed only on GPUs."
    if setup.engine in ("fsdp", "deepspeed"):
        yield from setup.allowances_note()
