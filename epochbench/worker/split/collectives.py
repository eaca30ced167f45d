"""Marks the collectives that Python calls, under whatever name a script has imported them."""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any
from unittest.mock import patch

from epochbench.accelerator import torch_private
from epochbench.worker.split import stacks
from epochbench.worker.split.stacks import Line
from epochbench.worker.split.timeline import Phase, Timeline

_IN_AUTOGRAD = Phase.BACKWARD, Phase.REDUCTION  # which on a GPU has a thread of its own
_IN_A_COLLECTIVE = Phase.COLLECTIVE, Phase.BARRIER


@contextmanager
def marking_collectives(timeline: Timeline) -> Iterator[None]:
    with ExitStack() as patches:
        for owner, name in torch_private.collectives():
            marked = _marked(getattr(owner, name), timeline)
            patches.enter_context(patch.object(owner, name, marked))
        yield


def _marked(collective: Callable[..., Any], timeline: Timeline) -> Callable[..., Any]:
    def marked(*args: Any, **kwargs: Any) -> Any:
        if not timeline.is_open:
            return collective(*args, **kwargs)
        phase = timeline.phase
        is_training = phase in _IN_AUTOGRAD or threading.current_thread() is threading.main_thread()
        if not is_training or phase in _IN_A_COLLECTIVE:
            return collective(*args, **kwargs)
        timeline.enter(*_caller(inspect.currentframe()))
        try:
            return collective(*args, **kwargs)
        finally:
            timeline.enter(phase)

    return marked


def _caller(wrapper: FrameType | None) -> tuple[Phase, Line | None]:
    """An engine's own collective has no line. A barrier has one, whichever library passes it on."""
    phase = Phase.COLLECTIVE
    for frame in stacks.frames(wrapper and wrapper.f_back):
        line = stacks.line_of(frame)
        if line:
            return phase, line
        if frame.f_code.co_name.endswith("barrier"):
            phase = Phase.BARRIER
        is_interface = frame.f_code.co_filename.endswith(torch_private.COLLECTIVE_INTERFACE)
        if phase is Phase.COLLECTIVE and not is_interface:
            break
    return Phase.COLLECTIVE, None
