"""Turns what a script does into events, and takes a plan one step further at each of its steps."""

import os
import sys
import threading
import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any, NoReturn
from unittest.mock import patch

import safetensors.torch
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.data import DataLoader

from epochbench import tasks
from epochbench.accelerator import Accelerator, torch_private
from epochbench.errors import InputError
from epochbench.launch.heartbeat import Heartbeat
from epochbench.record import Record
from epochbench.worker.group import Group
from epochbench.worker.script.events import Listener, Loader, Pass, Update, script_line

_MOST_PASSES_A_STEP = 1024
_CLIPPING = "clip_grad_norm_", "clip_grad_value_"
_WRAPPED = "module", "_orig_mod"  # where DDP and the engines, and torch.compile, keep the model


class Watcher:
    """A step is one of the optimizer that steps first. Another's, as in a GAN, falls within it."""

    def __init__(
        self,
        task: tasks.RankTask,
        accelerator: Accelerator,
        group: Group,
        heartbeat: Heartbeat,
        end: Callable[[Record | BaseException], NoReturn],
    ) -> None:
        self.case, self.accelerator, self.group = task.case, accelerator, group
        self.heartbeat, self.end = heartbeat, end
        self.steps = self.passes = 0
        self.models: list[nn.Module] = []  # the outermost modules that train
        self.updates: dict[int, Update] = {}  # by their optimizer's id, the first one first
        self.loaders: weakref.WeakKeyDictionary[Any, Loader] = weakref.WeakKeyDictionary()
        self.in_backward = False
        self._listeners: list[Listener] = []
        self._hooks = ExitStack()
        self._update_depth = self._passes_at_step = 0
        self._unscaled: Tensor | None = None
        self._has_deepspeed = False

    def follow(self, plan: Generator[None, None, Record]) -> None:
        self._plan = plan
        self._hooks.enter_context(register_optimizer_step_pre_hook(self._before_optimizer))
        self._hooks.enter_context(register_optimizer_step_post_hook(self._after_optimizer))
        self._wrap(torch.autograd, "backward", self._backward)
        self._wrap(torch.amp.GradScaler, "scale", self._scale)
        self._wrap(DataLoader, "__iter__", self._begin_epoch)
        self._wrap(torch_private.LoaderIterator, "__next__", self._fetch)
        self._wrap(torch, "save", self._save)
        self._wrap(safetensors.torch, "save_file", self._save)
        for name in _CLIPPING:
            self._wrap(nn.utils.clip_grad, name, self._clip)
        for name in (*_CLIPPING, "clip_grads_with_norm_"):
            self._wrap(nn.utils, name, self._clip)
        for owner in (torch.multiprocessing, sys.modules["torch.multiprocessing.spawn"]):
            self._wrap(owner, "start_processes", self._spawn)
        os.register_at_fork(after_in_child=self._listeners.clear)  # a loader's workers
        next(plan)

    @contextmanager
    def heard_by(self, *listeners: Listener) -> Iterator[None]:
        self._listeners += listeners
        try:
            yield
        finally:
            del self._listeners[-len(listeners) :]

    def watch_models(self, outermost: list[nn.Module]) -> None:
        self.models = outermost
        # Scripts often evaluate the module inside the wrapper.
        inner = (m for model in outermost for m in _with_wrapped(model))
        for module in dict.fromkeys(inner):
            module.register_forward_pre_hook(self._forward, with_kwargs=True)

    def _wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return original(*args, **kwargs)
            return around(original, *args, **kwargs)

        self._hooks.enter_context(patch.object(owner, name, wrapper))

    def _forward(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if not (torch.compiler.is_compiling() or self.in_backward):
            self._tick()
            for listener in self._listeners:
                listener.forward(module, (args, kwargs))

    def _backward(self, backward: Callable[..., None], tensors: Any, *args: Any, **kw: Any) -> None:
        if self.in_backward:  # checkpointing has passes of its own
            return backward(tensors, *args, **kw)
        self.passes += 1
        if self.passes - self._passes_at_step > _MOST_PASSES_A_STEP:
            self._refuse(
                f"made {_MOST_PASSES_A_STEP:,} backward passes without a step of a torch "
                "optimizer. Update the weights with one from torch.optim."
            )
        self._watch_deepspeed()
        root = tensors if isinstance(tensors, Tensor) else tensors[0]
        one = Pass(root, (root if self._unscaled is None else self._unscaled).detach())
        self._unscaled = None
        self._tick()
        for listener in self._listeners:
            listener.before_backward(one)
        self.in_backward = True
        try:
            backward(tensors, *args, **kw)
        finally:
            self.in_backward = False
        for listener in self._listeners:
            listener.after_backward()
        return None

    def _scale(self, scale: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
        self._unscaled = outputs if isinstance(outputs, Tensor) else None
        return scale(scaler, outputs)

    def _begin_epoch(self, begin: Callable[..., Any], loader: DataLoader[Any]) -> Any:
        if loader not in self.loaders:
            self.loaders[loader] = Loader(
                weakref.ref(loader), script_line(), loader.batch_size or 0
            )
        known = self.loaders[loader]
        known.sampler_epochs.append(getattr(known.sampler, "epoch", None))
        with self._fetching(known):
            iterator = begin(loader)
        self.loaders[iterator] = known
        return iterator

    def _fetch(self, fetch: Callable[..., Any], iterator: Any) -> Any:
        if (loader := self.loaders.get(iterator)) is None:
            return fetch(iterator)
        with self._fetching(loader):
            batch = fetch(iterator)
        for listener in self._listeners:
            listener.batch(loader, batch)
        return batch

    @contextmanager
    def _fetching(self, loader: Loader) -> Iterator[None]:
        # No step waits for a thread that reads ahead.
        waiting = self._listeners if threading.current_thread() is threading.main_thread() else []
        for listener in waiting:
            listener.before_fetch(loader)
        try:
            yield
        finally:
            for listener in waiting:
                listener.after_fetch(loader)

    def _save(self, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not torch_private.is_pickling(kwargs):
            for listener in self._listeners:
                listener.saving()
        return save(*args, **kwargs)

    def _clip(self, clip: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for listener in self._listeners:
                stack.enter_context(listener.clipping())
            return clip(*args, **kwargs)

    def _spawn(self, *_: object, **__: object) -> NoReturn:
        self._refuse(
            "spawns its own ranks. Have it read RANK and WORLD_SIZE, as under torchrun, and call "
            "its training function directly."
        )

    def _before_optimizer(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        self._update_depth += 1
        if self._update_depth > 1:  # inside an engine's own
            return None
        if (update := self.updates.get(id(optimizer))) is None:
            update = self.updates[id(optimizer)] = Update(optimizer)
        if not callable(closure := kwargs.get("closure", args[1] if len(args) > 1 else None)):
            self._before_update(update)
            return None

        def closure_then_update() -> Any:  # Lightning makes its passes in there
            loss = closure()
            self._before_update(update)
            return loss

        return args[:1], {**kwargs, "closure": closure_then_update}

    def _after_optimizer(self, optimizer: Optimizer, *_: object) -> None:
        self._update_depth -= 1
        if not self._update_depth:
            self._after_update(self.updates[id(optimizer)])

    def _watch_deepspeed(self) -> None:
        """It may step the optimizer many times in one update, on flat parts of the weights."""
        if self._has_deepspeed or "deepspeed" not in sys.modules:
            return
        import deepspeed

        from epochbench.engines import deepspeed_private
        from epochbench.worker.script.zero import ZeroUpdate

        def step(take_step: Callable[..., None], engine: Any, *args: Any, **kwargs: Any) -> None:
            if (update := self.updates.get(id(engine))) is None:
                update = self.updates[id(engine)] = ZeroUpdate(engine)
            self._before_update(update)
            self._update_depth += 1
            take_step(engine, *args, **kwargs)
            self._update_depth -= 1
            self._after_update(update)

        self._has_deepspeed = True
        self._wrap(deepspeed.DeepSpeedEngine, deepspeed_private.MODEL_STEP, step)

    def _before_update(self, update: Update) -> None:
        if not self.steps:
            self._require_the_cases_devices(update)
        for listener in self._listeners:
            listener.before_update(update)

    def _after_update(self, update: Update) -> None:
        for listener in self._listeners:
            listener.after_update(update)
        if update is next(iter(self.updates.values())):
            self.steps, self._passes_at_step = self.steps + 1, self.passes
            self.heartbeat.finish_step()
            try:
                next(self._plan)
            except StopIteration as done:
                self.end(done.value)
            except Exception as error:  # the script must not catch it
                self.end(error)

    def _require_the_cases_devices(self, update: Update) -> None:
        ranks, wanted = self.group.size, self.accelerator.device
        if ranks > 1 and not (dist.is_initialized() and dist.get_world_size() == ranks):
            self._refuse(
                f"has not joined a process group of {ranks} ranks, so each would train on its own. "
                "Call torch.distributed.init_process_group(), as under torchrun."
            )
        if (
            wanted not in (found := {weight.device for weight in update.weights})
            and update.is_resident
        ):
            self._refuse(
                f"trains on {min(map(str, found))}, and this rank's device is {wanted}. Have it "
                "use the GPU that LOCAL_RANK names, or give --device cpu."
            )

    def _tick(self) -> None:
        if self.steps:  # or a script that never trains would never be stopped
            self.heartbeat.tick()

    def _refuse(self, what: str) -> NoReturn:
        self.end(InputError(f"{self.case.model.path.name} {what}"))


def _with_wrapped(module: nn.Module) -> Iterator[nn.Module]:
    yield module
    for name, child in module.named_children():
        if name in _WRAPPED or name.endswith("_module"):
            yield from _with_wrapped(child)
