"""Measures how far an optimizer's own rounding moves its updates.

On shards, a sum or a matrix product adds in another order. An optimizer that iterates on those in
bf16, as Muon does, then ends some percent away. That rounding has no direction, so along the update
and along the weight it is far smaller, and a wrong rate or weight decay still shows.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from epochbench.accelerator.torch_private import TorchDispatchMode
from epochbench.worker.verify.replay.recording import Step

_REPEATS = 2
_TIMES_NORM = 1.5  # the norm of many roundings hardly varies
_TIMES_COMPONENT = 5  # one component does, so it is set against a root mean square
_SUMS = {
    "mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot", "sum", "mean", "linalg_vector_norm",
}  # fmt: skip


class UpdateNoise:
    def __init__(
        self,
        weights: Mapping[str, Tensor],
        steps: Sequence[Step],
        new_optimizer: Callable[[], Optimizer],
        prepare: Callable[[Optimizer, Step], None],
    ) -> None:
        """`prepare` gives the weights a step's gradient, and an optimizer its rates."""
        self._weights, self._prepare = weights, prepare
        # All are shares of an update's norm.
        self._norms: defaultdict[tuple[int, str], float] = defaultdict(float)
        self._components: defaultdict[str, list[Tensor]] = defaultdict(list)
        kept = {name: weight.detach().to("cpu", copy=True) for name, weight in weights.items()}
        for repeat in range(_REPEATS):
            plain, jittered, jitter = new_optimizer(), new_optimizer(), _Jitter(repeat)
            for step in steps:
                self._begin(plain, step)
                plain.step()
                expected = {name: w.detach().to("cpu", copy=True) for name, w in weights.items()}
                self._begin(jittered, step)
                with jitter:
                    jittered.step()
                for name, weight in weights.items():
                    shares = _shares(step, name, expected[name], weight.detach().cpu())
                    key = step.number, name
                    self._norms[key] = max(self._norms[key], float(shares[0]))
                    self._components[name].append(shares[1:])
        self._load(kept)

    def explains(self, step: Step, name: str, expected: Tensor, floor: float) -> bool:
        """Whether the engine's weight is as near to `expected` as rounding leaves it."""
        shares = _shares(step, name, expected, step.after[name].restored(expected.shape))
        usual = torch.stack(self._components[name]).square().nanmean(0).sqrt()
        is_small = shares[0] <= _TIMES_NORM * self._norms[step.number, name]
        return bool(is_small and (shares[1:].abs() <= floor + _TIMES_COMPONENT * usual).all())

    def _begin(self, optimizer: Optimizer, step: Step) -> None:
        self._load({n: step.before[n].restored(w.shape) for n, w in self._weights.items()})
        self._prepare(optimizer, step)

    @torch.no_grad()
    def _load(self, values: Mapping[str, Tensor]) -> None:
        for name, weight in self._weights.items():
            weight.copy_(values[name])


def _shares(step: Step, name: str, expected: Tensor, found: Tensor) -> Tensor:
    """The gap's norm, and its components along the update and along the weight."""
    before = step.before[name].restored(expected.shape)
    gap, update, weight = map(_vector, (found - expected, expected - before, before))
    along = [gap @ torch.nn.functional.normalize(axis, dim=0) for axis in (update, weight)]
    return torch.stack([gap.norm(), *along]).div(update.norm())


def _vector(tensor: Tensor) -> Tensor:
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).flatten().float()


class _Jitter(TorchDispatchMode):
    """Moves the result of each sum and matrix product by up to one rounding of its own type."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket.__name__.removesuffix("_") in _SUMS and result.is_floating_point():
            draws = torch.rand(result.shape, generator=self._generator).to(result.device) * 2 - 1
            result.add_(result * draws * torch.finfo(result.dtype).eps)
        return result
