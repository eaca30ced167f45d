"""Learns, in untimed steps, what each of the user's lines does with tensors.

A stack does not show whether a line is in a matrix product or in `time.sleep`.
"""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from epochbench.worker.split import stacks
from epochbench.worker.split.stacks import Line

# A tensor's methods that bring its value to the host.
WAITING = "item", "tolist", "cpu", "__float__", "__int__", "__bool__", "__format__", "__repr__"


class OperatorLines(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.with_operators: set[Line] = set()
        self.computing: set[Line] = set()  # a part of a model, or of what is back-propagated
        self.waiting: set[Line] = set()  # for a tensor's value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not torch.compiler.is_compiling():
            self._note(getattr(func, "__name__", ""), result)
        return result

    def _note(self, operator: str, result: object) -> None:
        line = next(stacks.user_lines(inspect.currentframe()), None)
        if line is None or line in self.computing:
            return
        self.with_operators.add(line)
        if operator in WAITING:
            self.waiting.add(line)
        elif any(f.f_code.co_name == "forward" for f in stacks.frames(inspect.currentframe())):
            self.computing.add(line)
        elif type(result) is Tensor and result.grad_fn:
            # Only if the backward pass comes this way. A weight's norm for a log has a graph too.
            result.grad_fn.register_prehook(lambda _: self.computing.add(line))
