"""Reads the gradients of a script's updates: those that a rank computes, and those applied.

An optimizer must get a multiple of the ranks' mean. Only the replay can tell which multiple is
right. The reader notes it as a `Scale`, so that the leader can see whether it changes later.
"""

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from epochbench.accelerator.torch_private import local
from epochbench.results.findings import Finding, SourceLine
from epochbench.results.script import Scale
from epochbench.worker.events import Gradients
from epochbench.worker.script.events import (
    Clip,
    Fetch,
    Reading,
    ScriptListener,
    Update,
    script_line,
)
from epochbench.worker.script.loaders import Loader
from epochbench.worker.script.watcher import Watcher
from epochbench.worker.verify.gradients import Projection, project

_TOLERANCE = 2**-5  # a script may reduce its gradients in bf16
_LEAST_LOSS_SCALE = 100
_SHARDED = Finding.not_verified(
    "unreadable gradients", "its weights are sharded in a way that the audit cannot follow"
)


@dataclass(eq=False)
class Backward:
    """One backward pass."""

    line: SourceLine | None
    has_new_batch: bool
    is_under_no_sync: bool
    factor: float = 0  # the product of the constants that the script multiplied its loss by
    was_reduced_early: bool = False  # although another pass of the step followed
    was_zeroed: bool = False
    was_applied: bool = False


@dataclass
class _Window:
    """One optimizer's gradients, from one of its updates to the next."""

    own: Projection
    passes: defaultdict[str, list[Backward]] = field(default_factory=lambda: defaultdict(list))
    held: set[str] = field(default_factory=set)  # those that had a gradient after the last pass
    left_over: set[str] = field(default_factory=set)  # those that still have the last update's
    clipped: tuple[Projection, Projection] | None = None  # from, and to


