"""Python that trains under a case's engine in a user's own script."""

import textwrap
from collections.abc import Sequence

from epochbench.plan.case import Case

_FABRIC_PRECISION = {"bf16": "bf16-mixed", "fp16": "16-mixed"}
_IMPORTS = "import torch", "from torch.utils.data import DataLoader, DistributedSampler"


def fabric(case: Case, strategy: str, *, first: Sequence[str] = (), fp16: bool = True) -> str:
    """`strategy` is an expression. `fp16` is whether Fabric offers that precision under it."""
    by_hand = case.precision == "fp16" and not fp16
    precision = "32-true" if by_hand else _FABRIC_PRECISION.get(case.precision, "32-true")
    topology = case.topology
    how = "srun, with one task a device" if topology.nodes > 1 else "python"
    lines = [
        f"# Start this with {how}.",
        *_IMPORTS,
        "from lightning.fabric import Fabric",
        *first,
        *_tf32(case),
        "",
        f'fabric = Fabric(accelerator="{case.device}", num_nodes={topology.nodes}, '
        f'devices={topology.per_node}, precision="{precision}",',
        f"                strategy={strategy})",
        "fabric.launch()",
        "model = fabric.setup_module(model)",
        "optimizer = fabric.setup_optimizers(make_optimizer(model.parameters()))",
    ]
    if by_hand:
        lines.append("# Train under torch.autocast in float16, with a GradScaler.")
    # Not setup_dataloaders, which gives all ranks of a sharded model the same samples.
    return "\n".join([*lines, *_loop(case, "fabric.world_size, fabric.global_rank", _step(case))])


def deepspeed(case: Case, config: str) -> str:
    """`config` is an expression."""
    topology = case.topology
    lines = [
        f"# Start this with torchrun --nnodes={topology.nodes} "
        f"--nproc-per-node={topology.per_node}.",
        "import deepspeed",
        *_IMPORTS,
        "from lightning.fabric.utilities import move_data_to_device",
        *_tf32(case),
        "",
        "config = " + textwrap.indent(config, " " * len("config = ")).lstrip(),
        "optimizer = make_optimizer(model.parameters())",
        "model, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)",
    ]
    if case.precision in _FABRIC_PRECISION:
        lines.append(f"# Compute in {case.precision} with torch.autocast, inside `forward`.")
    step = ["model.backward(loss(model, move_data_to_device(batch, model.device)))", "model.step()"]
    return "\n".join([*lines, *_loop(case, "model.world_size, model.global_rank", step)])


def _step(case: Case) -> list[str]:
    loss, parts = "loss(model, fabric.to_device(batch))", case.grad_accum
    update = ["optimizer.step()", "optimizer.zero_grad()"]
    if norm := case.recipe.clip_norm:
        update.insert(0, f"fabric.clip_gradients(model, optimizer, max_norm={norm:g})")
    if parts == 1:
        return [f"fabric.backward({loss})", *update]
    return [
        f"with fabric.no_backward_sync(model, enabled=number % {parts} > 0):",
        f"    fabric.backward({loss} / {parts})",
        f"if number % {parts} == 0:",
        *(f"    {line}" for line in update),
    ]


def _loop(case: Case, place: str, step: Sequence[str]) -> list[str]:
    is_counted = any("number" in line for line in step)
    batches = "number, batch in enumerate(loader, start=1)" if is_counted else "batch in loader"
    return [
        "",
        f"sampler = DistributedSampler(dataset, {place})",
        f"loader = DataLoader(dataset, {case.micro_batch}, sampler=sampler, drop_last=True)",
        "for epoch in range(epochs):",
        "    sampler.set_epoch(epoch)",
        f"    for {batches}:",
        *(f"        {line}" for line in step),
    ]


def _tf32(case: Case) -> list[str]:
    flags = "torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32"
    return ["", f"{flags} = {case.precision == 'tf32'}"] if case.device == "cuda" else []
