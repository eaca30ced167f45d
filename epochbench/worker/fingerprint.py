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
    network = meta.build(workload)[0]
    weights = list(network.parameters())
    trained = [weight for weight in weights if weight.requires_grad]
    frozen_indices = [index for index, weight in enumerate(weights) if not weight.requires_grad]
    optimizer = optimizers.make(workload, network, trained)
    schedules = []
    for epochs in _SCHEDULE_EPOCHS:
        with suppress(Exception):  # a schedule may be a table with too few epochs
            schedules.append(sampled_schedule(workload, epochs))
    fingerprint = Fingerprint(
        network=digest([None if is_lazy(weight) else tuple(weight.shape) for weight in weights]),
        trained_parameters=digest(frozen_indices),
        optimizer=digest([_settings(optimizer, weights), _rounded(workload.clip_norm)]),
        schedule=digest(_rounded(schedules)),
    )
    return tasks.BuiltModel(fingerprint=fingerprint, libraries=loading.libraries_since(before))


def sampled_schedule(workload: Workload, epochs: int) -> list[float]:
    """The schedule's factors at even distances, and closer together during a warm-up."""
    even = [point / _SCHEDULE_POINTS for point in range(_SCHEDULE_POINTS)]
    early = [2.0**-power for power in range(7, 15)]
    shares = sorted(even + early)
    if not workload.schedule:
        return [1.0] * len(shares)
    return [workload.schedule(share * epochs, epochs) for share in shares]


def _settings(optimizer: Optimizer, weights: list[nn.Parameter]) -> list[object]:
    """Only the settings that are on, since a later torch may add a setting that is off."""
    trained = (weight for weight in weights if weight.requires_grad)
    position = {id(weight): index for index, weight in enumerate(trained)}
    groups = []
    for group in optimizer.param_groups:
        # A group of all parameters lists none, so that another network is not another optimizer.
        members: object = False
        if len(group["params"]) < len(position):
            members = [position.get(id(weight)) for weight in group["params"]]
        settings = {name: _rounded(group[name]) for name in sorted(group.keys() - _NOT_SETTINGS)}
        groups.append([members, {name: value for name, value in settings.items() if value}])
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
