"""When no plan fits, finds the changes with which one would."""

from collections.abc import Iterator, Sequence
from typing import Any

from epochbench import text
from epochbench.errors import InputError
from epochbench.plan import matrix
from epochbench.plan.case import Case
from epochbench.plan.source import find_strategy
from epochbench.plan.topology import Topology
from epochbench.planner import search
from epochbench.planner.local import Planner
from epochbench.planner.plans import Plan
from epochbench.workload import DECLARED_SETTINGS

_LORA_RANK = 16
_SHORTEST_LENGTH = 128
_DEVICES_PER_NODE = 8
_MOST_NODES = 128


def find(planner: Planner, given: matrix.Given, plans: Sequence[Plan]) -> Iterator[str]:
    """Each remedy is estimated, from the plan that comes nearest to fitting."""
    nearest = min(plans, key=lambda plan: plan.estimate.needed_bytes)
    case = nearest.case
    fixed = {**given, "model": [case.model], "strategy": [case.strategy]}
    fixed |= {name: [getattr(case, name)] for name in ("topology", "precision", "device", "batch")}
    fixed |= {name: getattr(case, name) for name in DECLARED_SETTINGS if getattr(case, name)}
    fixed["grad_accum"] = [case.batch // case.recipe.min_batch_size]
    if case.batch_mode == "global" or case.batch % case.recipe.min_batch_size:
        del fixed["grad_accum"]
    # A model may have no blocks to checkpoint.
    has_tried = any(plan.case.activation_checkpointing for plan in plans)
    fixed["activation_checkpointing"] = [True] if has_tried else [False, True]

    for what, alternatives in _alternatives(nearest):
        for changes in alternatives:
            try:
                rows = search.rows(planner, fixed | {name: [changes[name]] for name in changes})
            except InputError:  # such as a model that takes no adapters
                break
            fitting = [row for row in rows if row.estimate and row.estimate.fits]
            if fitting:
                row = fitting[0]
                assert row.estimate
                options = _options(changes, case, row.case)
                yield f"{what}: {options}, which needs {text.size(row.estimate.needed_bytes)}"
                break


def _alternatives(nearest: Plan) -> Iterator[tuple[str, list[dict[str, Any]]]]:
    """For each remedy, its changes to the settings, with the mildest first."""
    case, estimate = nearest.case, nearest.estimate
    can_checkpoint = not case.activation_checkpointing and estimate.parts["activations"]
    if can_checkpoint or case.micro_batch > case.recipe.min_batch_size:
        yield "smaller passes", [{}]
    fsdp = find_strategy("fsdp")
    if case.strategy != fsdp and case.topology.devices > 1:
        yield "sharding", [{"strategy": fsdp}]
    yield "more devices", [{"strategy": fsdp, "topology": size} for size in _larger(case.topology)]
    # Each of the others takes a new trace, so it is tried only if the weights allow. An engine
    # holds up to 6 bytes of a weight, where fp32 takes 4 and bf16 takes 2.
    weight_bytes, capacity_bytes = estimate.parts["weights"], estimate.capacity_bytes
    lasting_bytes = weight_bytes + estimate.parts["optimizer_state"]
    in_bf16 = {"precision": "bf16-true"}
    if not case.numerics.casts_weights and lasting_bytes / 3 < capacity_bytes:
        yield "weights in bf16", [in_bf16]
    if not case.recipe.seq_len:
        return
    if not case.lora:
        lora: dict[str, Any] = {"lora": _LORA_RANK}
        options = [lora] if weight_bytes / 1.5 < capacity_bytes else []
        if not case.numerics.casts_weights and weight_bytes / 3 < capacity_bytes:
            options.append(lora | in_bf16)
        yield "LoRA", options
    # Only the activations shrink with the length.
    excess_bytes = estimate.needed_bytes - capacity_bytes
    if excess_bytes < estimate.parts["activations"]:
        lengths = (2**power for power in reversed(range((case.recipe.seq_len - 1).bit_length())))
        yield "a shorter length", [{"seq_len": n} for n in lengths if n >= _SHORTEST_LENGTH]


def _larger(topology: Topology) -> Iterator[Topology]:
    per_node, nodes = topology.per_node, topology.nodes
    while nodes < _MOST_NODES:
        if per_node < _DEVICES_PER_NODE and nodes == 1:
            per_node = min(2 * per_node, _DEVICES_PER_NODE)
        else:
            nodes *= 2
        yield Topology(nodes=nodes, per_node=per_node)


def _options(changes: dict[str, Any], before: Case, after: Case) -> str:
    values = {name: getattr(value, "name", value) for name, value in changes.items()}
    if after.strategy == before.strategy:
        values.pop("strategy", None)
    if after.grad_accum != before.grad_accum:
        values["grad_accum"] = after.grad_accum
    options = [f"--{name.replace('_', '-')} {value}" for name, value in values.items()]
    if after.activation_checkpointing and not before.activation_checkpointing:
        options.append("--activation-checkpointing")
    return " ".join(options)
