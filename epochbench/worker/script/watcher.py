"""A script as a source of events.

The measurement is a generator. An optimizer hook advances it once per step.
"""

import inspect
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, wraps
from types import TracebackType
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
from epochbench.results.findings import Finding
from epochbench.worker.events import NO_FINITE_GRADIENT, Listener, Source
from epochbench.worker.group import Group
from epochbench.worker.script.events import Clip, Fetch, ScriptListener, Update, script_line
from epochbench.worker.script.loaders import Collated, Loader, Loaders
from epochbench.worker.script.named_weights import Names, replicated_weights

_MOST_PASSES_A_STEP = 1024
_CLIPPING = "clip_grad_norm_", "clip_grad_value_"
_WRAPPED = "module", "_orig_mod"  # where DDP and the engines, and torch.compile, keep the model
_STEPS_TO_MEET_ALL_OPTIMIZERS = 2


class ScriptEnded(InputError):
    """Without an error of its own, but before the measurement did."""


class _Guard:
    """Surrounds listeners. Their fault ends the rank, as the script might catch it and go on."""

    def __init__(self, end: Callable[[BaseException], NoReturn]) -> None:
        self._end = end

    def __enter__(self) -> None: ...

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        if isinstance(error, Exception):
            self._end(error)


class Watcher(Source):
    """A step is one of the optimizer that steps first. Another's, as in a GAN, falls within it."""

    current_update: Update  # the one that `before_update` and `after_update` tell of

    def __init__(
        self,
        task: tasks.ScriptTask,
        accelerator: Accelerator,
        group: Group,
        heartbeat: Heartbeat,
        end: Callable[[Record | BaseException], NoReturn],
    ) -> None:
        super().__init__(accelerator, group, heartbeat)
        self.case = task.case
        self.end = end
        self.passes = 0
        self.unreadable: Finding | None = None  # on this rank
        self.models: list[nn.Module] = []  # the outermost modules that train
        self.entries: list[nn.Module] = []  # the same, but inside the wrappers of any engine
        self.roots: list[nn.Module] = []  # those that hold all its weights, the frozen ones too
        self.updates: dict[int, Update] = {}  # by their optimizer's id, the first one first
        self.loaders = Loaders()
        self.guard = _Guard(end)
        self.in_backward = False
        self.is_time_first = False  # in its model's input
        self._script_listeners: list[ScriptListener] = []
        self._hooks = ExitStack()
        self._update_depth = self._passes_at_step = self._updates_begun = 0
        self._unscaled: Tensor | None = None
        self._has_deepspeed = False
        self._still_to_be_called: set[nn.Module] = set()  # by the wrapper whose pass has begun

    @property
    def first_update(self) -> Update:
        return next(iter(self.updates.values()))

    @property
    def optimizer(self) -> Optimizer:
        optimizer: Optimizer = self.first_update.optimizer
        return optimizer

    @cached_property
    def names(self) -> Names:
        """Ask only from the first update on, when the models are known."""
        return Names(self.roots)

    def replicated_weights(self) -> Iterator[tuple[str, Tensor]]:
        for update in self.updates.values():
            yield from replicated_weights(update, self.names)

    def why_no_gradients(self) -> Finding:
        return NO_FINITE_GRADIENT

    def why_unreadable(self) -> Finding | None:
        return self.group.first_finding(self.unreadable)

    def describe_end(self) -> str:
        return f"after {self.steps} steps"

    def follow(self, measurement: Generator[None, None, Record]) -> None:
        self._measurement = measurement
        self._hooks.enter_context(register_optimizer_step_pre_hook(self._before_optimizer))
        self._hooks.enter_context(register_optimizer_step_post_hook(self._after_optimizer))
        self.wrap(torch.autograd, "backward", self._backward)
        self.wrap(torch.amp.GradScaler, "scale", self._scale)
        self.wrap(torch.amp.GradScaler, "step", self._step_or_skip)
        self.wrap(DataLoader, "__iter__", self._begin_epoch)
        self.wrap(torch_private.LoaderIterator, "__next__", self._fetch)
        self.wrap(torch, "save", self._save)
        self.wrap(safetensors.torch, "save_file", self._save)
        for name in _CLIPPING:
            self.wrap(nn.utils.clip_grad, name, self._clip)
        for name in (*_CLIPPING, "clip_grads_with_norm_"):
            self.wrap(nn.utils, name, self._clip)
        for owner in (torch.multiprocessing, sys.modules["torch.multiprocessing.spawn"]):
            self.wrap(owner, "start_processes", self._spawn)
        os.register_at_fork(after_in_child=lambda: self.set_listeners([]))  # a loader's workers
        next(measurement)

    def interrupt(self, error: BaseException) -> None:
        """Tells the measurement that the script has ended. It may return what it has so far."""
        try:
            self._measurement.throw(error)
        except StopIteration as done:
            self.end(done.value)

    def watch_models(self, outermost: list[nn.Module]) -> None:
        self.models = outermost
        # Scripts often evaluate the module inside the wrapper.
        modules = (module for model in outermost for module in _with_wrapped(model))
        self._inside = {module: set(_with_wrapped(module)) - {module} for module in modules}
        for module in self._inside:
            module.register_forward_pre_hook(self._forward, with_kwargs=True)

    def set_listeners(self, listeners: list[Listener]) -> None:
        super().set_listeners(listeners)
        self._script_listeners = [one for one in listeners if isinstance(one, ScriptListener)]

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """For the rest of the run. `around` gets the original, and then the call's arguments."""
        original = getattr(owner, name)

        @wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return original(*args, **kwargs)
            return around(original, *args, **kwargs)

        self._hooks.enter_context(patch.object(owner, name, wrapper))

    def _forward(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling() or self.in_backward:
            return
        self._tick()
        is_same_pass = module in self._still_to_be_called
        self._still_to_be_called = self._inside.get(module, set())
        with self.guard:
            for listener in self._script_listeners if is_same_pass else self.listeners:
                listener.before_forward(module, (args, kwargs))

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
        # A copy, as a script may go on to reduce its loss in place, for a log.
        loss = (root if self._unscaled is None else self._unscaled).detach().clone()
        self._unscaled = None
        self._tick()
        self.loaders.note_backward()
        with self.guard:
            for listener in self.listeners:
                listener.before_backward(loss)
            for listener in self.listeners:
                listener.backward_starts_at(root)
        self.in_backward = True
        try:
            backward(tensors, *args, **kw)
        finally:
            self.in_backward = False
        with self.guard:
            for listener in self.listeners:
                listener.after_backward()
        return None

    def _scale(self, scale: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
        self._unscaled = outputs if isinstance(outputs, Tensor) else None
        with self.guard:
            for listener in self._script_listeners if scaler.is_enabled() else ():
                listener.before_scaling(scaler)
        return scale(scaler, outputs)

    def _step_or_skip(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        begun = self._updates_begun
        result = step(*args, **kwargs)
        with self.guard:
            for listener in self._script_listeners if begun == self._updates_begun else ():
                listener.update_skipped()
        return result

    def _begin_epoch(self, begin: Callable[..., Any], source: DataLoader[Any]) -> Any:
        loader = self.loaders.begin_epoch(source, script_line())
        with self._fetching(loader), self.loaders.tapping(source, loader):
            iterator = begin(source)
        self.loaders.add_iterator(iterator, loader)
        return iterator

    def _fetch(self, next_batch: Callable[..., Any], iterator: Any) -> Any:
        loader = self.loaders.of_iterator(iterator)
        if loader is None:
            return next_batch(iterator)
        try:
            with self._fetching(loader):
                batch = next_batch(iterator)
        except StopIteration:
            loader.is_exhausted = True
            raise
        fetch = Fetch(loader, *(batch if isinstance(batch, Collated) else Collated(batch)))
        self.loaders.note_batch(loader)
        with self.guard:
            for listener in self._script_listeners:
                listener.loader_gave(fetch)
            for any_listener in self.listeners if loader.trains else ():
                any_listener.after_fetch(fetch.batch)
        return fetch.batch

    @contextmanager
    def _fetching(self, loader: Loader) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield  # no step waits for a thread that reads ahead
            return
        with self.guard:
            for listener in self._script_listeners:
                listener.before_fetch(loader)
            for any_listener in self.listeners if loader.trains else ():
                any_listener.before_batch()
        asked = time.perf_counter()
        try:
            yield
        finally:
            seconds = time.perf_counter() - asked
            for any_listener in self.listeners if loader.trains else ():
                any_listener.waited_for_data(seconds)
            for listener in self._script_listeners:
                listener.after_fetching(loader)

    def _save(self, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not torch_private.is_pickling(kwargs):
            for listener in self._script_listeners:
                listener.before_saving()
        return save(*args, **kwargs)

    def _clip(self, clip: Callable[..., Any], parameters: Any, *args: Any, **kwargs: Any) -> Any:
        weights = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        is_by_norm = clip.__name__ != "clip_grad_value_"
        if clip.__name__ == "clip_grad_norm_":
            is_by_norm = kwargs.get("norm_type", args[1] if len(args) > 1 else 2) == 2
        given_norm = None
        if clip.__name__.endswith("with_norm_"):
            given_norm = kwargs.get("total_norm", args[1] if len(args) > 1 else None)
        stack = ExitStack()
        with self.guard:
            for listener in self._script_listeners:
                stack.enter_context(listener.clipping(Clip(weights, is_by_norm, given_norm)))
        result = clip(weights, *args, **kwargs)
        with self.guard:
            stack.close()
        return result

    def _spawn(self, *_: object, **__: object) -> NoReturn:
        self._refuse(
            "spawns its own ranks. Have it read RANK and WORLD_SIZE, as under torchrun, and call "
            "its training function directly."
        )

    def _before_optimizer(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        self._updates_begun += 1
        self._update_depth += 1
        if self._update_depth > 1:  # inside an engine's own
            return None
        if id(optimizer) not in self.updates:
            self._add_update(id(optimizer), Update(optimizer))
        update = self.updates[id(optimizer)]
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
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
            if id(engine) not in self.updates:
                self._add_update(id(engine), ZeroUpdate(engine))
            update = self.updates[id(engine)]
            self._before_update(update)
            self._update_depth += 1
            take_step(engine, *args, **kwargs)
            self._update_depth -= 1
            self._after_update(update)

        self._has_deepspeed = True
        self.wrap(deepspeed.DeepSpeedEngine, deepspeed_private.MODEL_STEP, step)

    def _add_update(self, key: int, update: Update) -> None:
        """A later optimizer for the first one's weights takes its place, as after thawing."""
        trained = (weight for weight in update.weights if weight.requires_grad)
        update.trained_shapes = [update.shape_of(weight) for weight in trained]
        is_late = self.steps >= _STEPS_TO_MEET_ALL_OPTIMIZERS
        if is_late and set(map(id, update.held)).intersection(map(id, self.first_update.held)):
            self.updates = {key: update} | dict(list(self.updates.items())[1:])
        else:
            update.number = len(self.updates)
            self.updates[key] = update

    def _before_update(self, update: Update) -> None:
        if not self.steps:
            self._require_the_cases_devices(update)
        self.current_update = update
        with self.guard:
            for listener in self.listeners:
                listener.before_update(update.optimizer)

    def _after_update(self, update: Update) -> None:
        self.current_update = update
        with self.guard:
            for listener in self.listeners:
                listener.after_update(update.optimizer)
        if update is not self.first_update:
            return
        self._passes_at_step = self.passes
        self.heartbeat.finish_step()
        try:
            self.end_step()
            next(self._measurement)
        except StopIteration as done:
            self.end(done.value)
        except Exception as error:  # the script must not catch it
            self.end(error)

    def _require_the_cases_devices(self, update: Update) -> None:
        ranks, wanted = self.group.size, self.accelerator.device
        if ranks > 1 and not (dist.is_initialized() and dist.get_world_size() == ranks):
            self._refuse(
                f"has not joined a process group of {ranks} ranks, so each would train on its own. "
                f"{_how_to_join()}"
            )
        devices = {weight.device for weight in update.held}
        if update.is_resident and wanted not in devices:
            self._refuse(
                f"trains on {min(map(str, devices))}, and this rank's device is {wanted}. Have it "
                "use the GPU that LOCAL_RANK names, or give --device cpu."
            )

    def _tick(self) -> None:
        if self.steps:  # or a script that never trains would never be stopped
            self.heartbeat.tick()

    def _refuse(self, what: str) -> NoReturn:
        self.end(InputError(f"{self.case.model.path.name} {what}"))


def _how_to_join() -> str:
    callers = {
        str(frame.f_globals.get("__name__")).partition(".")[0]
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    }
    if callers & {"lightning", "lightning_fabric", "pytorch_lightning"}:
        return 'Give Lightning devices=int(os.environ["LOCAL_WORLD_SIZE"]).'
    if "accelerate" in callers:
        return "On CPUs, give Accelerate cpu=True, or transformers use_cpu=True."
    return "Call torch.distributed.init_process_group(), as under torchrun."


def _with_wrapped(module: nn.Module) -> Iterator[nn.Module]:
    yield module
    for name, child in module.named_children():
        if name in _WRAPPED or name.endswith("_module"):
            yield from _with_wrapped(child)
