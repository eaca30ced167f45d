"""Imports DeepSpeed's Muon optimizer in an agent without Inductor, which takes a second or more.

ZeRO imports Muon to ask whether it is the optimizer, and Muon's functions are decorated with
`torch.compile`. Here they are compiled when they are first called.
"""

from collections.abc import Callable
from functools import cache, partial, wraps
from importlib import import_module
from typing import Any
from unittest.mock import patch

import torch

from epochbench.engines import deepspeed_private


def _compile_at_first_call(function: Callable[..., Any]) -> Callable[..., Any]:
    compiled = cache(partial(_compile, function))

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (function if torch.compiler.is_compiling() else compiled())(*args, **kwargs)

    return call


_compile = torch.compile
with patch("torch.compile", _compile_at_first_call):
    import_module(deepspeed_private.MUON)
