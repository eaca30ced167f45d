"""Records a script's updates from a given one on."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CosineAnnealingWarmRestarts, LRScheduler

from epochbench.results.checkpoints.script import ScriptTrace
from epochbench.results.checkpoints.trace import Sketches, Trace, Update
from epochbench.worker.checkpoints import sketches
from epochbench.worker.checkpoints.script import schedulers
from epochbench.worker.checkpoints.script.passes import Passes
from epochbench.worker.schedule import rates_of
from epochbench.worker.script.draws import Draws
from epochbench.worker.script.events import ScriptListener
from epochbench.worker.script.named_weights import Names, own_part
from epochbench.worker.script.watcher import Watcher


class Tracer(ScriptListener):
    """It must listen ahead of `passes`, whose count of updates it reads."""

    def __init__(self, watcher: Watcher, passes: Passes) -> None:
        self.start: int | None = None  # the updates before the first that is traced
        self.updates: list[Update] = []
        self.counts: dict[int, int] = {}  # of the traced updates, by their optimizer's number
        self._watcher = watcher
        self._passes = passes
        self._first_weights: Sketches = {}
        self._forecasts: list[tuple[float, ...]] | None = []
        self._scaler: tuple[int, dict[str, float]] = -1, {}  # with the updates before it
        self._is_coarse = False
        for kind in (LRScheduler, CosineAnnealingWarmRestarts):
            watcher.wrap(kind, "step", self._step_scheduler)

    def before_scaling(self, scaler: torch.amp.GradScaler) -> None:
        if self._scaler[0] < self._passes.updates and not self.updates:
            self._scaler = self._passes.updates, sketches.of_scaler(scaler.state_dict())

    def before_update(self, optimizer: Optimizer) -> None:
        if not self._passes.updates:
            self._first_weights = self._weights(self._names(0))
        if self.start is None:
            self._passes.forget_before(self._passes.updates - 1)
            return
        names, number = self._names(self.start), self._watcher.current_update.number
        state: Sketches = {}
        if number not in self.counts:
            state = sketches.of_optimizer(optimizer, names)
            upcoming = schedulers.forecasts(optimizer)
            self._forecasts = None if self._forecasts is None else self._forecasts + upcoming
        self.counts[number] = self.counts.get(number, 0) + 1
        self._begun = Update(
            weights_before=self._weights(names),
            weights_after={},
            optimizer_state=state,
            rates=tuple(rates_of(optimizer)),
            inputs=(),
        )

    def after_update(self, optimizer: Optimizer) -> None:
        if self.start is not None:
            after = self._weights(self._names(self.start))
            self.updates.append(self._begun.model_copy(update={"weights_after": after}))

    def trace(self) -> ScriptTrace:
        assert self.start is not None
        now = Draws.now(self._watcher.accelerator)
        passes = self._passes.trained_since(self.start)
        draws = passes[0].draws if passes else now
        by_root: dict[nn.Module, sketches.Buffers] = {}
        for one in passes:
            if one.buffers:
                by_root.setdefault(one.root, one.buffers)
        stored, unstored = sketches.Buffers.joined(list(by_root.values())).sketches()
        is_coarse = self._is_coarse or any(one.is_coarse for one in passes)
        is_coarse = is_coarse or self._watcher.accelerator.uses_tf32()
        return ScriptTrace(
            trace=Trace(
                updates=tuple(self.updates),
                buffers=stored,
                unstored_buffers=unstored,
                loss_scaler=self._scaler[1],
                random_state=sketches.of_generators(draws),
                drawn_from=sketches.drawn_between(draws, now),
                epsilon=torch.finfo(torch.float16 if is_coarse else torch.float32).eps,
            ),
            batches=tuple(one.describe(self.start) for one in self._passes.batches()),
            pass_numbers=tuple(one.number for one in passes),
            inputs=tuple(one.inputs for one in passes),
            draws_outside_passes=self._passes.last_outside_draw >= self.start,
            forecasts=None if self._forecasts is None else tuple(self._forecasts),
            first_weights=self._first_weights,
        )

    def _names(self, since: int) -> Names:
        return Names(list(dict.fromkeys(one.root for one in self._passes.trained_since(since))))

    def _weights(self, names: Names) -> Sketches:
        """This rank's parts, of the optimizer's weights and of the models' others."""
        weights = names.weights | {names[id(w)]: w for w in self._watcher.current_update.weights}
        parts: dict[str, Tensor] = {name: own_part(weight) for name, weight in weights.items()}
        self._is_coarse |= any(part.element_size() < 4 for part in parts.values())
        return sketches.of_weights(x for x in parts.items() if x[1].untyped_storage().size())

    def _step_scheduler(
        self, step: Callable[..., None], scheduler: Any, *epoch: Any, **named: Any
    ) -> None:
        """A script that tells its scheduler the epoch keeps the schedule's state itself."""
        if any(value is not None for value in (*epoch, *named.values())):
            self._forecasts = None
        step(scheduler, *epoch, **named)
