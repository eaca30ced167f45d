"""The cases that a plan considers: what was given is fixed, and the rest is searched."""

import math

from epochbench.plan import matrix
from epochbench.plan.case import BASELINE_STRATEGY, Case
from epochbench.plan.source import find_strategy
from epochbench.plan.topology import ONE_DEVICE
from epochbench.planner.local import Planner, Row

# In a tie, the first wins. Offloading needs the host's memory, which a plan does not know.
STRATEGIES = (
    BASELINE_STRATEGY, "ddp", "fsdp", "hsdp", "deepspeed_zero1", "deepspeed_zero2",
    "deepspeed_zero3", "tp", "fsdp_tp", "cp", "fsdp_cp", "pp", "fsdp_pp", "ep",
)  # fmt: skip


def rows(planner: Planner, given: matrix.Given) -> list[Row]:
    searched = {
        "strategy": list(map(find_strategy, STRATEGIES)),
        "activation_checkpointing": [False, True],
        "grad_accum": _accumulations(planner, given),
    }
    skip_reasons = planner.cases({**searched, **given})
    return planner.rows({case: why for case, why in skip_reasons.items() if _counts(case, given)})


def _accumulations(planner: Planner, given: matrix.Given) -> list[int]:
    """Every way to divide the batch, which itself belongs to the training and stays."""
    baselines = planner.cases({**given, "strategy": [find_strategy(BASELINE_STRATEGY)]})
    batches = {case.batch for case in baselines}
    return sorted({divisor for batch in batches for divisor in _divisors(batch)})


def _divisors(number: int) -> set[int]:
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return {*small, *(number // divisor for divisor in small)}


def _counts(case: Case, given: matrix.Given) -> bool:
    """Leaves out what the search made that cannot be, or that is another case by a new name."""
    if "grad_accum" not in given and case.grad_accum > 1 and case.global_batch % case.batch_parts:
        return False
    if "strategy" in given:
        return True
    if case.is_baseline:
        return ONE_DEVICE in given.get("topology", [ONE_DEVICE])
    if case.strategy.name == "hsdp":
        return case.topology.nodes > 1 and case.topology.per_node > 1
    return case.topology != ONE_DEVICE