class GradientReader(ScriptListener):
    def __init__(self, watcher: Watcher) -> None:
        self.scales: list[Scale] = []
        self.passes: list[Backward] = []
        self.left_over: list[str] = []  # weights that were updated with an earlier gradient too
        self.clips_scaled = False  # it clips before it takes out a loss scaler's scale
        self._watcher = watcher
        self._names = watcher.names
        self._windows: dict[Update, _Window] = {}
        self._pass: Backward | None = None
        self._has_new_batch = False

    @contextmanager
    def steps(self) -> Iterator[None]:
        """Begins at the end of a step."""
        watcher = self._watcher
        self._windows.clear()
        self._open_window(watcher.first_update)
        with ExitStack() as self._hooks, watcher.listening(self):
            self._hooked: set[int] = set()
            self._hook_trained()
            modules = {module for model in watcher.models for module in model.modules()}
            for module in (module for module in modules if isinstance(module, FSDPModule)):
                sharded = dict(module.named_parameters())
                hook = torch.compiler.disable(partial(self._hook_gathered, sharded))
                self._hooks.enter_context(module.register_forward_pre_hook(hook))
            yield

    def before_fetch(self, loader: Loader) -> None:
        """Accelerate is a batch ahead, so before an epoch's last batch it asks and gets nothing."""
        self._has_new_batch |= loader.trains

    def loader_gave(self, fetch: Fetch) -> None:
        self._has_new_batch |= fetch.loader.trains

    def before_forward(self, model: nn.Module, inputs: Any) -> None:
        self._hook_trained()  # a layer may just have been thawed

    def update_skipped(self) -> None:
        for update, window in self._windows.items():
            if not self._read(update).is_finite:
                for backward in (backward for each in window.passes.values() for backward in each):
                    backward.was_applied = True  # it was no mistake to zero it
                self._open_window(update)

    def _hook_trained(self) -> None:
        for update in self._watcher.updates.values():
            for weight in update.weights:
                self._hook(weight, weight)

    def _hook_gathered(self, sharded: Mapping[str, Tensor], module: nn.Module, _: object) -> None:
        for name, weight in module.named_parameters():
            self._hook(weight, sharded[name])

    def _hook(self, weight: Tensor, held: Tensor) -> None:
        """`held` is what the optimizer has for it."""
        if weight.requires_grad and id(weight) not in self._hooked:
            self._hooked.add(id(weight))
            self._hooks.enter_context(weight.register_hook(partial(self._add, held)))

    def _add(self, weight: Tensor, gradient: Tensor | None) -> None:
        # Outside a backward pass, it is one that a loss takes for itself.
        name = self._names.get(id(weight))
        if gradient is None or not self._pass or name is None:
            return
        for update, window in self._windows.items():
            if name not in window.own.names:
                continue
            if isinstance(gradient, DTensor) or gradient.shape != update.shape_of(weight):
                self._watcher.unreadable = _SHARDED
                continue
            window.own.add(name, gradient)
            window.passes[name].append(self._pass)

    def backward_starts_at(self, root: Tensor) -> None:
        for update, window in self._windows.items():
            self._look_at_held(update, window)
        wrappers = (module for model in self._watcher.models for module in model.modules())
        is_under_no_sync = any(
            isinstance(module, DistributedDataParallel) and not module.require_backward_grad_sync
            for module in wrappers
        )
        self._pass = backward = Backward(script_line(), self._has_new_batch, is_under_no_sync)
        self.passes.append(backward)
        self._has_new_batch = False
        node = root.grad_fn
        if root.numel() != 1 or node is None:
            return
        while node.name().startswith(("MulBackward", "DivBackward")):
            inputs = [following for following, _ in node.next_functions if following]
            if len(inputs) > 1:
                break
            (node,) = inputs
        node.register_prehook(lambda start: setattr(backward, "factor", _number(start)))

    def _look_at_held(self, update: Update, window: _Window) -> None:
        """Before a pass, `.grad` shows what the script has done since the last one."""
        held = self._held(update)
        for name in window.held - held.keys():  # it was zeroed
            window.own.forget(name)
            for backward in window.passes.pop(name, ()):
                backward.was_zeroed = True
            window.clipped = None
        window.left_over &= held.keys()
        for name, gradient in held.items():
            if name not in window.passes:
                if local(gradient).to_dense().any():
                    window.left_over.add(name)
            elif name not in window.left_over and self._was_reduced(window, name, gradient):
                window.passes[name][-1].was_reduced_early = True

    def after_backward(self) -> None:
        self._pass = None
        for update, window in self._windows.items():
            window.held = set(self._held(update))

    def _held(self, update: Update) -> dict[str, Tensor]:
        weights = update.weights if update.keeps_gradients else []
        gradients = {self._names[id(w)]: w.grad for w in weights if w.grad is not None}
        return {
            name: gradient
            for name, gradient in gradients.items()
            if isinstance(gradient, DTensor) or gradient.to_dense().any()
        }

    def _was_reduced(self, window: _Window, name: str, gradient: Tensor) -> bool:
        if isinstance(gradient, DTensor):
            return False
        own = window.own.rows[window.own.names.index(name)]
        return bool((project(gradient).cpu() - own).norm() > _TOLERANCE * own.norm())

    @contextmanager
    def clipping(self, clip: Clip) -> Iterator[None]:
        before = {update: self._read(update) for update in self._windows if update.keeps_gradients}
        yield
        clipped_ids = set(map(id, clip.weights))
        for update, unclipped in before.items():
            window = self._windows[update]
            if not clipped_ids.isdisjoint(map(id, update.weights)):
                window.clipped = (window.clipped or [unclipped])[0], self._read(update)

    def after_update(self, optimizer: Optimizer) -> None:
        self._open_window(self._watcher.current_update)
        live = self._watcher.updates.values()
        self._windows = {update: w for update, w in self._windows.items() if update in live}

    def _open_window(self, update: Update) -> None:
        self._windows[update] = _Window(Projection(self._names_in(update)))

    def before_update(self, optimizer: Optimizer) -> None:
        update = self._watcher.current_update
        window = self._windows.get(update)
        if window is None or window.own.names != self._names_in(update):
            for backward in self.passes:
                backward.was_applied = True  # for all that is known
            return
        for backward in (backward for each in window.passes.values() for backward in each):
            backward.was_applied = True
        group, own, applied = self._watcher.group, window.own, self._read(update)
        if group.largest(not (own.known.any() and own.is_finite and applied.is_finite)):
            return
        self.left_over += sorted(window.left_over & window.passes.keys())
        reduced, clipped_from, clips_own = applied, None, False
        if window.clipped:
            unclipped, clipped = window.clipped
            since = _ratio(applied.rows, clipped.rows)
            rounding = 1e-6 * float(applied.sizes.norm())
            is_last = applied.rows.allclose(since * clipped.rows, rtol=1e-3, atol=rounding)
            clips_own = bool(group.largest(not is_last))
            if clips_own:
                own.scale(_ratio(clipped.rows, unclipped.rows))
            else:
                reduced, clipped_from = copy.deepcopy(unclipped), unclipped.sizes
                reduced.scale(since)
                shrinking = _ratio(clipped.rows, unclipped.rows)
                self.clips_scaled |= max(since, shrinking) < 1 / _LEAST_LOSS_SCALE
        mean = group.mean(own.rows)
        if not mean.any():
            return
        multiple = float(group.mean(torch.tensor([_ratio(reduced.rows, mean)])))
        own.scale(multiple)
        self._tell_listeners(Reading(own, reduced, applied, clipped_from, clips_own))
        passes = set(window.passes[own.names[int(own.sizes.argmax())]])
        factors = torch.tensor([sum(part.factor for part in passes)], dtype=torch.float64)
        factor = multiple * float(group.mean(factors))
        self.scales.append(Scale(optimizer=update.number, factor=factor))

    def _tell_listeners(self, reading: Reading) -> None:
        gradients = Gradients(
            step=self._watcher.steps + 1,
            own=reading.own,
            applied=reading.reduced,
            tolerance=_TOLERANCE,
            is_fitted=True,
        )
        for listener in self._watcher.listeners:
            listener.read_gradients(gradients)
            if isinstance(listener, ScriptListener):
                listener.read_update(reading)

    def _read(self, update: Update) -> Projection:
        projection = Projection(self._names_in(update))
        for weight, gradient in update.gradients():
            projection.replace(self._names[id(weight)], gradient)
        return projection

    def _names_in(self, update: Update) -> list[str]:
        return [self._names[id(weight)] for weight in update.weights]


def _number(gradients: tuple[Tensor | None, ...]) -> float:
    return 0 if gradients[0] is None else gradients[0].sum().item()


def _ratio(rows: Tensor, other: Tensor) -> float:
    return float(rows.norm() / other.norm()) if other.any() else 1
