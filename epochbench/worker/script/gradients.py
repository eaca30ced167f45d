"""Reads the gradients of a script's updates: those that a rank computes, and those applied.

An optimizer must get a multiple of the ranks' mean. Only the same script at 1x1 can tell which
multiple is right, so the reader notes it as a `Scale`, for the leader to judge.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from epochbench.results.findings import Finding, SourceLine
from epochbench.results.script import Scale
from epochbench.worker.events import Gradients
from epochbench.worker.script.events import ScriptListener, Update, script_line
from epochbench.worker.script.watcher import Watcher
from epochbench.worker.verify.gradients import Projection, project

_TOLERANCE = 2**-5  # a script may reduce its gradients in bf16
_SHARDED = Finding.not_verified(
    "unreadable gradients", "its weights are sharded in a way that the audit cannot follow"
)


@dataclass
class _Backward:
    loss: float = 0  # times the gradient that the pass starts from
    factor: float = 0  # the product of the constants that the script multiplied its loss by


@dataclass
class _Window:
    """One optimizer's gradients, from one of its updates to the next."""

    own: Projection
    passes: defaultdict[str, dict[int, _Backward]] = field(
        default_factory=lambda: defaultdict(dict)
    )
    held: set[str] = field(default_factory=set)  # those that had a gradient after the last pass
    clipped: tuple[Projection, Projection] | None = None  # from, and to


class GradientReader(ScriptListener):
    def __init__(self, watcher: Watcher) -> None:
        self.scales: list[Scale] = []
        # The lines at which a backward pass began with gradients that were already reduced.
        self.reduced_early: list[SourceLine | None] = []
        self._watcher = watcher
        self._names = watcher.names
        self._windows: dict[Update, _Window] = {}
        self._pass: _Backward | None = None

    @contextmanager
    def steps(self) -> Iterator[None]:
        """Begins at the end of a step."""
        watcher = self._watcher
        self._windows.clear()
        self._open_window(watcher.first_update)
        with ExitStack() as self._hooks, watcher.listening(self):
            self._hooked: set[int] = set()
            for update in watcher.updates.values():
                for weight in update.weights:
                    self._hook(weight, weight)
            modules = {module for model in watcher.models for module in model.modules()}
            for module in (module for module in modules if isinstance(module, FSDPModule)):
                sharded = dict(module.named_parameters())
                hook = torch.compiler.disable(partial(self._hook_gathered, sharded))
                self._hooks.enter_context(module.register_forward_pre_hook(hook))
            yield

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
            window.passes[name][id(self._pass)] = self._pass

    def backward_starts_at(self, root: Tensor) -> None:
        for update, window in self._windows.items():
            held = self._held(update)
            for name in window.held - held.keys():  # it was zeroed
                window.own.forget(name)
                window.passes.pop(name, None)
                window.clipped = None
            if any(self._was_reduced(window, name, weight) for name, weight in held.items()):
                self.reduced_early.append(script_line())
        self._pass = backward = _Backward()
        node = root.grad_fn
        if root.numel() != 1 or node is None:
            return
        value = root.item()
        node.register_prehook(lambda start: setattr(backward, "loss", value * _number(start)))
        while node.name().startswith(("MulBackward", "DivBackward")):
            inputs = [following for following, _ in node.next_functions if following]
            if len(inputs) > 1:
                break
            (node,) = inputs
        node.register_prehook(lambda start: setattr(backward, "factor", _number(start)))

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
        if isinstance(gradient, DTensor) or name not in window.passes:
            return False
        own = window.own.rows[window.own.names.index(name)]
        return bool((project(gradient).cpu() - own).norm() > _TOLERANCE * own.norm())

    @contextmanager
    def clipping(self) -> Iterator[None]:
        before = {update: self._read(update) for update in self._windows if update.keeps_gradients}
        yield
        for update, unclipped in before.items():
            window = self._windows[update]
            window.clipped = (window.clipped or [unclipped])[0], self._read(update)

    def after_update(self, optimizer: Optimizer) -> None:
        self._open_window(self._watcher.current_update)

    def _open_window(self, update: Update) -> None:
        self._windows[update] = _Window(Projection(self._names_in(update)))

    def before_update(self, optimizer: Optimizer) -> None:
        update = self._watcher.current_update
        window = self._windows.get(update)
        if window is None:
            return
        group, own, applied = self._watcher.group, window.own, self._read(update)
        if group.largest(not (own.known.any() and own.is_finite and applied.is_finite)):
            return
        norm = float(applied.sizes.norm())
        if window.clipped:
            unclipped, clipped = window.clipped
            since = _ratio(applied.rows, clipped.rows)
            is_last = applied.rows.allclose(since * clipped.rows, rtol=1e-3, atol=1e-6 * norm)
            if group.largest(not is_last):  # each rank clips its own, before they are reduced
                own.scale(_ratio(clipped.rows, unclipped.rows))
            else:
                applied = unclipped
                applied.scale(since)
        mean = group.mean(own.rows)
        if not mean.any():
            return
        multiple = float(group.mean(torch.tensor([_ratio(applied.rows, mean)])))
        own.scale(multiple)
        self._tell_listeners(own, applied)
        passes = window.passes[own.names[int(own.sizes.argmax())]].values()
        sums = [sum(part.factor for part in passes), sum(part.loss for part in passes)]
        factor, loss = (multiple * group.mean(torch.tensor(sums, dtype=torch.float64))).tolist()
        number = list(self._watcher.updates.values()).index(update)
        self.scales.append(Scale(optimizer=number, factor=factor, loss=loss, norm=norm))

    def _tell_listeners(self, own: Projection, applied: Projection) -> None:
        step = self._watcher.steps + 1
        gradients = Gradients(
            step=step, own=own, applied=applied, tolerance=_TOLERANCE, is_fitted=True
        )
        for listener in self._watcher.listeners:
            listener.read_gradients(gradients)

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
