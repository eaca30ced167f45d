"""Reads a Python stack: which line of the user's is running, and what that line has called."""

from collections.abc import Iterator
from enum import Enum, auto
from functools import cache
from types import FrameType
from typing import NamedTuple

from epochbench import locations, text
from epochbench.accelerator import torch_private

Line = tuple[str, int]  # a file, and a line's number


class Callee(Enum):
    """What the user's line is waiting for."""

    OTHER = auto()  # the line itself, a built-in, or a library that is not torch
    TORCH = auto()
    MODULE = auto()
    COMPILED = auto()
    AUTOGRAD = auto()
    OPTIMIZER = auto()  # zero_grad(), clipping or a loss scaler
    COLLECTIVE = auto()  # one that the timeline cannot mark
    DEVICE = auto()


class Place(NamedTuple):
    line: Line | None  # the innermost that is the user's
    callee: Callee
    is_in_module: bool


def frames(innermost: FrameType | None) -> Iterator[FrameType]:
    while innermost:
        yield innermost
        innermost = innermost.f_back


def line_of(frame: FrameType) -> Line | None:
    """None unless it is the user's."""
    file = _users_file(frame.f_code.co_filename)
    return (file, frame.f_lineno or 0) if file else None


def user_lines(innermost: FrameType | None) -> Iterator[Line]:
    return filter(None, map(line_of, frames(innermost)))


def place_of(innermost: FrameType) -> Place:
    line, callee, is_in_module = None, Callee.OTHER, False
    for frame in frames(innermost):
        called = _callee(frame.f_code.co_filename, frame.f_code.co_name)
        is_in_module |= called is Callee.MODULE
        if called is Callee.COMPILED:  # generated files would pass for the user's
            line, callee = None, called
        elif line is None:
            line = line_of(frame)
            # The outermost call names the work, but for a collective, wherever it is called.
            is_vague = called is Callee.TORCH and callee is not Callee.OTHER
            if called is not Callee.OTHER and callee is not Callee.COLLECTIVE and not is_vague:
                callee = called
    return Place(line, callee, is_in_module)


@cache
def _users_file(file: str) -> str | None:
    return text.encodable(file) if locations.is_users(file) else None


@cache
def _callee(file: str, function: str) -> Callee:
    if file.endswith("/horovod/torch/mpi_ops.py"):
        return Callee.COLLECTIVE
    _, is_torchs, inside = file.rpartition("-packages/torch/")
    if not is_torchs:
        return Callee.OTHER
    if (inside, function) == torch_private.MODULE_CALL:
        return Callee.MODULE
    if (inside, function) == torch_private.COMPILED_CALL:
        return Callee.COMPILED
    if inside == torch_private.FUNCTIONAL_COLLECTIVES:
        return Callee.COLLECTIVE
    if function == "synchronize":
        return Callee.DEVICE
    if inside.startswith(("optim/", "nn/utils/clip_grad", "amp/grad_scaler")):
        return Callee.OPTIMIZER
    return Callee.AUTOGRAD if inside == "autograd/graph.py" else Callee.TORCH
