"""Compares gradients through random projections, so that ranks exchange only a few numbers."""

import math
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from epochbench.results import findings
from epochbench.results.findings import NOT_SYNCHRONISED, Cause, Figure
from epochbench.worker.group import Group

NOT_ZEROED = Cause.of("not zeroed", "gradients are not zeroed between steps")

_WIDTH = 61  # a prime, so that it keeps step with no layer's width
_ROWS_AT_ONCE = 2**14


def project(gradient: Tensor) -> Tensor:
    """Adds up rows of `_WIDTH` elements with random signs. That is linear, and keeps a norm."""
    dense = gradient.detach().to_dense()
    flat = (torch.view_as_real(dense) if dense.is_complex() else dense).reshape(-1)
    whole_rows = len(flat) - len(flat) % _WIDTH
    total = pad(flat[whole_rows:].float(), (0, _WIDTH - len(flat) % _WIDTH))
    for rows in flat[:whole_rows].view(-1, _WIDTH).split(_ROWS_AT_ONCE):
        signs = _signs()[: len(rows)].to(rows.device)
        total += (rows * signs).sum(0)  # a matrix product might round to TF32
    return total


@cache
def _signs() -> Tensor:
    seeded = torch.Generator().manual_seed(0)
    return torch.randint(2, (_ROWS_AT_ONCE, 1), generator=seeded, dtype=torch.float32) * 2 - 1


class Projection:
    """A model's gradient, as one row for each parameter."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self.rows = torch.zeros(len(names), _WIDTH, dtype=torch.float64)
        # The norms of all that was added. Rounding follows these, however much of them cancels.
        self.sizes = torch.zeros(len(names), dtype=torch.float64)
        self.known = torch.zeros(len(names), dtype=torch.bool)
        self._row_of = {name: row for row, name in enumerate(names)}

    def add(self, name: str, gradient: Tensor) -> None:
        row, projected = self._row_of[name], project(gradient).cpu().double()
        self.rows[row] += projected
        self.sizes[row] += projected.norm()
        self.known[row] = True

    def replace(self, name: str, gradient: Tensor | None) -> None:
        """Here the size is the exact norm, which is what clipping goes by."""
        row = self._row_of[name]
        self.known[row] = True
        self.rows[row] = self.sizes[row] = 0
        if gradient is not None:
            self.rows[row] = project(gradient).cpu()
            self.sizes[row] = gradient.to_dense().abs().float().norm().item()

    def is_zero(self, name: str) -> bool:
        return not self.sizes[self._row_of[name]]

    def forget(self, name: str) -> None:
        self.replace(name, None)
        self.known[self._row_of[name]] = False

    def scale(self, factor: float) -> None:
        self.rows *= factor
        self.sizes *= abs(factor)

    @property
    def is_finite(self) -> bool:
        return bool(self.rows.isfinite().all())


class Comparison:
    """The gradient that the optimizer got on this rank, against the mean of the ranks' own."""

    def __init__(
        self, applied: Projection, own: Projection, group: Group, clip_norm: float | None
    ) -> None:
        self._applied, self._ranks, self._clip_norm = applied, group.size, clip_norm
        self._norm = applied.sizes.norm().item()
        everyone = group.mean(torch.column_stack([own.rows, own.sizes]))
        self.mean, sizes = everyone[:, :-1], everyone[:, -1]
        factor = applied.known * self._clipping(self.mean, sizes)
        self._own, self._expected = own.rows * factor[:, None], self.mean * factor[:, None]
        self.factor, self.sizes = factor, sizes * factor
        self.gaps = (applied.rows - self._expected).norm(dim=1)
        # Over the whole model, and on the rank where it is largest.
        self.difference = group.largest(_share(self.gaps, self._expected))
        self.has_gradient = bool(self.mean.any())

    def _clipping(self, mean: Tensor, sizes: Tensor) -> float:
        """The factor by which the workload's clipping shrinks the mean."""
        applied, limit = self._applied, self._clip_norm
        ratio = _share(applied.rows, mean[applied.known])
        if not (limit and 0 < ratio < math.inf):
            return 1
        # A gradient that the optimizer does not hold counts towards the norm too.
        if math.isclose(self._norm, limit, rel_tol=0.01) or sizes[~applied.known].any():
            return min(1, ratio)
        return min(1, limit * ratio / self._norm)

    def template(self, is_off: Tensor) -> str:
        """Words for the `figures` of the parameters that are off."""
        size = "by {difference:.2g} of its norm" if self._expected[is_off].any() else "0"
        others = {0: "", 1: " and 1 more parameter"}
        return f"{size} in {{name}}" + others.get(
            int(is_off.sum()) - 1, " and {others} more parameters"
        )

    def figures(self, is_off: Tensor) -> dict[str, Figure]:
        applied, expected = self._applied.rows[is_off], self._expected[is_off]
        return {
            "name": self._applied.names[int((self.gaps * is_off).argmax())],
            "others": int(is_off.sum()) - 1,
            "difference": _share(applied - expected, expected),
        }

    def cause(self, is_off: Tensor, previous: Projection | None = None) -> Cause | None:
        """If the parameters that are off show one. `previous` was applied in the step before."""
        applied, expected = self._applied.rows[is_off], self._expected[is_off]
        own = self._own[is_off]

        def explains(guess: Tensor) -> bool:
            return _share(applied - guess, applied - expected) < 0.1

        if not applied.any():
            return Cause.of("no gradient", "the optimizer gets no gradient")
        is_own = explains(own * _share(applied, own))
        if is_own and not explains(expected * _share(applied, expected)):
            return NOT_SYNCHRONISED
        if previous is not None and explains(expected + previous.rows[is_off]):
            return NOT_ZEROED
        ratio = float((applied * expected).sum() / expected.square().sum())
        if expected.count_nonzero() < 2 or not explains(expected * ratio):
            return None
        return self._cause_of_scaling(ratio)

    def _cause_of_scaling(self, ratio: float) -> Cause:
        ranks, norm = self._ranks, self._norm
        if self._clip_norm and norm > 1.01 * self._clip_norm:
            template = "gradients are not clipped to the workload's norm of {limit:g}"
            return Cause.of("not clipped", template, limit=self._clip_norm)
        if ranks > 1 and math.isclose(ratio, ranks, rel_tol=0.02):
            return findings.summed(ranks)
        if ranks > 1 and math.isclose(ratio, 1 / ranks, rel_tol=0.02):
            return findings.divided_twice(ranks)
        is_round = math.isclose(norm, float(f"{norm:.2g}"), rel_tol=1e-4)
        if 0 < ratio < 1 and is_round:
            template = "hidden gradient clipping, to a norm of {norm:.2g}"
            return Cause.of("hidden clipping", template, norm=norm)
        template = "the loss or the gradients are scaled by {ratio:.3g}"
        return Cause.of("scaled", template, ratio=ratio)


def _share(part: Tensor, whole: Tensor) -> float:
    return float(part.norm() / whole.norm()) if part.any() else 0.0
