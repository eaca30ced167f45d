"""Follows a script between its updates: its batches, its passes, and where it draws numbers."""

import os
import random
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim import Optimizer

from epochbench.accelerator.torch_private import Fetcher
from epochbench.worker.checkpoints import sketches
from epochbench.worker.checkpoints.script.batches import Epoch, Fetched, with_indices
from epochbench.worker.checkpoints.script.cues import Cues
from epochbench.worker.data.batches import every_tensor
from epochbench.worker.script import tape
from epochbench.worker.script.discovery import owner_of
from epochbench.worker.script.draws import Draws
from epochbench.worker.script.events import Fetch, ScriptListener, is_data, script_line
from epochbench.worker.script.loaders import Loader
from epochbench.worker.script.watcher import Watcher

_MOST_KEPT = 256  # of the passes, and of one loader's batches. A resume may skip thousands
_SAMPLING = {
    torch: ("multinomial", "normal", "rand", "randint", "randn", "randn_like", "randperm"),
    np.random: ("choice", "permutation", "rand", "randint", "randn", "random", "shuffle"),
    random: ("choice", "choices", "randint", "random", "randrange", "sample", "shuffle"),
}  # fmt: skip


@dataclass
class Pass:
    """A call of a model from outside any other."""

    number: int
    updates_before: int
    root: nn.Module
    draws: Draws
    sites: dict[str, Draws]  # the lines that have drawn lately, with the state before each
    buffers: sketches.Buffers | None  # copies, unless an earlier pass of this update has them
    inputs: str = ""
    is_coarse: bool = False  # it computes in 16 bits
    trains: bool = False  # a gradient has come back through it


class _Site(NamedTuple):
    """The first draw at one line since the last pass."""

    updates_before: int
    passes_before: int
    draws: Draws


@dataclass
class _OfLoader:
    epoch: Epoch | None = None
    batches: deque[Fetched] = field(default_factory=lambda: deque(maxlen=_MOST_KEPT))


