"""Runs the same work on every device at once, and compares each with its peers.

A device that other load disturbed is a peer only for a device that has no quiet one. Where devices
share cores, a device is also inconclusive if its wait for a core explains its slowdown.
"""

from collections import Counter
from collections.abc import Mapping
from functools import partial

from epochbench import tasks
from epochbench.errors import CaseFailure
from epochbench.plan.allocation import Allocation, Placement, hardware_name
from epochbench.plan.case import Case, Device
from epochbench.results.check_result import CheckResult, Component, slowdowns
from epochbench.results.telemetry import HARMLESS_LOAD
from epochbench.runner.context import RunContext

_DEFAULT_SECONDS: dict[Device, float] = {"cpu": 10, "cuda": 120}


def placements(allocation: Allocation, device: Device) -> list[Placement]:
    return [placement for host in allocation.nodes for placement in allocation.all_of(host, device)]


def component_at(placement: Placement, device: Device, threads: int) -> Component:
    return Component(
        kind="device",
        device=device,
        host=placement.node.host,
        index=placement.local_rank,
        uuid=f"GPU-{placement.gpus[0].uuid}" if placement.gpus else None,
        hardware=hardware_name([placement], threads),
    )


def work_name(case: Case, data: tasks.Data) -> str:
    return (
        f"a hot step of {case.model.name} {case.preset} data={data.id} batch={case.batch} "
        + " ".join(dict.fromkeys([case.precision, *case.variations]))
    )


def check(run: RunContext, case: Case) -> Mapping[Component, CheckResult | CaseFailure]:
    """If any device is slow, all of them run again, so that its neighbours are as hot as before."""
    nodes, data = run.nodes, run.data_for(case)
    seconds = run.options.device_seconds or _DEFAULT_SECONDS[case.device]
    everywhere = placements(nodes.allocation, case.device)
    devices = [component_at(placement, case.device, case.threads) for placement in everywhere]
    task = partial(tasks.TimeDevice, case=case, data=data, seconds=seconds)
    logs = [run.journal.folder / "devices" / f"{device.id}.log" for device in devices]
    each = nodes.jobs(everywhere, task, case.device, threads=case.threads, logs=logs, alone=True)
    jobs = dict(zip(devices, each, strict=True))

    tolerance = run.options.device_tolerance
    speeds: dict[Component, list[tasks.DeviceSpeed]] = {device: [] for device in devices}
    least: dict[Component, float] = {}
    failures: dict[Component, CaseFailure] = {}
    for _ in range(2):
        with run.display.activity(f"all devices work for {seconds:g} s, and again if one is slow"):
            groups = [[jobs[device]] for device in speeds]
            endings = nodes.launcher.run_side_by_side(groups, tasks.DeviceSpeed)
        for device, ending in zip(list(speeds), endings, strict=True):
            if isinstance(ending, list):
                speeds[device] += ending
            else:
                failures[device] = CaseFailure.of(ending)
                del speeds[device]
        now = _slowdowns({device: attempts[-1] for device, attempts in speeds.items()})
        least = {device: min(slower, least.get(device, slower)) for device, slower in now.items()}
        if all(percent <= tolerance for percent in least.values()):
            break

    alike = Counter(device.hardware for device in speeds)
    crowded = case.threads > nodes.allocation.cores_per_rank(everywhere)
    held_up = {d for d in least if crowded and _waiting_explains(least[d], speeds[d], tolerance)}
    return failures | {
        device: CheckResult(
            **device.model_dump(),
            work=work_name(case, data),
            rounds=tuple(speed.step_seconds for speed in attempts),
            peers=alike[device.hardware] - 1,
            slowdown_percent=least.get(device),
            disturbed=device in held_up or any(map(_is_disturbed, attempts)),
            evidence=_evidence(attempts[-1], oversubscribed=crowded),
        )
        for device, attempts in speeds.items()
    }


def _slowdowns(speeds: Mapping[Component, tasks.DeviceSpeed]) -> dict[Component, float]:
    """Against quiet peers. A disturbed one understates a slowdown, but is better than none."""
    times = {device: speed.step_seconds for device, speed in speeds.items()}
    quiet = {device: times[device] for device in speeds if not _is_disturbed(speeds[device])}
    return slowdowns(times) | slowdowns(quiet)


def _is_disturbed(speed: tasks.DeviceSpeed) -> bool:
    return (speed.other_load or 0) > HARMLESS_LOAD or any(one.was_shared for one in speed.sensors)


def _waiting_explains(slower: float, attempts: list[tasks.DeviceSpeed], tolerance: float) -> bool:
    """Whether it is too slow only with its wait for a core, which devices share unevenly."""
    running = 1 - max(speed.core_wait for speed in attempts)
    return (100 + slower) * running <= 100 + tolerance < 100 + slower


def _evidence(speed: tasks.DeviceSpeed, *, oversubscribed: bool) -> dict[str, str]:
    found = {"cores": "oversubscribed, so the times are rough"} if oversubscribed else {}
    if speed.other_load is not None:
        found["other load"] = f"{speed.other_load:.0%} of its cores"
    for sensor in speed.sensors:
        found |= sensor.state
        if sensor.mean_power_watts is not None:
            found["power"] = f"{sensor.mean_power_watts:.0f} W"
        if sensor.throttling is not None:
            found["throttling"] = ", ".join(sensor.throttling) or "none"
        if sensor.other_processes is not None:
            found["other processes"] = str(sensor.other_processes)
        if sensor.other_utilisation_percent:
            found["other load"] = f"{sensor.other_utilisation_percent:.0f}% of the GPU"
        if sensor.null_reasons:
            found["not read"] = "; ".join(dict.fromkeys(sensor.null_reasons.values()))
    return found
