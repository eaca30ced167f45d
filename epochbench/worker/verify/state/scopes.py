"""Finds where a workload can keep state: in buffers, attributes, closures and global variables."""

import sys
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from types import BuiltinMethodType, CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn

from epochbench import locations
from epochbench.worker.loading import file_of
from epochbench.worker.verify.passes import plain_name
from epochbench.worker.verify.state import values

# What is larger than this from the start is taken for data. A module's tensors may have any size.
_MOST_ITEMS, _MOST_ARRAYS, _MOST_ELEMENTS = 4096, 256, 2**22
_MOST_OBJECTS = 256  # in one container
_DEEPEST = 8
_IMMUTABLE = int, float, str, tuple, np.generic, type(None)
_ENGINES = "torch.distributed", "deepspeed", "lightning", "horovod", "epochbench"
_ENGINES_ATTRIBUTES = "_", "ds_", "grad_"  # how the names begin that they give to weights
_TORCH_ATTRIBUTES = frozenset(vars(nn.Module()))
_HOOKS = [name for name in _TORCH_ATTRIBUTES if name.endswith("_hooks")]


@dataclass
class Scope:
    """Variables that live together, such as one object's attributes."""

    read: Callable[[], Mapping[Any, Any]]
    write: Callable[[Any, Any], object]
    prefix: str
    suffix: str = ""
    remove: Callable[[Any], object] = lambda _: None
    holds_buffers: bool = False
    holds_weights: bool = False  # of a module that is no part of the network
    is_on_a_weight: bool = False
    ignored: set[Any] = field(default_factory=set)

    def name(self, key: object) -> str:
        return f"{self.prefix}{key}{self.suffix}"


def find(network: nn.Module | None, others: Mapping[str, object]) -> list[Scope]:
    """Nearer variables come first, so one that several paths reach gets its shortest name."""
    return _Search(network, others).scopes


