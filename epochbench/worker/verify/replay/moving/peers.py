"""Sees code depend on the other ranks. The reference has none, so there it gives other results."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from epochbench.accelerator import torch_private


class Dependence(torch_private.TorchDispatchMode):
    was_seen = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.was_seen |= "c10d" in func.namespace
        return func(*args, **(kwargs or {}))


@contextmanager
def watching() -> Iterator[Dependence]:
    """For a collective, or a question about the number of ranks."""
    with torch_private.watching_world_size() as world_size, Dependence() as dependence:
        yield dependence
    dependence.was_seen |= world_size.called
