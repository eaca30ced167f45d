"""Follows a pass from block to block, and skips each block that repeats an earlier one.

A block that takes the previous block's output and hands its own to the next is a pattern. A later
block of the same kind only passes its input on, and the pattern's stretches stand for its own. So
a model of 80 like blocks costs as much as one of two.
"""

import itertools
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn

from epochbench.accelerator import torch_private
from epochbench.engines.trace import ROOT
from epochbench.worker.estimate.timeline import Stretch, Timeline
from epochbench.worker.estimate.values import tensors_in


@dataclass(eq=False)
class Visit:
    """One call of a block."""

    block: int
    kind: Hashable = None
    pattern: "Visit | None" = None  # if it was skipped
    can_be_pattern: bool = False
    other_outputs: tuple[Any, ...] | None = None  # after the first, if it returns a tuple


class Place(NamedTuple):
    visit: Visit
    is_backward: bool


OUTSIDE = Visit(ROOT)


def kind_of(block: nn.Module) -> Hashable:
    """Equal for blocks with the same layers, switches and shapes."""
    layers: tuple[object, ...] = tuple(
        (type(layer), *(value for value in vars(layer).values() if isinstance(value, bool | str)))
        for layer in block.modules()
    )
    return layers, tuple(map(_described, block.parameters()))


class Follower:
    def __init__(self, timeline: Timeline, kinds: dict[nn.Module, Hashable]) -> None:
        self.skipped: dict[int, Visit] = {}  # each such block's pattern
        self._timeline = timeline
        self._kinds = kinds
        self._patterns: dict[Hashable, Visit] = {}
        self._last = OUTSIDE
        self._last_output: Callable[[], Tensor | None] = lambda: None

    @contextmanager
    def following(self) -> Iterator[None]:
        self._timeline.enter(Place(OUTSIDE, is_backward=False))
        with ExitStack() as stack:
            for number, block in enumerate(self._kinds):
                forward = partial(self._call, number, self._kinds[block], block.forward)
                stack.enter_context(patch.object(block, "forward", forward))
            yield

    def stretches(self) -> Iterator[tuple[Place, Stretch]]:
        """Those of the whole model, in order."""
        by_place = itertools.groupby(self._timeline.stretches[1:], lambda stretch: stretch.place)
        groups = [(place, list(stretches)) for place, stretches in by_place]
        traced = dict(groups)
        for place, stretches in groups:
            if place.visit.pattern:
                stretches = traced.get(Place(place.visit.pattern, place.is_backward), [])
            yield from ((place, stretch) for stretch in stretches)

    def _call(
        self, number: int, kind: Hashable, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        timeline = self._timeline
        inputs = tensors_in(args, kwargs)
        place = timeline.stretches[-1].place
        # The model's own checkpointing calls a block again, and a block may contain another.
        if place.is_backward and number in self.skipped:
            return _passed_on(inputs[0], self.skipped[number])
        if place.is_backward or place.visit is not OUTSIDE or not inputs:
            return forward(*args, **kwargs)

        visit = Visit(number, kind=(kind, *map(_described, inputs)))
        is_chained = inputs[0] is self._last_output() and torch.is_grad_enabled()
        if is_chained:
            self._close_last_visit()
            visit.pattern = self._patterns.get(visit.kind)
        else:
            self._on_gradient(inputs[0], OUTSIDE)
        timeline.enter(Place(visit, is_backward=False))
        timeline.stretches[-1].work["hidden_bytes"] += inputs[0].nbytes
        if visit.pattern:
            self.skipped[number] = visit.pattern
            output = _passed_on(inputs[0], visit.pattern)
        else:
            output = forward(*args, **kwargs)
        timeline.enter(Place(OUTSIDE, is_backward=False))

        first = output[0] if isinstance(output, tuple | list) and output else output
        if isinstance(first, Tensor):
            visit.can_be_pattern = is_chained and _described(first) == _described(inputs[0])
            if first is not output:
                visit.other_outputs = torch_private.tree_map_only(Tensor, _maker, (*output[1:],))
            self._last, self._last_output = visit, weakref.ref(first)
            self._on_gradient(first, visit)
        return output

    def _close_last_visit(self) -> None:
        """After a chained block the caller frees its input. That is a part of the pattern."""
        last = self._last
        stretch = self._timeline.stretches[-1]
        if stretch.work:  # the caller does work of its own, which a skip would not leave out
            return
        stretch.place = Place(last, is_backward=False)
        if last.can_be_pattern:
            self._patterns.setdefault(last.kind, last)

    def _on_gradient(self, tensor: Tensor, visit: Visit) -> None:
        if tensor.requires_grad:
            tensor.register_hook(lambda _: self._timeline.enter(Place(visit, is_backward=True)))


def _described(tensor: Tensor) -> Hashable:
    return tuple(tensor.shape), tensor.dtype, tensor.requires_grad


def _maker(tensor: Tensor) -> "partial[Tensor]":
    """Keeping the tensor itself would keep its memory."""
    return partial(torch.empty, tensor.shape, dtype=tensor.dtype)


def _passed_on(hidden: Tensor, pattern: Visit) -> Any:
    output = hidden.view_as(hidden)  # a node of its own marks the block in the backward pass
    if pattern.other_outputs is None:
        return output
    return output, *torch_private.tree_map_only(partial, lambda make: make(), pattern.other_outputs)
