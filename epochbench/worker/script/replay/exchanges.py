"""Notes what a script itself sends to other ranks on the way to its loss."""

import inspect
import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch.distributed as dist
from torch import Tensor

from epochbench.locations import is_users
from epochbench.worker.data.batches import every_tensor
from epochbench.worker.script.watcher import Watcher

_COLLECTIVE = re.compile(r"_?(all_?(reduce|gather|to_?all)|reduce_scatter)\w*")
_ENGINES = "torch.distributed.fsdp", "torch.nn.parallel", "deepspeed"
_MOST_NUMBERS = 4  # in a tensor that holds counts, and not features


class Exchanges:
    def __init__(self, watcher: Watcher) -> None:
        self.numbers: list[float] = []
        self.has_tensors = False
        self._watcher = watcher

    def forget(self) -> None:
        self.numbers, self.has_tensors = [], False

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as patches:
            for name in filter(_COLLECTIVE.fullmatch, dir(dist.ProcessGroup)):
                noting = self._noting(getattr(dist.ProcessGroup, name), "reduce" in name)
                patches.enter_context(patch.object(dist.ProcessGroup, name, noting))
            yield

    def _noting(self, collective: Callable[..., Any], is_in_place: bool) -> Callable[..., Any]:
        def noting(group: Any, *args: Any, **kwargs: Any) -> Any:
            if not self._watcher.in_backward and not _is_an_engines():
                for tensor in every_tensor(args[:1] if is_in_place else args[1:2]):
                    self._note(tensor)
            return collective(group, *args, **kwargs)

        return noting

    def _note(self, tensor: Tensor) -> None:
        if tensor.numel() > _MOST_NUMBERS:
            self.has_tensors = True
        else:
            self.numbers += tensor.detach().flatten().double().tolist()


def _is_an_engines() -> bool:
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if str(frame.f_globals.get("__name__")).startswith(_ENGINES):
            return True
        if is_users(frame.f_code.co_filename) or frame.f_code.co_name == "forward":
            break
    return False
