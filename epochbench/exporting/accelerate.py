"""The YAML of `accelerate launch --config_file`."""

import json
from collections.abc import Iterator

import yaml

from epochbench.exporting.setup import Config, Export, Setup
from epochbench.plan.choice import ddp_bucket_mib


def export(setup: Setup) -> Export:
    engine, topology = setup.engine, setup.record.topology
    is_distributed = topology.devices > 1
    replicated = ("MULTI_CPU" if setup.is_on_cpu else "MULTI_GPU") if is_distributed else "NO"
    config: Config = {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": {"fsdp": "FSDP", "deepspeed": "DEEPSPEED"}.get(engine, replicated),
        "num_machines": topology.nodes,
        "num_processes": topology.devices,
        "use_cpu": setup.is_on_cpu,
    }
    if engine == "deepspeed":  # Accelerate then refuses a mixed_precision of its own
        config["deepspeed_config"] = {
            # It takes the JSON itself in place of a path.
            "deepspeed_config_file": json.dumps(setup.deepspeed_config_for_a_trainer()),
            "deepspeed_multinode_launcher": "standard",
            "zero3_init_flag": False,
        }
    else:
        config["mixed_precision"] = setup.mixed_precision or "no"
    if engine == "fsdp":
        config |= _fsdp(setup)
    return Export(yaml.safe_dump(config, sort_keys=False), list(_notes(setup)))


def _fsdp(setup: Setup) -> Config:
    fsdp: Config = {
        "fsdp_version": 2,
        "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
        "fsdp_reshard_after_forward": setup.choice.reshards,
        "fsdp_activation_checkpointing": setup.choice.activation_checkpointing,
        "fsdp_cpu_ram_efficient_loading": False,
    }
    if setup.engine_settings.block_classes:
        fsdp["fsdp_transformer_layer_cls_to_wrap"] = ",".join(setup.engine_settings.block_classes)
    if setup.replicas == 1:
        return {"fsdp_config": fsdp}
    mesh = {
        "parallelism_config_dp_replicate_size": setup.replicas,
        "parallelism_config_dp_shard_size": setup.record.topology.per_node,
    }
    return {"fsdp_config": fsdp, "parallelism_config": mesh}


def _notes(setup: Setup) -> Iterator[str]:
    engine, choice, record = setup.engine, setup.choice, setup.record
    yield setup.micro_batch_note()
    if engine != "deepspeed":
        if choice.grad_accum > 1:
            yield f"accumulation: give Accelerator gradient_accumulation_steps={choice.grad_accum}."
        if record.clip_norm:
            yield f"clipping: call accelerator.clip_grad_norm_ with {record.clip_norm:g}."
    if engine != "fsdp":
        yield from setup.checkpointing_note()
    if engine == "ddp":
        options = []
        if choice.bucket_scale != 1:
            options.append(f"bucket_cap_mb={ddp_bucket_mib(choice.bucket_scale)}")
        if setup.engine_settings.find_unused_parameters:
            options.append("find_unused_parameters=True")
        if options:
            yield f"DDP: give Accelerator DistributedDataParallelKwargs({', '.join(options)})."
    yield from setup.true_bf16_note()
    yield from setup.tf32_note()
    yield from setup.compile_note()  # its dynamo_config would also turn TF32 on
    if engine in ("fsdp", "deepspeed"):
        yield from setup.cast_weights_note()
        yield from setup.allowances_note()
        if setup.is_on_cpu:
            yield f"{choice.strategy}: Accelerate shards only on GPUs. There, set use_cpu to false."
    elif setup.is_on_cpu and record.topology.devices > 1:
        yield "on CPUs, accelerate launch starts one process: add an mpirun_config for the others."
    if record.topology.nodes > 1:
        yield "on each node, add --machine_rank, --main_process_ip and --main_process_port."
