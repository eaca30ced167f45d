"""Notes each optimizer's settings at every update, the timed ones too."""

import gc
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from epochbench.results.findings import Finding
from epochbench.results.script import Setting
from epochbench.worker.script.events import ScriptListener
from epochbench.worker.script.watcher import Watcher

NAMES = "lr", "weight_decay", "momentum", "dampening", "nesterov", "betas", "eps", "alpha", "rho"
_MOST_GROUPS = 8  # layer-wise decay makes hundreds, which move together


class Settings(ScriptListener):
    """Nothing here waits for the device before the last step."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._history = defaultdict[tuple[int, int, str], list[Any]](list)
        self._overflows: list[tuple[int, Tensor | bool]] = []  # with the step

    @property
    def overflows(self) -> tuple[int, ...]:
        return tuple(step for step, has_overflowed in self._overflows if has_overflowed)

    def update_skipped(self) -> None:
        self._overflows.append((self._watcher.steps + 1, True))

    def after_update(self, optimizer: Optimizer) -> None:
        self._overflows.append((self._watcher.steps + 1, self._watcher.current_update.overflow))

    def before_update(self, optimizer: Optimizer) -> None:
        update, groups = self._watcher.current_update, optimizer.param_groups
        for index in range(0, len(groups), len(groups) // _MOST_GROUPS + 1):
            for name in NAMES:
                value = groups[index].get(name)
                if value is not None:
                    kept = value.clone() if isinstance(value, Tensor) else value
                    self._history[update.number, index, name].append(kept)
        if update.clip_norm:
            self._history[update.number, 0, "gradient_clipping"].append(update.clip_norm)

    def read(self) -> list[Setting]:
        return [
            Setting(optimizer=optimizer, group=group, name=name, values=_to_last_change(values))
            for (optimizer, group, key), history in self._history.items()
            for name, values in _as_numbers(key, history)
        ]

    def fault(self) -> Finding | None:
        """The ranks must agree, which sharded weights would not show. They call this together."""
        group, own = self._watcher.group, self.read()
        of_rank_zero = group.gather(own if group.rank == 0 else [], list[Setting])[0]
        fault = None
        for setting, expected in zip(own, of_rank_zero, strict=False):
            updates = range(max(len(setting.values), len(expected.values)))
            first = next((n for n in updates if setting.at(n) != expected.at(n)), None)
            if first is not None and not fault:
                fault = Finding.wrong(
                    "settings differ",
                    "at step {step}, the optimizer's {name} is {value:.3g} on rank {rank} and "
                    "{expected:.3g} on rank 0. Step the scheduler alike on every rank.",
                    step=first + 1,
                    name=setting.name,
                    value=setting.at(first),
                    rank=group.rank,
                    expected=expected.at(first),
                )
        return group.first_finding(fault)


def follows_its_loss() -> bool:
    return any(issubclass(type(candidate), ReduceLROnPlateau) for candidate in gc.get_objects())


def _as_numbers(name: str, history: list[Any]) -> Iterator[tuple[str, list[float]]]:
    if isinstance(history[0], tuple | list):
        for index, column in enumerate(zip(*history, strict=False)):
            yield from _as_numbers(f"{name}[{index}]", list(column))
    elif all(isinstance(value, int | float | Tensor) for value in history):
        yield name, [float(value) for value in history]


def _to_last_change(values: list[float]) -> tuple[float, ...]:
    while len(values) > 1 and values[-1] == values[-2]:
        values.pop()
    return tuple(values)
