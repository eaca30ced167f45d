"""Python that trains in a user's own script as a case trained here."""

import json
import textwrap
from collections.abc import Iterable, Iterator, Sequence

from torch import nn

from epochbench.engines.objective import AUTOCAST_DTYPES
from epochbench.engines.strategy import Strategy

_LIST = textwrap.TextWrapper(
    96, subsequent_indent=" " * 10, break_long_words=False, break_on_hyphens=False
)


def fabric(
    engine: Strategy,
    strategy: str,
    *,
    imports: Sequence[str] = (),
    helpers: Sequence[str] = (),
    shards: bool = False,
    skips_sync: bool = False,
    splits: bool = False,
) -> str:
    """`strategy` is an expression. `helpers` may use BLOCKS if the engine `shards`.

    An engine that `splits` layers has plain and distributed tensors among its weights.
    """
    case = engine.case
    topology = case.topology
    launcher = "srun, with one task a device" if topology.nodes > 1 else "python"
    lines = [
        f"# Start this with {launcher}.",
        *_imports(engine, "from lightning.fabric import Fabric", *imports),
        *_network(engine, owns_weights=shards, needs_blocks=shards),
        *helpers,
        "",
        f'fabric = Fabric(accelerator="{case.device}", num_nodes={topology.nodes}, '
        f"devices={topology.per_node},",
        f"                strategy={strategy})",
        "fabric.launch()",
        "model = fabric.setup_module(network)",
        "optimizer = make_optimizer(model.parameters())",
    ]
    if case.numerics.scales_loss:
        lines.append(f'scaler = torch.amp.GradScaler("{case.device}")')
    return "\n".join([*lines, *_loop(engine, "fabric", _fabric_step(engine, skips_sync, splits))])


def deepspeed(engine: Strategy, config: str) -> str:
    """`config` is an expression."""
    case = engine.case
    topology = case.topology
    mover = "from lightning.fabric.utilities import move_data_to_device"
    lines = [
        f"# Start this with torchrun --nnodes={topology.nodes} "
        f"--nproc-per-node={topology.per_node}.",
        *_imports(engine, "import deepspeed", mover),
        *_network(engine, owns_weights=True, needs_blocks=False),
    ]
    autocast = _autocast(engine)
    if autocast:  # DeepSpeed turns off an autocast that is outside its engine
        lines.append(f"network.forward = {autocast}(network.forward)")
    lines += [
        "",
        "config = " + textwrap.indent(config, " " * len("config = ")).lstrip(),
        "optimizer = make_optimizer(network.parameters())",
        "model, zero, *_ = deepspeed.initialize(model=network, optimizer=optimizer, config=config)",
    ]
    step = ["model.backward(loss(model, move_data_to_device(batch, model.device)))", "model.step()"]
    if case.numerics.scales_loss:
        lines.append("zero.override_loss_scale(2.0**15)")  # the loss is fp16, and 2**16 is not
        ends_step = f"number % {case.grad_accum} == 0 and " if case.grad_accum > 1 else ""
        step += _under(
            f"if {ends_step}zero.overflow:", ["zero.override_loss_scale(zero.loss_scale / 2)"]
        )
    return "\n".join([*lines, *_loop(engine, "model", step)])


def shard_function(body: Iterable[str]) -> list[str]:
    """The function that Fabric's ModelParallelStrategy takes, as one of the `helpers`."""
    return ["", *_under("def shard(network, mesh):", [*body, "return network"])]


def _imports(engine: Strategy, *more: str) -> Iterator[str]:
    yield from ("import torch", "from torch.utils.data import DataLoader, DistributedSampler")
    if engine.case.activation_checkpointing:
        yield "from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as ckpt"
    yield from more


def _network(engine: Strategy, *, owns_weights: bool, needs_blocks: bool) -> Iterator[str]:
    case = engine.case
    modules = dict(engine.objective.network.named_modules())
    yield ""
    yield from engine.accelerator.precision_code(case.precision)
    yield f"torch.manual_seed({case.seed})  # every rank must start from the same weights"
    yield "network = make_model()"
    if case.numerics.casts_weights:
        yield "for name, weight in network.named_parameters():"
        yield '    if "lora_" not in name:  # adapters stay in fp32'
        yield "        weight.data = weight.data.bfloat16()"
    if engine.objective.in_bf16 or case.numerics.casts_weights:
        yield "# The weights compute in bf16, so cast any floats in a batch to that."
    if needs_blocks or case.activation_checkpointing:
        blocks = set(engine.objective.blocks)
        names = json.dumps([name for name, module in modules.items() if module in blocks])
        yield from _LIST.wrap(f"BLOCKS = {names}")
    if case.activation_checkpointing:
        wrap = "network.set_submodule(name, ckpt.checkpoint_wrapper(network.get_submodule(name)))"
        yield from _under("for name in BLOCKS:", [wrap])
    if owns_weights and any(isinstance(module, nn.RNNBase) for module in modules.values()):
        keep = "module.flatten_parameters = lambda: None  # or cuDNN would move the weights"
        only_recurrent = _under("if isinstance(module, torch.nn.RNNBase):", [keep])
        yield from _under("for module in network.modules():", only_recurrent)


