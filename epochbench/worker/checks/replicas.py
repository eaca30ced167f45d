"""The ranks must hold the same weights."""

from collections.abc import Iterable
from itertools import chain

import torch
from torch import Tensor

from epochbench.results.findings import Cause, Finding, Findings
from epochbench.worker.checks import Check
from epochbench.worker.group import Group
from epochbench.worker.verify import tolerance

# Replicas apply the same update, so only unlike hardware can part them, and only by rounding.
_TOLERANCE = 1e-5
_ELEMENTS_PER_PARAMETER = 4096


class Replicas(Check):
    def judge(self) -> Findings:
        source = self.source
        if source.group.size == 1 or source.is_approximate or source.why_unreadable():
            return Findings()
        weights = iter(source.replicated_weights())
        first = next(weights, None)
        if first is None:  # each rank holds other elements
            return Findings()
        findings = Findings(checks=["replicas"])
        findings.add(compare(chain([first], weights), source.group, source.describe_end()))
        return findings


def compare(
    weights: Iterable[tuple[str, Tensor]], group: Group, when: str, cause: Cause | None = None
) -> Finding | None:
    """Against rank 0's. All ranks call this together, and get the same answer."""
    names, samples, tolerances = [], [], []
    for name, weight in weights:
        names.append(name)
        # A diverged run is the loss assertion's to report.
        samples.append(_evenly_spaced(weight).nan_to_num(0, 0, 0))
        tolerances.append(max(_TOLERANCE, tolerance.epsilon(weight.dtype)))
    if not samples:
        return None
    of_rank_zero = group.of_rank_zero(torch.cat(samples)).split(list(map(len, samples)))
    fault = None
    for name, own, expected, allowed in zip(names, samples, of_rank_zero, tolerances, strict=True):
        gap = (own - expected).norm()
        if gap > allowed * expected.norm():
            fault = Finding.wrong(
                "replicas differ",
                "{when}, the ranks' weights differ by {difference:.2g} of their norm in {name}.",
                when=when,
                difference=float(gap / own.norm()),
                name=name,
            ).because(cause)
            break
    return group.first_finding(fault)


def _evenly_spaced(weight: Tensor) -> Tensor:
    # An odd stride, so as not to stay in one column.
    stride = (weight.numel() // _ELEMENTS_PER_PARAMETER) | 1
    return weight.flatten()[::stride].to("cpu", torch.float32, copy=True)


check = Replicas