class Passes(ScriptListener):
    def __init__(self, watcher: Watcher, cues: Cues | None) -> None:
        self.updates = 0  # of all its optimizers
        self.last_outside_draw = -1  # the updates before it: outside any pass and any fetch
        self._watcher = watcher
        self._cues = cues
        self._passes: deque[Pass] = deque(maxlen=_MOST_KEPT)
        self._loaders: dict[Loader, _OfLoader] = {}
        self._sites: dict[str, _Site] = {}
        self._calls = self._fetches = self._depth = 0
        self._running: Pass | None = None
        self._owner = os.getpid(), threading.get_ident()
        self._draws = self._before_fetch = Draws.now()
        self._follows_a_draw = False

    @contextmanager
    def following(self) -> Iterator[None]:
        for module, names in _SAMPLING.items():
            for name in names:
                self._watcher.wrap(module, name, self._sample)
        self._watcher.wrap(Fetcher, "fetch", with_indices)
        with (
            self._watcher.listening(self),
            register_module_forward_pre_hook(self._enter),
            register_module_forward_hook(self._leave, with_kwargs=True, always_call=True),
        ):
            yield

    def trained_since(self, updates: int) -> list[Pass]:
        return [one for one in self._passes if one.trains and one.updates_before >= updates]

    def batches(self) -> list[Fetched]:
        training = (own.batches for loader, own in self._loaders.items() if loader.trains)
        return sorted((one for each in training for one in each), key=lambda one: one.number)

    def forget_before(self, updates: int) -> None:
        queues: list[deque[Any]] = [self._passes, *(own.batches for own in self._loaders.values())]
        for kept in queues:
            while kept and kept[0].updates_before < updates:
                kept.popleft()
        self._loaders = {
            key: own for key, own in self._loaders.items() if key.trains or own.batches
        }

    def before_fetch(self, loader: Loader) -> None:
        self._follows_a_draw = self._note_outside_draws()
        self._before_fetch = self._draws
        self._depth += 1  # a transform is a module, but its call is no pass

    def after_fetching(self, loader: Loader) -> None:
        self._depth -= 1
        self._draws = Draws.now()
        self._epoch_of(loader)

    def loader_gave(self, fetch: Fetch) -> None:
        self._fetches += 1
        if self._cues:
            self._cues.at_batch(self._fetches, fetch)
        epoch, loader = self._epoch_of(fetch.loader), fetch.loader
        self._draws = Draws.now()
        after = Draws.now(self._watcher.accelerator)
        fetched = Fetched(fetch, self._fetches, epoch, self.updates, (self._before_fetch, after))
        self._loaders[loader].batches.append(fetched)
        epoch.batches += 1

    def before_update(self, optimizer: Optimizer) -> None:
        self._note_outside_draws()

    def after_update(self, optimizer: Optimizer) -> None:
        self.updates += 1

    def _epoch_of(self, loader: Loader) -> Epoch:
        own = self._loaders.setdefault(loader, _OfLoader())
        if not own.epoch or own.epoch.number != len(loader.sampler_epochs):
            own.epoch = Epoch.begin(loader, self.updates, follows_a_draw=self._follows_a_draw)
        return own.epoch

    def _is_elsewhere(self) -> bool:
        if torch.compiler.is_compiling():
            return True
        return self._watcher.in_backward or self._owner != (os.getpid(), threading.get_ident())

    def _note_outside_draws(self) -> bool:
        before, self._draws = self._draws, Draws.now()
        has_drawn = not before.is_at(self._draws)
        if has_drawn:
            self.last_outside_draw = self.updates
        return has_drawn

    def _sample(self, draw: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        is_global = kwargs.get("generator") is None
        if is_global and not (self._is_elsewhere() or self._depth) and torch.is_grad_enabled():
            site = f"{draw.__name__} at {script_line()}"
            if self._cues:
                self._cues.at_site(site)
            if site not in self._sites or self._sites[site].passes_before < self._calls:
                draws = Draws.now(self._watcher.accelerator)
                self._sites[site] = _Site(self.updates, self._calls, draws)
            self.last_outside_draw = self.updates
        return draw(*args, **kwargs)

    def _enter(self, module: nn.Module, _: object) -> None:
        if self._is_elsewhere():
            return
        self._depth += 1
        if self._running and torch.is_autocast_enabled(self._watcher.accelerator.device.type):
            self._running.is_coarse = True
        if self._depth > 1:
            return
        with self._watcher.guard:
            self._note_outside_draws()
            self._begin_pass(module)

    def _begin_pass(self, module: nn.Module) -> None:
        if self._watcher.steps:  # a long evaluation is no hang
            self._watcher.heartbeat.tick()
        if not (torch.is_grad_enabled() and any(w.requires_grad for w in module.parameters())):
            return
        self._calls += 1
        draws, root = Draws.now(self._watcher.accelerator), owner_of(module)
        if self._cues:
            self._cues.at_pass(self._calls)
        has_buffers = any(one.root is root for one in self.trained_since(self.updates))
        # A batch may be drawn a step ahead.
        sites = {
            n: at.draws for n, at in self._sites.items() if at.updates_before >= self.updates - 1
        }
        buffers = None if has_buffers else sketches.Buffers.of(root)
        self._running = Pass(self._calls, self.updates, root, draws, sites, buffers)
        self._passes.append(self._running)

    def _leave(self, _: nn.Module, *call: Any) -> None:
        """`call` is the arguments, the keywords and the output. After an error it is shorter."""
        if self._is_elsewhere():
            return
        self._depth -= 1
        if self._depth:
            return
        self._draws = Draws.now()
        ended, self._running = self._running, None
        if not ended:
            return

        def note_gradient(_: Tensor) -> None:
            ended.trains = True

        with self._watcher.guard:
            ended.inputs = tape.digest(list(filter(is_data, every_tensor(call[:-1]))))
            for output in every_tensor(call[-1], depth=4):
                if output.grad_fn:
                    output.register_hook(note_gradient)
