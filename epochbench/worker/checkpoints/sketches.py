"""Reduces a run's state to a few numbers for each tensor. It uses no collective.

A rank that has lost its optimizer's state would not join one.
"""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from epochbench.accelerator import torch_private
from epochbench.results.checkpoints.trace import Sketch, Sketches
from epochbench.worker.script.draws import Draws
from epochbench.worker.script.named_weights import plain

_WIDTH = 13  # a prime, so that it keeps step with no layer's width
_ROWS_AT_ONCE = 2**16
_LARGEST = 1e9  # an attention mask holds -inf, or the lowest float, which would hide all else
_INNER_OPTIMIZERS = "optim", "optimizer", "base_optimizer"  # where wrappers keep the real one


def of(tensor: Tensor, *, bounded: bool = False) -> Sketch:
    """Of this rank's part. In fp64, as an update is found as the difference of two sketches."""
    values = torch_private.local(tensor).detach().to_dense()
    flat = (torch.view_as_real(values) if values.is_complex() else values).reshape(-1)
    total = torch.zeros(1 + _WIDTH, dtype=torch.float64, device=flat.device)
    signs = _signs(flat.device)
    for number, chunk in enumerate(flat.split(_ROWS_AT_ONCE * _WIDTH)):
        exact = (
            chunk.double().nan_to_num(0).clamp(-_LARGEST, _LARGEST) if bounded else chunk.double()
        )
        rows = pad(exact, (0, -len(exact) % _WIDTH)).view(-1, _WIDTH)
        start = number % _ROWS_AT_ONCE  # other signs for each chunk, so that their order counts
        total[0] += rows.square().sum()
        total[1:] += (rows * signs[start : start + len(rows)]).sum(0)
    return len(flat), *total.tolist()


@cache
def _signs(device: torch.device) -> Tensor:
    seeded = torch.Generator().manual_seed(0)
    bits = torch.randint(2, (2 * _ROWS_AT_ONCE, 1), generator=seeded, device="cpu")
    return (2.0 * bits - 1).to(device)


def of_weights(weights: Iterable[tuple[str, Tensor]]) -> Sketches:
    return {name: of(weight) for name, weight in weights if not is_lazy(weight)}


@dataclass(frozen=True)
class Buffers:
    stored: dict[str, Tensor]  # those that a state dict holds
    unstored: dict[str, Tensor]

    @classmethod
    def of(cls, model: nn.Module) -> Self:
        """Copies of them as they are now."""
        buffers = cls({}, {})
        for prefix, module in model.named_modules():
            persistent = dict(torch_private.stored_buffers(module))
            for name, buffer in module.named_buffers(recurse=False):
                if not (is_lazy(buffer) or buffer.is_meta):
                    found = buffers.stored if name in persistent else buffers.unstored
                    found[plain(f"{prefix}.{name}".lstrip("."), 1)] = buffer.detach().clone()
        return buffers

    @classmethod
    def joined(cls, models: Sequence[Self]) -> Self:
        buffers = cls({}, {})
        for number, model in enumerate(models, start=1):
            buffers.stored.update({plain(n, number): x for n, x in model.stored.items()})
            buffers.unstored.update({plain(n, number): x for n, x in model.unstored.items()})
        return buffers

    def sketches(self) -> tuple[Sketches, Sketches]:
        stored = {name: of(buffer, bounded=True) for name, buffer in self.stored.items()}
        return stored, {name: of(buffer, bounded=True) for name, buffer in self.unstored.items()}


def of_optimizer(optimizer: Optimizer, names: Mapping[int, str]) -> Sketches:
    """`names` goes by a weight's id. The states of an engine's flat parts are added up."""
    sketches: Sketches = {}
    for weight, key, value in state_of(optimizer):
        name = f"{key} of {names[id(weight)]}" if id(weight) in names else key
        sketch = of(value, bounded=True)
        if name in sketches:
            sketch = tuple(map(sum, zip(sketch, sketches[name], strict=True)))
        sketches[name] = sketch
    return sketches


def state_of(optimizer: Any) -> Iterator[tuple[object, str, Tensor]]:
    """Each tensor or number in its state, with its weight and its key."""
    for attribute in _INNER_OPTIMIZERS:
        inner = vars(optimizer).get(attribute)
        if isinstance(inner, Optimizer):
            yield from state_of(inner)
            return
    for weight, state in optimizer.state.items():
        for key, value in state.items() if isinstance(state, dict) else ():
            for leaf in torch_private.tree_leaves(value):
                if isinstance(leaf, Tensor):
                    yield weight, str(key), leaf
                elif isinstance(leaf, int | float):
                    yield weight, str(key), torch.tensor(leaf, dtype=torch.float64)


def of_scaler(state: Mapping[str, Any]) -> dict[str, float]:
    """From a GradScaler's state dict, which is empty if it is disabled."""
    names = {"scale": "scale", "_growth_tracker": "count of good steps"}
    return {name: float(state[key]) for key, name in names.items() if key in state}


def of_generators(draws: Draws) -> dict[str, str]:
    _, keys, *position = draws.numpy
    states = {
        "Python's": repr(draws.python).encode(),
        "NumPy's": keys.tobytes() + repr(position).encode(),
        "torch's": draws.host.numpy().tobytes(),
    }
    if draws.device is not None:
        states["the GPU's"] = draws.device.numpy().tobytes()
    return {name: hashlib.sha256(state).hexdigest()[:16] for name, state in states.items()}


def drawn_between(before: Draws, after: Draws) -> frozenset[str]:
    start, end = of_generators(before), of_generators(after)
    return frozenset(name for name in start if start[name] != end.get(name))