class _Search:
    def __init__(self, network: nn.Module | None, others: Mapping[str, object]) -> None:
        self.scopes: list[Scope] = []
        self._waiting = deque[tuple[str, object, int]]()
        modules = dict(network.named_modules()) if network else {}
        self._seen: dict[int, object] = {id(module): module for module in modules.values()}
        self._seen |= {id(weight): weight for weight in network.parameters()} if network else {}
        self._depth = 0
        for name, module in modules.items():
            self._add_module(plain_name(f"network.{name}.").removeprefix("."), module)
        self._add_fixed("", others)
        while self._waiting:
            name, found, self._depth = self._waiting.popleft()
            self._visit(name, found)

    def _visit(self, name: str, found: Any) -> None:
        if isinstance(found, nn.Module):
            self._add_module(f"{name}.", found)
            self._add_dict(f"{name}.", vars(found)["_parameters"], holds_weights=True)
            self._add_fixed(f"{name}.", dict(found.named_children()))
        elif isinstance(found, ModuleType):
            self._add_globals(vars(found))
        elif isinstance(found, type):
            self._add_class(found)
        elif isinstance(found, FunctionType):
            self._add_function(name, found)
        elif isinstance(found, MethodType | BuiltinMethodType):
            self._add_fixed(f"{name}.", {"self": found.__self__})
        elif isinstance(found, nn.Parameter):  # that is no part of the network
            alone = Scope(lambda: {name: found}, lambda *_: None, "", holds_weights=True)
            self.scopes.append(alone)
        elif isinstance(found, partial):
            self._add_fixed(f"{name}.", {"func": found.func, **dict(enumerate(found.args))})
            self._add_dict(f"{name}.", found.keywords)
        elif isinstance(found, dict | list | tuple):
            self._add_container(name, found)
        elif _may_be_workloads(found):
            self._add_object(name, found)

    def _add_module(self, prefix: str, module: nn.Module) -> None:
        attributes = vars(module)
        self._add_dict(prefix, attributes["_buffers"], holds_buffers=True, any_size=True)
        self._add_dict(prefix, attributes, ignored=_TORCH_ATTRIBUTES, any_size=True)
        for key, weight in attributes["_parameters"].items():
            if weight is not None:
                self._add_weight_attributes(f"{prefix}{key}.", vars(weight))
        for kind in _HOOKS:
            for hook in attributes.get(kind, {}).values():
                self._wait(f"{prefix}{getattr(hook, '__name__', type(hook).__name__)}", hook)
        self._wait("", type(module))

    def _add_weight_attributes(self, prefix: str, attributes: dict[str, Any]) -> None:
        def read() -> dict[str, Any]:
            items = attributes.items()
            return {key: value for key, value in items if not key.startswith(_ENGINES_ATTRIBUTES)}

        scope = Scope(read, attributes.__setitem__, prefix, is_on_a_weight=True)
        scope.remove = lambda key: attributes.pop(key, None)
        self._add(scope)

    def _add_object(self, name: str, found: Any) -> None:
        self._wait("", type(found))
        if isinstance(getattr(found, "__dict__", None), dict):
            self._add_dict(f"{name}.", vars(found))
        slots = getattr(type(found), "__slots__", ())
        if slots and not isinstance(slots, str):

            def read() -> dict[str, Any]:
                return {slot: getattr(found, slot) for slot in slots if hasattr(found, slot)}

            self._add(Scope(read, partial(object.__setattr__, found), f"{name}."))

    def _add_container(self, name: str, found: Any) -> None:
        if len(found) > _MOST_OBJECTS:
            return
        if isinstance(found, dict) and all(isinstance(key, str | int) for key in found):
            self._add_dict(f"{name}.", found)
        elif isinstance(found, list):
            self._add(Scope(lambda: dict(enumerate(found)), found.__setitem__, f"{name}."))
        else:
            parts = found.values() if isinstance(found, dict) else found
            self._add_fixed(f"{name}.", dict(enumerate(parts)))

    def _add_class(self, found: type) -> None:
        for base in found.__bases__:
            self._wait("", base)
        if locations.is_users(file_of(sys.modules.get(found.__module__))):
            self._add(Scope(lambda: vars(found), partial(setattr, found), f"{found.__name__}."))

    def _add_function(self, name: str, found: FunctionType) -> None:
        self._wait(name, getattr(found, "__wrapped__", None))
        if not locations.is_users(found.__code__.co_filename):
            return
        cells = dict(zip(found.__code__.co_freevars, found.__closure__ or (), strict=True))
        cells = {key: cell for key, cell in cells.items() if self._is_new(cell)}

        def write(key: str, value: object) -> None:
            cells[key].cell_contents = value

        self._add(Scope(partial(_contents, cells), write, "", f" in {name}"))
        self._add_dict(f"{name}.", vars(found))
        defaults = dict(enumerate(found.__defaults__ or ())) | (found.__kwdefaults__ or {})
        self._add_fixed(f"{name}'s default ", defaults)
        self._add_globals(found.__globals__)

    def _add_globals(self, variables: dict[str, Any]) -> None:
        file = str(variables.get("__file__"))
        if locations.is_users(file) and self._is_new(variables):
            self._add_dict("", variables, suffix=f" in {Path(file).name}")

    def _add_fixed(self, prefix: str, members: Mapping[Any, Any]) -> None:
        """Members that cannot be replaced, but may change in place."""
        self._add(Scope(lambda: members, lambda *_: None, prefix))

    def _add_dict(
        self,
        prefix: str,
        variables: dict[Any, Any],
        *,
        ignored: Iterable[str] = (),
        any_size: bool = False,
        **options: Any,
    ) -> None:
        scope = Scope(lambda: variables, variables.__setitem__, prefix, **options)
        scope.remove = lambda key: variables.pop(key, None)
        scope.ignored.update(ignored)
        self._add(scope, any_size=any_size)

    def _add(self, scope: Scope, *, any_size: bool = False) -> None:
        self.scopes.append(scope)
        for key, value in list(scope.read().items()):
            if key in scope.ignored:
                continue
            is_pythons = str(key).startswith("__") and not callable(value)
            if is_pythons or _is_data(value, any_size):
                scope.ignored.add(key)
            elif scope.holds_buffers or scope.holds_weights or values.is_plain(value):
                has_another_name = not isinstance(value, _IMMUTABLE) and not self._is_new(value)
                if has_another_name:
                    scope.ignored.add(key)
            else:
                scope.ignored.add(key)
                self._wait(f"{scope.prefix}{key}", value)

    def _wait(self, name: str, found: object) -> None:
        if found is not None and self._depth < _DEEPEST and self._is_new(found):
            self._waiting.append((name, found, self._depth + 1))

    def _is_new(self, found: object) -> bool:
        is_new = id(found) not in self._seen
        self._seen[id(found)] = found  # held, so that its id is not used again
        return is_new


def _may_be_workloads(found: object) -> bool:
    """The standard library's objects, such as loggers and queues, hold no state of training."""
    package = type(found).__module__
    is_standard = package.partition(".")[0] in sys.stdlib_module_names
    if isinstance(found, Tensor) or package.startswith(_ENGINES):
        return False
    return not is_standard or isinstance(found, SimpleNamespace | Namespace)


def _is_data(value: object, any_size: bool) -> bool:
    if values.is_container(value) and len(value) > _MOST_ITEMS:  # type: ignore[arg-type]
        return True
    leaves = list(islice(values.leaves(value), _MOST_ITEMS + 1))
    arrays = [leaf for leaf in leaves if isinstance(leaf, Tensor | np.ndarray)]
    if len(leaves) > _MOST_ITEMS or len(arrays) > _MOST_ARRAYS:
        return True
    return not any_size and sum(map(_elements, arrays)) > _MOST_ELEMENTS


def _elements(array: Any) -> int:
    if isinstance(array, np.ndarray):
        return int(array.size)
    return int(array.numel()) if type(array) in (Tensor, nn.Parameter) else 0


def _contents(cells: Mapping[str, CellType]) -> dict[str, Any]:
    contents = {}
    for key, cell in cells.items():
        with suppress(ValueError):  # it has not been assigned yet
            contents[key] = cell.cell_contents
    return contents
