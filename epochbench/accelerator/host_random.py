"""The host's global random generators: Python's, NumPy's and torch's."""

import json
import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

_State = tuple[Any, Any, torch.Tensor]


def seed(number: int) -> None:
    random.seed(number)
    np.random.seed(number % 2**32)
    torch.default_generator.manual_seed(number)


def is_global(generator: object) -> bool:
    owners = getattr(random.random, "__self__", None), getattr(np.random.rand, "__self__", None)
    return any(generator is owner for owner in (*owners, torch.default_generator))


def unseeded_follow_global() -> AbstractContextManager[object]:
    """Within it, NumPy's new generators without a seed take one from Python's global generator."""
    return patch("numpy.random.bit_generator.randbits", random.getrandbits)


def state_bytes() -> bytes:
    """Python's and NumPy's states, in a form that is only good for comparing."""
    states = [random.getstate(), np.random.get_state(legacy=False)]
    return json.dumps(states, default=np.ndarray.tolist).encode()


class Fork:
    """Draws that neither follow nor move the others'. With no seed, it starts where they are."""

    def __init__(self, number: int | None = None) -> None:
        self._state = _state()
        if number is not None:
            with self.drawing():
                seed(number)

    @contextmanager
    def drawing(self) -> Iterator[None]:
        outer = _swap(self._state)
        try:
            yield
        finally:
            self._state = _swap(outer)


def _state() -> _State:
    return random.getstate(), np.random.get_state(), torch.get_rng_state()


def _swap(state: _State) -> _State:
    before = _state()
    random.setstate(state[0])
    np.random.set_state(state[1])
    torch.set_rng_state(state[2])
    return before
