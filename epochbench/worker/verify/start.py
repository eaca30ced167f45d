"""After the engine's set-up, the weights and buffers must be those that one process builds."""

from dataclasses import dataclass

import torch

from epochbench.results.findings import Cause, Finding
from epochbench.worker.group import Group
from epochbench.worker.verify import signatures, tolerance
from epochbench.worker.verify.signatures import Signatures

_TOLERANCE = 2e-5  # unlike CPUs differ in the last bits that an initialiser draws

_CHANGED_BY_SET_UP = Cause.of(
    "changed by the set-up", "it was right as built, and the strategy changed it as it set up"
)
_EACH_BUILD_DIFFERS = (
    "each call of model() gives other values to {name}, so no run starts as the baseline does. "
    "Draw them from torch's, NumPy's or Python's global generator, or seed your own"
)


@dataclass(frozen=True)
class Start:
    """One rank's weights and buffers."""

    as_built: Signatures
    after_set_up: Signatures
    in_bf16: bool  # the engine may round them

    def differing(self, expected: Signatures) -> list[str]:
        """Tensors that only one side has are left to the comparison of the parameters."""
        allowed = tolerance.epsilon(torch.bfloat16) if self.in_bf16 else _TOLERANCE
        return _differing(self.after_set_up, expected, allowed)

    def is_built_otherwise(self, name: str, expected: Signatures) -> bool:
        return bool(_differing(self.as_built, {name: expected[name]}, _TOLERANCE))

    def fault(self, names: list[str], expected: Signatures, group: Group) -> Finding | None:
        """`names` are those that differ on this rank. All ranks call this together."""
        built_otherwise = _differing(self.as_built, expected, _TOLERANCE)
        by_rank = group.gather(built_otherwise, list[str])
        if not names:
            return group.first_finding(None)
        name = names[0]
        cause = _CHANGED_BY_SET_UP if name in self.as_built else None
        other_builders = [rank for rank, own in enumerate(by_rank) if name in own]
        if other_builders:
            cause = Cause.of(
                "built otherwise",
                "model() gives rank {rank} other values, and the engine does not replace them. "
                "Build and load the same on every rank",
                rank=other_builders[0],
            )
        others = {1: "", 2: ", and 1 more tensor differs"}.get(
            len(names), ", and {others} more tensors differ"
        )
        finding = Finding.wrong(
            "another start",
            "it starts from other weights or buffers than one process: on rank {rank}, {name} is "
            f"off by {{difference:.2g}} of its norm{others}.",
            rank=group.rank,
            name=name,
            difference=signatures.difference(self.after_set_up[name], expected[name]),
            others=len(names) - 1,
        )
        return group.first_finding(finding.because(cause))

    def unrepeatable(self, expected: Signatures, group: Group) -> set[str]:
        """What differs between builds that all see one process. All ranks call this together."""
        other = group.from_rank_zero(expected, Signatures) if group.size > 1 else self.as_built
        return set().union(*group.gather(_differing(other, expected, _TOLERANCE), list[str]))

    def against_rank_zero(self, group: Group) -> Finding | None:
        """For a model that no process can build whole beside the engine's."""
        expected = group.from_rank_zero(self.as_built, Signatures)
        return self.fault(self.differing(expected), expected, group)


def each_build_differs(name: str) -> Finding:
    return Finding.not_verified("each start differs", _EACH_BUILD_DIFFERS, name=name)


def _differing(own: Signatures, expected: Signatures, allowed: float) -> list[str]:
    shared = (name for name in expected if name in own)
    return [name for name in shared if signatures.difference(own[name], expected[name]) > allowed]
