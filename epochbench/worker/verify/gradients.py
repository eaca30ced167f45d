"""Compares gradients through random projections, so that ranks exchange only a few numbers."""

import math
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from epochbench.worker.group import Group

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

    def describe(self, off: Tensor, earlier: Projection | None = None) -> tuple[str, str | None]:
        """Where and by how much the rows that are `off` differ, and the cause if they show it."""
        got, expected, names = self._applied.rows[off], self._expected[off], self._applied.names
        name, others = names[int((self.gaps * off).argmax())], int(off.sum()) - 1
        where = name + f" and {others} more parameter{'s' * (others > 1)}" * bool(others)
        size = f"by {_share(got - expected, expected):.2g} of its norm" if expected.any() else "0"
        before = None if earlier is None else earlier.rows[off]
        return f"{size} in {where}", self._cause(got, expected, self._own[off], before)

    def _cause(
        self, got: Tensor, expected: Tensor, own: Tensor, before: Tensor | None
    ) -> str | None:
        def explains(guess: Tensor) -> bool:
            return _share(got - guess, got - expected) < 0.1

        if not got.any():
            return "the optimizer gets no gradient"
        if explains(own * _share(got, own)) and not explains(expected * _share(got, expected)):
            return "gradients are not synchronised"
        if before is not None and explains(expected + before):
            return "gradients are not zeroed between steps"
        ratio = float((got * expected).sum() / expected.square().sum())
        if expected.count_nonzero() < 2 or not explains(expected * ratio):
            return None
        if self._clip_norm and self._norm > 1.01 * self._clip_norm:
            return f"gradients are not clipped to the workload's norm of {self._clip_norm:g}"
        if self._ranks > 1 and math.isclose(ratio, self._ranks, rel_tol=0.02):
            return f"gradients are summed over the {self._ranks} ranks instead of averaged"
        if self._ranks > 1 and math.isclose(ratio, 1 / self._ranks, rel_tol=0.02):
            return f"gradients are divided by the {self._ranks} ranks twice"
        if 0 < ratio < 1 and math.isclose(self._norm, float(f"{self._norm:.2g}"), rel_tol=1e-4):
            return f"hidden gradient clipping, to a norm of {self._norm:.2g}"
        return f"the loss or the gradients are scaled by {ratio:.3g}"


def _share(part: Tensor, whole: Tensor) -> float:
    return float(part.norm() / whole.norm()) if part.any() else 0.0
