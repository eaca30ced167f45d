"""Records which modules with weights a pass calls, forward and backward, and compares ranks."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from epochbench.accelerator.torch_private import tree_leaves
from epochbench.engines.hazards import is_within
from epochbench.plan.hazard import Hazard
from epochbench.worker.group import Group


class Call(NamedTuple):
    caller: str  # the innermost running module that contains it
    module: str


def hookable_modules(model: nn.Module) -> dict[str, nn.Module]:
    modules = model.named_modules()
    return {name: m for name, m in modules if not isinstance(m, torch.jit.ScriptModule)}


def has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def tensors_in(value: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def enclosing(running: list[str], name: str) -> str:
    """The innermost of the running modules that contains this one."""
    outer = (other for other in reversed(running) if other != name and is_within(name, other))
    return next(outer, "")


class Calls:
    def __init__(self, model: nn.Module) -> None:
        modules = {name: m for name, m in hookable_modules(model).items() if has_weights(m)}
        self._names = list(modules)
        self._numbers = {name: number for number, name in enumerate(modules)}
        self._running: list[str] = []
        self._ever_ran = {""}
        self._calls: list[Call] = []
        for name, module in modules.items():
            module.register_forward_pre_hook(partial(self._before, name))
            module.register_forward_hook(partial(self._after, name), always_call=True)

    @contextmanager
    def recording(self) -> Iterator[list[Call]]:
        self._calls = []
        yield self._calls

    def of_rank_zero(self, own: list[Call], group: Group) -> list[Call]:
        numbers = torch.tensor([[self._numbers[name] for name in call] for call in own])
        count = int(group.of_rank_zero(torch.tensor([len(own)])))
        if group.rank > 0:
            numbers = numbers.new_empty(count, 2)
        pairs = group.of_rank_zero(numbers).tolist()
        return [Call(self._names[caller], self._names[module]) for caller, module in pairs]

    def caller_of(self, name: str) -> str:
        """The innermost module that has ever run and is this one or contains it."""
        return max((other for other in self._ever_ran if is_within(name, other)), key=len)

    def _before(self, name: str, *_: object) -> None:
        if self._running or not name:  # else checkpointing is calling it again
            self._calls.append(Call(enclosing(self._running, name), name))
            self._running.append(name)
            self._ever_ran.add(name)

    def _after(self, name: str, _: nn.Module, __: object, output: Any) -> None:
        if not self._running:
            return
        self._running.pop()
        call = Call(enclosing(self._running, name), name)
        for tensor in tensors_in(output):
            if tensor.grad_fn:
                tensor.register_hook(lambda _: self._calls.append(call))


def differences(own: list[Call], other: list[Call]) -> Iterator[Hazard]:
    """One for each module that called its parts otherwise in the two passes."""
    if own == other:
        return
    own_parts, other_parts = _by_caller(own), _by_caller(other)
    for caller in sorted(own_parts.keys() | other_parts.keys()):
        first, second = own_parts[caller], other_parts[caller]
        if first == second:
            continue
        by_count = (Counter(first) - Counter(second)) | (Counter(second) - Counter(first))
        by_order = (a for a, b in zip(first, second, strict=False) if a != b)
        yield Hazard(kind="varies", module=next(itertools.chain(by_count, by_order)), scope=caller)


def _by_caller(calls: list[Call]) -> defaultdict[str, list[str]]:
    parts = defaultdict(list)
    for caller, module in calls:
        parts[caller].append(module)
    return parts
