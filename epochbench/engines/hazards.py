"""What a model's passes do that an engine must allow for. worker/survey/ finds it out.

FSDP and ZeRO communicate around single modules. That needs every rank to call a module at the same
point, and nothing to use the module's weights at any other.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import nn

from epochbench.engines.building.blocks import unwrapped
from epochbench.engines.objective import Objective
from epochbench.plan.hazard import Hazard, shown


@dataclass(frozen=True)
class WeightUse:
    """Each field names one module of its kind, if the survey saw any."""

    unused: str | None  # in some pass, on some rank
    uneven: str | None  # in one pass, some ranks used it and others did not
    idle: str | None  # no rank used it in some step, and a gradient of 0 would move it


def is_within(name: str, outer: str) -> bool:
    return not outer or f"{name}.".startswith(f"{outer}.")


def named_blocks(objective: Objective) -> dict[str, nn.Module]:
    blocks = set(objective.blocks)
    return {unwrapped(name): block for name, block in objective.named_modules() if block in blocks}


def is_inside_a_block(hazard: Hazard, objective: Objective) -> bool:
    return any(is_within(hazard.scope, block) for block in named_blocks(objective))


def safe_blocks(objective: Objective, hazards: Iterable[Hazard]) -> list[nn.Module]:
    """The blocks around which an engine can still communicate."""
    blocks = named_blocks(objective)
    unsafe = {block for hazard in hazards for name, block in blocks.items() if _hits(hazard, name)}
    return [block for block in objective.blocks if block not in unsafe]


def affects_blocks(hazard: Hazard, objective: Objective) -> bool:
    return any(_hits(hazard, name) for name in named_blocks(objective))


def _hits(hazard: Hazard, block: str) -> bool:
    if is_within(hazard.scope, block):
        return False
    if hazard.is_about_order:  # a survey may not have seen each of its neighbours skipped
        return is_within(block, hazard.scope)
    return is_within(block, hazard.module) or is_within(hazard.module, block)


def missing_setting(module: str, *, is_uneven: bool) -> str:
    fact = "the ranks use different modules" if is_uneven else "a pass leaves weights unused"
    return f"{fact}, such as {shown(module)}. Set the workload's find_unused_parameters=True."