def _fabric_step(engine: Strategy, skips_sync: bool, splits: bool) -> list[str]:
    case = engine.case
    grad_accum = case.grad_accum
    is_scaled = case.numerics.scales_loss
    norm = case.recipe.clip_norm
    mean = ".mean()" if case.one_process else ""
    share = f" / {grad_accum}" if grad_accum > 1 else ""
    passes = [f"value = loss(model, fabric.to_device(batch)){mean}{share}"]
    autocast = _autocast(engine)
    if autocast:
        passes = _under(f"with {autocast}:", passes)
    passes.append(f"fabric.backward({'scaler.scale(value)' if is_scaled else 'value'})")

    update = []
    if norm:
        if is_scaled:
            update.append("scaler.unscale_(optimizer)")
        clip = f"torch.nn.utils.clip_grad_norm_(model.parameters(), {norm:g})"
        update += _clip_split_weights(norm) if splits else [clip]
    update += ["scaler.step(optimizer)", "scaler.update()"] if is_scaled else ["optimizer.step()"]
    update.append("optimizer.zero_grad()")
    if splits:
        update = _under("with implicit_replication():", update)
    if grad_accum == 1:
        return [*passes, *update]
    if skips_sync:
        passes = _under(f"with fabric.no_backward_sync(model, number % {grad_accum} > 0):", passes)
    return [*passes, *_under(f"if number % {grad_accum} == 0:", update)]


def _clip_split_weights(norm: float) -> list[str]:
    return [
        "norms = [w.grad.norm() for w in model.parameters() if w.grad is not None]",
        'norms = [n.full_tensor() if hasattr(n, "full_tensor") else n for n in norms]',
        "total = torch.stack(norms).norm()",
        f"torch.nn.utils.clip_grads_with_norm_(model.parameters(), {norm:g}, total, foreach=False)",
    ]


def _loop(engine: Strategy, owner: str, step: Iterable[str]) -> Iterator[str]:
    """`owner` is the variable that has `global_rank` and `world_size`."""
    case = engine.case
    workload = engine.workload
    grad_accum = case.grad_accum
    if case.compile:
        yield "network.compile()"
    yield ""
    for name in ("collate", "schedule", "parameter_group", "after_step", "tokens"):
        if getattr(workload, name):
            yield f"# Add your workload's {name} here."
    if workload.find_unused_parameters and case.strategy.name != "ddp" and case.ranks > 1:
        yield "# Your ranks use different weights: see epochbench/engines/unused_weights.py."
    if engine.hazards and engine.takes_deepspeed_config:
        yield f"# Here {engine.remarks()[0]}: see epochbench/engines/zero.py."
    # Not Fabric's setup_dataloaders, which gives all ranks of a sharded model the same samples.
    group = f" // {case.ranks_per_batch}" if case.ranks_per_batch > 1 else ""
    place = f"{owner}.world_size{group}, {owner}.global_rank{group}"
    yield f"sampler = DistributedSampler(dataset, {place})"
    yield f"loader = DataLoader(dataset, {case.micro_batch}, sampler=sampler, drop_last=True)"
    batches = "for batch in loader:"
    if grad_accum > 1:  # whole steps only
        numbers = f"range(1, len(loader) // {grad_accum} * {grad_accum} + 1)"
        batches = f"for number, batch in zip({numbers}, loader):"
    epoch = ["sampler.set_epoch(epoch)", *_under(batches, step)]
    yield from _under("for epoch in range(epochs):", epoch)


def _autocast(engine: Strategy) -> str | None:
    dtype = AUTOCAST_DTYPES.get(engine.case.precision)
    if not dtype or engine.objective.in_bf16:
        return None
    return f'torch.autocast("{engine.case.device}", {dtype})'


def _under(head: str, body: Iterable[str]) -> list[str]:
    return [head, *(f"    {line}" for line in body)]
