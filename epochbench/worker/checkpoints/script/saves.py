"""Notices that a script saves, in whichever library's way."""

import inspect
import os
import sys
import threading
import traceback
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict_saver

from epochbench import locations
from epochbench.worker.script.events import ScriptListener
from epochbench.worker.script.watcher import Watcher

# For those who save without torch or safetensors.
_SUFFIXES = ".ckpt", ".npz", ".pickle", ".pkl", ".pt", ".pth"
_BY_A_THREAD = "a thread"


class Saves(ScriptListener):
    """A site is the lines of the script's own that led to a save."""

    def __init__(self, watcher: Watcher, ignored_sites: Collection[str]) -> None:
        self.sites: set[str] = set()
        self.is_by_a_thread = False  # which may hold the state of an earlier step
        self._watcher = watcher
        self._ignored_sites = ignored_sites
        self._unfinished: list[Any] = []
        self._has_async_saves = False  # their thread is then no save of its own
        for module in (dcp, state_dict_saver):
            watcher.wrap(module, "async_save", self._start_saving)
        sys.addaudithook(self._hear)

    def before_saving(self) -> None:
        is_main = threading.current_thread() is threading.main_thread()
        if not self._watcher.steps or (self._has_async_saves and not is_main):
            return
        site = _site() if is_main else _BY_A_THREAD
        if site not in self._ignored_sites:
            self.sites.add(site)
            self.is_by_a_thread |= not is_main

    def finish(self) -> None:
        """Waits for DCP's asynchronous saves."""
        for saving in self._unfinished:
            getattr(saving, "upload_completion", saving).result()

    def _start_saving(self, start: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.before_saving()
        self._has_async_saves = True
        saving = start(*args, **kwargs)
        self._unfinished.append(saving)
        return saving

    def _hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or not isinstance(arguments[0], str | os.PathLike):
            return
        path, _, flags = arguments
        is_written_anew = flags & os.O_WRONLY and not flags & os.O_APPEND
        if is_written_anew and any(suffix in _SUFFIXES for suffix in Path(path).suffixes):
            self.before_saving()


def _site() -> str:
    stack = traceback.walk_stack(inspect.currentframe())
    lines = ((frame.f_code.co_filename, line) for frame, line in stack)
    return ascii([(Path(file).name, line) for file, line in lines if locations.is_users(file)])
