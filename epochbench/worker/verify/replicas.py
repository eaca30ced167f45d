"""Whether the ranks hold the same weights. All of them ask together, and get the same answer."""

from collections.abc import Iterable

import torch
from torch import Tensor

from epochbench.worker.group import Group
from epochbench.worker.verify import tolerance

# Replicas apply the same update, so only unlike hardware can part them, and only by rounding.
_TOLERANCE = 1e-5
_ELEMENTS_PER_PARAMETER = 4096


def fault(
    weights: Iterable[tuple[str, Tensor]],
    group: Group,
    when: str,
    cause: str = "gradients are not synchronised",
) -> str | None:
    names, samples, tolerances = [], [], []
    for name, weight in weights:
        names.append(name)
        # A diverged run is the loss assertion's to report.
        samples.append(_evenly_spaced(weight).nan_to_num(0, 0, 0))
        tolerances.append(max(_TOLERANCE, tolerance.epsilon(weight.dtype)))
    if not samples:
        return None
    firsts = group.of_rank_zero(torch.cat(samples)).split(list(map(len, samples)))
    message = None
    for name, own, first, most in zip(names, samples, firsts, tolerances, strict=True):
        if (gap := (own - first).norm()) > most * first.norm():
            message = message or (
                f"{when}, the ranks' weights differ by {gap / own.norm():.2g} of their norm in "
                f"{name}. Likely cause: {cause}."
            )
    return group.first(message)


def _evenly_spaced(weight: Tensor) -> Tensor:
    # An odd stride, so as not to stay in one column.
    stride = (weight.numel() // _ELEMENTS_PER_PARAMETER) | 1
    return weight.flatten()[::stride].to("cpu", torch.float32, copy=True)
