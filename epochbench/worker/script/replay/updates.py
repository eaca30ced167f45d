"""The optimizer at 1x1 gets the recorded weights and gradients, and must make the same updates.

It gets them from the first step on, so that its state grows as the recorded one should have.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from epochbench.accelerator.torch_private import whole
from epochbench.files import MIB
from epochbench.results.findings import Finding
from epochbench.worker.events import Listener
from epochbench.worker.script import named_weights
from epochbench.worker.script.checks.settings import NAMES
from epochbench.worker.script.draws import Draws
from epochbench.worker.script.events import Update
from epochbench.worker.script.replay.recording import Change, RecordedUpdate
from epochbench.worker.script.tape import Player, Tape
from epochbench.worker.script.watcher import Watcher
from epochbench.worker.verify import tolerance

_MOST_BYTES = 128 * MIB  # of the weights whose updates are recorded, the smallest first
_TOLERANCE = 0.05  # of an update's norm. Muon works in bf16


class UpdateRecorder(Listener):
    def __init__(self, watcher: Watcher, tape: Tape) -> None:
        self.recorded: list[RecordedUpdate] = []
        self.obstacle: str | None = None
        self._watcher = watcher
        self._tape = tape if watcher.group.rank == 0 else None
        self._weights: dict[str, Tensor] = {}
        self._is_updating = False

    def before_update(self, optimizer: Optimizer) -> None:
        watcher, update = self._watcher, self._watcher.current_update
        if self._is_updating:
            self.obstacle = "its optimizer computes several gradients for one update"
        self._is_updating, self._weights = True, {}
        if not update.is_resident or watcher.group.largest(bool(update.overflow)):
            return
        self._weights = {watcher.names[id(weight)]: weight for weight in _smallest(update)}
        scale = getattr(optimizer, "grad_scale", None)
        changes = {}
        for name, weight in self._weights.items():
            gradient = None if weight.grad is None else whole(weight.grad)
            if gradient is not None and scale is not None:
                gradient = gradient / scale
            changes[name] = Change(before=self._put(whole(weight)), gradient=self._put(gradient))
        groups = optimizer.param_groups
        recorded = RecordedUpdate(
            optimizer=update.number,
            step=watcher.steps + 1,
            settings=self._put([{key: g[key] for key in NAMES if key in g} for g in groups]),
            changes=changes,
            is_whole=len(changes) == len(update.weights),
        )
        self.recorded.append(recorded)

    def after_update(self, optimizer: Optimizer) -> None:
        self._is_updating = False
        for name, weight in self._weights.items():
            self.recorded[-1].changes[name].after = self._put(whole(weight))

    def _put(self, value: Any) -> Any:
        return self._tape.put(value) if self._tape else None


def _smallest(update: Update) -> list[Tensor]:
    chosen, bytes_left = list[Tensor](), _MOST_BYTES
    for weight in sorted(update.weights, key=Tensor.numel):
        bytes_left -= weight.numel() * weight.element_size() * weight.requires_grad
        is_sparse = weight.grad is not None and weight.grad.is_sparse
        if bytes_left >= 0 and not is_sparse and not update.is_partitioned(weight):
            chosen.append(weight)
    return chosen


class UpdateReplay(Listener):
    """It must listen after all that read the script's own gradients."""

    def __init__(self, watcher: Watcher, recorded: list[RecordedUpdate], player: Player) -> None:
        self.compared = 0
        self.fault: Finding | None = None
        self.is_whole = all(update.is_whole for update in recorded)
        self._watcher = watcher
        self._player = player
        self._waiting = defaultdict[int, list[RecordedUpdate]](list)
        for update in recorded:
            self._waiting[update.optimizer].append(update)
        self._current: RecordedUpdate | None = None

    def before_update(self, optimizer: Optimizer) -> None:
        update, get = self._watcher.current_update, self._player.get
        waiting = self._waiting[update.number]
        self._current = None
        if not waiting or not update.is_resident or update.overflow:
            return
        self._weights = {self._watcher.names[id(weight)]: weight for weight in update.weights}
        recorded = waiting.pop(0)
        settings = get(recorded.settings)
        if not self._fits(recorded) or len(settings) != len(optimizer.param_groups):
            waiting.clear()
            return
        self._current, self._draws = recorded, Draws.now(self._watcher.accelerator)
        self._own_settings = [dict(group) for group in optimizer.param_groups]
        for group, values in zip(optimizer.param_groups, settings, strict=True):
            group.update({key: value for key, value in values.items() if key in group})
        scale = getattr(optimizer, "grad_scale", None)
        for name, change in recorded.changes.items():
            gradient = get(change.gradient)
            named_weights.write(self._weights[name], get(change.before))
            is_scaled = gradient is not None and scale is not None
            _set_gradient(self._weights[name], gradient * scale if is_scaled else gradient)

    def _fits(self, recorded: RecordedUpdate) -> bool:
        shapes = {name: list(weight.shape) for name, weight in self._weights.items()}
        return all(shapes.get(name) == c.before["shape"] for name, c in recorded.changes.items())

    def after_update(self, optimizer: Optimizer) -> None:
        if self._current is None:
            return
        for group, own in zip(optimizer.param_groups, self._own_settings, strict=True):
            group.update({key: own[key] for key in NAMES if key in own})
        if not self._draws.is_at(Draws.now(self._watcher.accelerator)):
            return  # it adds noise of its own
        self.compared += 1
        for name, change in self._current.changes.items():
            weight = self._weights[name]
            before, after = (self._player.get(x).cpu() for x in (change.before, change.after))
            rounding = max(map(tolerance.epsilon, (weight.dtype, after.dtype))) * _norm(after)
            replayed = whole(weight).cpu()
            gap, size = _norm(after - replayed), _norm(replayed - before)
            if gap > _TOLERANCE * size + 2 * rounding and not self.fault:
                self.fault = Finding.wrong(
                    "updates differ",
                    "at step {step}, the update of {name} differs by {difference:.2g} of its norm "
                    "from the one that the optimizer makes of the same gradients at 1x1.",
                    step=self._current.step,
                    name=name,
                    difference=gap / (size or gap),
                )


def _norm(tensor: Tensor) -> float:
    return float(tensor.abs().double().norm())


def _set_gradient(weight: Tensor, gradient: Tensor | None) -> None:
    if gradient is None:
        weight.grad = None
        return
    if weight.grad is None or weight.grad.is_sparse:
        weight.grad = torch.zeros_like(weight)
    own = weight.grad.to_local() if isinstance(weight.grad, DTensor) else weight.grad
    own.detach().copy_(gradient)
