"""Takes a workload's fingerprint."""

import hashlib
import sys
from contextlib import suppress
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from epochbench import tasks
from epochbench.engines.building import meta, optimizers
from epochbench.launch.heartbeat import Heartbeat, Stage
from epochbench.results.fingerprint import Fingerprint
from epochbench.worker import loading
from epochbench.workload import Workload

_SCHEDULE_POINTS = 64
_SCHEDULE_EPOCHS = 1, 3, 10, 100  # fixed, so that --epochs changes no fingerprint
# These choose a kernel, and change no update.
_NOT_SETTINGS = {"params", "param_names", "foreach", "fused", "capturable", "differentiable"}


def of_workload(task: tasks.TakeFingerprint, heartbeat: Heartbeat) -> tasks.BuiltModel:
    heartbeat.enter(Stage.SETTING_UP)
    before = set(sys.modules)
    workload = loading.load_workload(task.model.path, task.context)
    loading.seed_everything(0)
    weights = list((network := meta.build(workload)[0]).parameters())
    optimizer = optimizers.make(workload, network, [w for w in weights if w.requires_grad])
    schedules = []
    for epochs in _SCHEDULE_EPOCHS:
        with suppress(Exception):  # it may be a table, and have no entry for so many
            schedules.append(sampled_schedule(workload, epochs))
    found = Fingerprint(
        network=digest([None if is_lazy(weight) else tuple(weight.shape) for weight in weights]),
        trained_parameters=digest([i for i, w in enumerate(weights) if not w.requires_grad]),
        optimizer=digest([_settings(optimizer, weights), _rounded(workload.clip_norm)]),
        schedule=digest(_rounded(schedules)),
    )
    return tasks.BuiltModel(fingerprint=found, libraries=loading.libraries_since(before))


def sampled_schedule(workload: Workload, epochs: int) -> list[float]:
    """Its factors at even distances, and closer together at the start, where a warm-up is."""
    even = [point / _SCHEDULE_POINTS for point in range(_SCHEDULE_POINTS)]
    shares = sorted([*even, *(2.0**-power for power in range(7, 15))])
    return [workload.schedule(s * epochs, epochs) if workload.schedule else 1.0 for s in shares]


def _settings(optimizer: Optimizer, weights: list[nn.Parameter]) -> list[object]:
    """Only those that are on, since a later release may add one that is off."""
    trained = (weight for weight in weights if weight.requires_grad)
    position = {id(weight): index for index, weight in enumerate(trained)}
    groups = [
        [
            # Unless it has them all, so that another network alone is not another optimizer.
            len(group["params"]) < len(position) and [position.get(id(w)) for w in group["params"]],
            {k: v for k in sorted(group.keys() - _NOT_SETTINGS) if (v := _rounded(group[k]))},
        ]
        for group in optimizer.param_groups
    ]
    return [type(optimizer).__name__, *groups]


def _rounded(value: Any) -> object:
    """To digits on which all machines agree. Other objects would print their address."""
    if isinstance(value, list | tuple):
        return [_rounded(part) for part in value]
    if isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1):
        return float(f"{float(value):.5g}")
    return value if isinstance(value, str) else None


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:8]
