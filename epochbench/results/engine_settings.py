"""What `epochbench export` needs to know of a case, and only its ranks can tell."""

from typing import Any

from epochbench.record import Record


class EngineSettings(Record):
    block_classes: tuple[str, ...] = ()
    find_unused_parameters: bool = False
    allowances: tuple[str, ...] = ()  # how the engine was set up for a model with irregular passes
    deepspeed: dict[str, Any] | None = None  # its whole config
