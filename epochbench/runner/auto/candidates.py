"""The settings that a search may choose between."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from epochbench.errors import InputError
from epochbench.plan import matrix
from epochbench.plan.case import Case
from epochbench.plan.choice import Choice
from epochbench.plan.source import find_strategy
from epochbench.runner.context import RunContext

_BUCKET_SCALES = 1, 0.25, 4
_LEAST_GROWTH = 1.5  # from one number of passes to the next


def choices(run: RunContext, auto: Case) -> list[Choice]:
    """Those that can run here. Plain ddp comes first."""
    found: list[Choice] = []
    refusals = []
    for engine in _engines(auto):
        proposed = list(_proposed(run, auto, engine))
        # A --deepspeed-config may fix the stage or the micro-batch, and refuses any other.
        is_configured = auto.deepspeed_config and engine.startswith("deepspeed")
        groups = [[choice] for choice in proposed] if is_configured else [proposed]
        for group in filter(None, groups):
            try:
                found += _runnable(run, auto, group)
            except InputError as error:
                if not is_configured:
                    raise
                refusals.append(error)
    if refusals and not any(choice.strategy.startswith("deepspeed") for choice in found):
        raise refusals[0]
    return [variant for choice in found for variant in _with_knobs(choice, auto)]


def _engines(auto: Case) -> list[str]:
    """Without those that would only repeat another on this hardware."""
    topology = auto.topology
    engines = ["ddp"]
    if topology.devices > 1:
        engines += ["deepspeed_zero1", "deepspeed_zero2", "fsdp", "deepspeed_zero3"]
        engines += ["tp", "cp", "pp", "ep"]
    if topology.nodes > 1 and topology.per_node > 1:
        engines.append("hsdp")
    if topology.per_node > 1 and topology.devices > 2:
        engines += ["fsdp_tp", "fsdp_cp", "fsdp_pp"]
    if auto.device == "cuda":
        engines += ["deepspeed_zero2_offload", "deepspeed_zero3_offload"]
    return engines


def _proposed(run: RunContext, auto: Case, engine: str) -> Iterator[Choice]:
    plain = Choice.plain(auto, engine)
    probe = plain.applied_to(auto).model_copy(update={"deepspeed_config": None})
    (axes,) = run.inspector.review(probe.strategy, [probe]).axes
    samples = auto.global_batch * axes.ranks_per_batch // auto.topology.devices  # a rank's
    is_fixed = "grad_accum" in run.options.settings
    passes = [auto.grad_accum] if is_fixed else pass_counts(samples)
    checkpointing = [True] if auto.activation_checkpointing else [False, True]
    for is_checkpointed, grad_accum in itertools.product(checkpointing, passes):
        yield Choice(
            strategy=engine,
            micro_batch=samples // grad_accum,
            grad_accum=grad_accum,
            activation_checkpointing=is_checkpointed,
            **axes.axis_sizes,
        )


def pass_counts(samples: int) -> list[int]:
    """Divisors of `samples` that are well apart: 1, 2, 3, 6, 12 and 24 for 24."""
    small = [number for number in range(1, math.isqrt(samples) + 1) if samples % number == 0]
    counts = [1]
    for divisor in sorted({*small, *(samples // number for number in small)}):
        if divisor >= _LEAST_GROWTH * counts[-1]:
            counts.append(divisor)
    return counts


def _runnable(run: RunContext, auto: Case, proposed: Sequence[Choice]) -> list[Choice]:
    cases = [choice.applied_to(auto) for choice in proposed]
    review = run.inspector.review(find_strategy(proposed[0].strategy), cases)
    objections = zip(proposed, cases, review.skip_reasons, review.known_faults, strict=True)
    return [
        choice
        for choice, case, skip_reason, known_fault in objections
        if not (skip_reason or known_fault or matrix.obstacle(case, run.nodes.allocation))
    ]


def _with_knobs(choice: Choice, auto: Case) -> list[Choice]:
    knobs: Sequence[Mapping[str, object]] = [{}]
    is_deepspeed = choice.strategy.startswith("deepspeed")
    if choice.strategy in ("fsdp", "hsdp"):
        knobs = [{}, {"reshards": False}]
    elif auto.ranks > 1 and (choice.strategy == "ddp" or is_deepspeed):
        is_fixed = is_deepspeed and "bucket_size" in (auto.deepspeed_config or "")
        knobs = knobs if is_fixed else [{"bucket_scale": scale} for scale in _BUCKET_SCALES]
    return [choice.model_copy(update=knob) for knob in knobs]
