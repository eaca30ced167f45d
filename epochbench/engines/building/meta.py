"""Gives values to a network on the meta device, one module at a time."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.parameter import is_lazy

from epochbench.accelerator import host_random, torch_private
from epochbench.errors import InputError
from epochbench.workload import Workload

Weights = Callable[[str], Tensor | None]

_HUGE_BYTES = 2**29
_IS_OUTLINING = ContextVar("is_outlining", default=False)


@dataclass(frozen=True)
class OnMeta:
    """A workload's `model` whose pretrained weights are read one at a time.

    Called, it gives the whole network, so that other code can wrap or change it.
    """

    build: Callable[[], nn.Module]  # it runs with its parameters on the meta device
    weights: Weights | None = None  # by name in the state dict. For None, it is initialised

    def __call__(self) -> nn.Module:
        with parameters_on_meta():
            network = self.build()
        Initialiser(network, self.weights).fill_all(network)
        return network


@contextmanager
def parameters_on_meta() -> Iterator[None]:
    """Unlike `torch.device("meta")`, this leaves buffers the values that they are built with."""

    def move(_: nn.Module, __: str, weight: nn.Parameter | None) -> Any:
        if weight is None or weight.is_meta or is_lazy(weight):
            return None
        return nn.Parameter(torch.empty_like(weight, device="meta"), weight.requires_grad)

    with register_module_parameter_registration_hook(move):
        yield


@contextmanager
def shapes_only() -> Iterator[None]:
    """A weight is made on the CPU before it moves, and one layer's experts may not fit there."""

    def unless_huge(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def made(*size: Any, **options: Any) -> Tensor:
            on_meta = make(*size, **options | {"device": "meta"})
            return on_meta if on_meta.nbytes > _HUGE_BYTES else make(*size, **options)

        return made

    makers = {name: unless_huge(getattr(torch, name)) for name in ("empty", "zeros")}
    with parameters_on_meta(), patch.multiple(torch, **makers):  # type: ignore[call-overload]
        yield


def build(workload: Workload) -> tuple[nn.Module, Weights | None]:
    """The network, still on the meta device if the workload builds it there."""
    if isinstance(workload.model, OnMeta):
        with parameters_on_meta():
            network = workload.model.build()
        weights = workload.model.weights
    else:
        network = workload.model()
        weights = None
    if not isinstance(network, nn.Module):
        raise InputError(f"model() returned a {type(network).__name__}, not an nn.Module.")
    return network, weights


def outline(workload: Workload) -> nn.Module:
    """Any workload's network with no memory for its weights, for their names and shapes."""
    token = _IS_OUTLINING.set(True)
    try:
        with shapes_only():
            return build(workload)[0]
    finally:
        _IS_OUTLINING.reset(token)


def is_outlining() -> bool:
    """Whether a network is being built for `outline`, which needs no stored weights."""
    return _IS_OUTLINING.get()


def children_first(root: nn.Module) -> list[nn.Module]:
    descendants = [module for child in root.children() for module in children_first(child)]
    return list(dict.fromkeys([*descendants, root]))


class Initialiser:
    """Modules must come children first. They then get the same values under every engine.

    Initialisers run on a copy that stays on the meta device, because a parent's may write to its
    children too, and by then an engine has sharded those.
    """

    def __init__(self, network: nn.Module, weights: Weights | None = None) -> None:
        self._weights = weights
        self._random = host_random.Fork()
        self._names: dict[nn.Module, str] = {}
        # Any other parameter that has values is tied to one that was filled before.
        self._built_with_values = {
            name for name, weight in network.named_parameters() if not weight.is_meta
        }
        if any(tensor.is_meta for tensor in (*network.parameters(), *network.buffers())):
            self._copy = copy.deepcopy(network)
        elif not weights:
            return
        self._names = {module: name for name, module in network.named_modules()}

    def fill_all(self, root: nn.Module) -> None:
        for module in children_first(root):
            self.fill(module)

    @torch.no_grad()
    def fill(self, module: nn.Module) -> None:
        """Fills a module's own tensors in place, so that ties hold.

        A tensor that has values keeps them, unless there is a stored tensor of its name.
        """
        path = self._names.pop(module, None)
        if path is None:
            return
        empty = {}
        for name, tensor in own_tensors(module).items():
            full_name = _joined(path, name)
            has_values = isinstance(tensor, nn.Parameter) and not tensor.is_meta
            if has_values and full_name not in self._built_with_values:
                continue
            stored = self._weights(full_name) if self._weights else None
            if stored is not None:
                _put(tensor, stored.to(tensor.dtype, copy=True), full_name)
            elif tensor.is_meta:
                empty[name] = tensor
        if not empty:
            return
        for name, values in self._initialised(path, empty).items():
            if (values.isnan() | (values == _sentinel(values))).any():
                raise InputError(
                    f"{_joined(path, name)} is on the meta device, and nothing initialises it. Set "
                    "it in its module's reset_parameters(), or build the model on the CPU."
                )
            _put(empty[name], values.to(empty[name].dtype), _joined(path, name))

    def _initialised(self, path: str, empty: dict[str, Tensor]) -> dict[str, Tensor]:
        parts = path.split(".") if path else []
        chain = [self._copy.get_submodule(".".join(parts[:n])) for n in range(len(parts) + 1)]
        owner = chain[-1]
        originals = own_tensors(owner)
        for name in empty:
            unwritten = torch.full_like(originals[name], _sentinel(originals[name]), device="cpu")
            setattr(owner, name, _like(originals[name], unwritten))
        with self._random.drawing():
            torch_private.initialise(chain[::-1])
        values = {name: getattr(owner, name).detach() for name in empty}
        for name in empty:
            setattr(owner, name, originals[name])
        return values


def _put(tensor: Tensor, values: Tensor, name: str) -> None:
    if values.squeeze().shape != tensor.squeeze().shape:  # FSDP has made a scalar a vector
        raise InputError(
            f"the stored {name} has the shape {tuple(values.shape)}, and the model's has "
            f"{tuple(tensor.shape)}."
        )
    filled = _like(tensor, values.reshape(tensor.shape))
    vars(filled).update(vars(tensor))
    torch.utils.swap_tensors(tensor, filled)


def _like(tensor: Tensor, values: Tensor) -> Tensor:
    is_weight = isinstance(tensor, nn.Parameter)
    return nn.Parameter(values, tensor.requires_grad) if is_weight else values.clone()


def _sentinel(tensor: Tensor) -> float:
    """A value that no initialiser writes. For booleans there is none, so they are refused."""
    if tensor.dtype == torch.bool:
        return True
    return torch.nan if tensor.is_floating_point() else torch.iinfo(tensor.dtype).max


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters(recurse=False)) | dict(module.named_buffers(recurse=False))


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}".lstrip(".")
