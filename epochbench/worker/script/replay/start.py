"""Compares the weights that the ranks started from with those that the script has at 1x1.

Random weights may be drawn otherwise at another size, as each shard may have a seed of its own.
Weights from a checkpoint may not differ.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from epochbench.accelerator.torch_private import local
from epochbench.results.findings import Finding
from epochbench.worker.script import tape
from epochbench.worker.script.checks.weights import excerpt

_ROUNDING = 2**-7  # a script may cast its weights to bf16 at one size only
_ENOUGH_FOR_A_SPREAD = 32  # elements


class Checkpoints:
    """Knows the tensors that the script has loaded with `load_state_dict`."""

    def __init__(self) -> None:
        self._addresses: dict[str, int] = {}  # by the digest of an excerpt

    @contextmanager
    def watching(self) -> Iterator[None]:
        load = nn.Module.load_state_dict

        def loading(module: nn.Module, state_dict: Mapping[str, Any], *args: Any, **kw: Any) -> Any:
            assigns = kw.get("assign", args[1:] == (True,))
            for value in state_dict.values():
                if isinstance(value, Tensor) and not value.is_meta and value.is_floating_point():
                    own = local(value)
                    self._addresses[tape.digest(excerpt(own))] = 0 if assigns else own.data_ptr()
            return load(module, state_dict, *args, **kw)

        with patch.object(nn.Module, "load_state_dict", loading):
            yield

    def gave(self, weight: Tensor, start: Tensor) -> bool:
        """Not if the weight was itself the source, as for a copy that keeps an average."""
        address = self._addresses.get(tape.digest(start))
        return address is not None and address != local(weight).data_ptr()


def differing(recorded: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> dict[str, float]:
    """The share of each weight's elements that differ, where any do."""
    shares = {}
    for name in (name for name in own if name in recorded):
        if recorded[name].shape == own[name].shape:
            is_same = torch.isclose(recorded[name], own[name], rtol=_ROUNDING, equal_nan=True)
            if not is_same.all():
                shares[name] = 1 - float(is_same.float().mean())
    return shares


def judge(
    recorded: Mapping[str, Tensor],
    own: Mapping[str, Tensor],
    *,
    loaded: set[str],
    has_one_seed: bool,
) -> Finding | None:
    shares = differing(recorded, own)
    for name, share in shares.items():
        if name in loaded:
            return Finding.wrong(
                "other start",
                "at the first step, {share:.0%} of {name} is not what the script loads into it at "
                "1x1. Load the checkpoint on every rank, or before the model is sharded.",
                name=name,
                share=share,
            )
    for name, share in shares.items():
        is_in_part = has_one_seed and len(own[name]) >= _ENOUGH_FOR_A_SPREAD and share < 0.9
        if is_in_part or not _could_be_drawn_alike(recorded[name], own[name]):
            return Finding.not_verified(
                "other start",
                "at the first step, {share:.0%} of {name} is not what it is at 1x1, and another "
                "seed does not explain that. Set the weights alike on every rank",
                name=name,
                share=share,
            )
    return None


def _could_be_drawn_alike(first: Tensor, second: Tensor) -> bool:
    if len(first) < _ENOUGH_FOR_A_SPREAD:
        return True
    smaller, larger = sorted(float(values.square().mean().sqrt()) for values in (first, second))
    return larger < 3 * smaller
