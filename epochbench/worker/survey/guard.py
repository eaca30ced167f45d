"""Stops a check, and so asks for a survey, before ranks that differ can wait for each other."""

import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from epochbench import tasks
from epochbench.engines.objective import Objective
from epochbench.errors import InputError
from epochbench.worker.rank import Rank
from epochbench.worker.survey.calls import has_weights, hookable_modules
from epochbench.worker.survey.decisions import Decisions

_END = -1  # of a pass, among its modules' numbers


class Guard:
    """Every pass must call the modules, and reach as many weights, as every rank's first did."""

    _model: Objective
    _modules: list[nn.Module]

    def __init__(self, rank: Rank) -> None:
        self._group = rank.group
        self._is_needed = rank.info.ranks > 1 and rank.strategy.needs_like_passes()
        self._is_needed &= not rank.is_surveyed
        self._has_whole_passes = rank.case.pp_size == 1
        self._first: list[int] = []
        self._position: int | None = None  # in the running pass
        self._is_learning = True

    @contextmanager
    def first_pass(self, model: Objective) -> Iterator[None]:
        """Surrounds a pass with no engine. All ranks do this together."""
        if not self._is_needed:
            yield
            return
        self._take(model)
        decisions = Decisions(model)
        with self._hooked(), decisions.watching():
            yield
        del self._model, self._modules  # the engine may get another build, and needs the memory
        self._is_learning = False
        digest = zlib.crc32(repr(self._first).encode())
        if self._group.largest(digest) != digest or decisions.hazards:
            raise InputError(tasks.SURVEY_NEEDED)

    @contextmanager
    def set_up(self, model: Objective) -> Iterator[None]:
        """Surrounds the engine's set-up. Hooks that are added last run before the engine's own."""
        self._take(model)
        yield
        if self._is_needed and self._has_whole_passes:
            self._hooked()

    def _take(self, model: Objective) -> None:
        self._model = model
        self._modules = [m for m in hookable_modules(model).values() if has_weights(m)]

    def _hooked(self) -> ExitStack:
        numbers = {module: number for number, module in enumerate(self._modules)}

        # Closures, as a copy of the model would take a method's whole object along.
        def before(module: nn.Module, _: object) -> None:
            if torch.compiler.is_compiling():  # the model has compiled a part of itself
                return
            if module is self._model:
                self._position = 0
            self._expect(numbers[module])

        def after(_: nn.Module, __: object, loss: Any) -> None:
            if isinstance(loss, Tensor) and loss.requires_grad:
                self._expect(_END)
                self._expect(_weights_reached(loss))
            self._position = None

        hooks = ExitStack()
        for module in self._modules:
            hooks.enter_context(module.register_forward_pre_hook(before, prepend=True))
        hooks.enter_context(self._model.register_forward_hook(after, prepend=True))
        return hooks

    def _expect(self, number: int) -> None:
        position = self._position
        if position is None or not (self._model.training and torch.is_grad_enabled()):
            return
        if self._is_learning:
            self._first.append(number)
        elif self._first[position : position + 1] != [number]:
            raise InputError(tasks.SURVEY_NEEDED)
        self._position = position + 1


def _weights_reached(loss: Tensor) -> int:
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return sum(isinstance(getattr(node, "variable", None), nn.Parameter) for node in seen)
