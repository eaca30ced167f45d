"""Something that a pass does with a module, which keeps an engine from handling it on its own."""

from typing import Literal

from epochbench.record import Record

HazardKind = Literal["varies", "may vary", "differentiated", "read outside", "edited in place"]

_DESCRIPTIONS: dict[HazardKind, str] = {
    "varies": "the ranks call different blocks, or in another order, such as {}",
    "may vary": "the ranks may call different blocks, as the pass decides something before {}",
    "differentiated": "the loss takes a gradient through the module {}",
    "read outside": "the weights of the module {} are used outside its forward pass",
    "edited in place": "an input or output of the module {} is edited in place",
}


class Hazard(Record):
    kind: HazardKind
    module: str  # its name in the objective
    scope: str  # the module within whose forward pass all of that happens

    @property
    def is_about_order(self) -> bool:
        return self.kind in ("varies", "may vary")

    def describe(self) -> str:
        return _DESCRIPTIONS[self.kind].format(shown(self.module))


def shown(name: str) -> str:
    """A module's name in the objective, as the workload's own model has it."""
    return name.removeprefix("network").removeprefix(".") or "the model"
