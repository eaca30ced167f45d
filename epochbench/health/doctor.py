"""`epochbench doctor`: checks each node of the allocation, and names the fix for what fails."""

import uuid
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from epochbench import files, tasks, text
from epochbench.errors import CaseFailure, InputError
from epochbench.launch import startup
from epochbench.launch.launcher import Launcher
from epochbench.launch.watch import Job, Limits
from epochbench.plan.allocation import Allocation
from epochbench.plan.case import Device
from epochbench.runner.nodes import Nodes

_HANG_SECONDS = 60
_COLLECTIVE_HANG_SECONDS = 6  # times the watch's patience with a start


class Finding(NamedTuple):
    ok: bool
    check: str
    detail: str


def examine(shared: Path, asked: Device | None) -> Iterator[Finding]:
    job = startup.current_job()
    startup.follow_unless_leader(job, shared)
    with closing(Launcher(job, shared, hang_seconds=_HANG_SECONDS)) as launcher:
        wanted = [asked] if asked else None
        nodes = Nodes(launcher, wanted)
        launcher.require_all()
        allocation = nodes.allocation
        yield from _versions(allocation)
        try:
            (device,) = allocation.devices(wanted)
        except InputError as error:
            yield Finding(False, "devices", str(error))
            device = "cpu"
        yield from _devices(allocation)
        yield from (Finding(False, "devices", warning) for warning in nodes.warnings)
        yield from _nodes(launcher, allocation, shared)
        yield _collective(nodes, device)


def _versions(allocation: Allocation) -> Iterator[Finding]:
    software = {info.host: info.software for info in allocation.agents.values()}
    first = next(iter(software.values()))
    differing = [name for name in first if len({found[name] for found in software.values()}) > 1]
    for name in differing:
        versions = ", ".join(f"{host} has {found[name]}" for host, found in software.items())
        fix = "Use one Python environment and one driver on all nodes"
        yield Finding(False, "versions", f"{name} differs: {versions}. {fix}.")
    if not differing:
        yield Finding(True, "versions", ", ".join(f"{n} {v}" for n, v in first.items() if v))


def _devices(allocation: Allocation) -> Iterator[Finding]:
    for host, agents in allocation.nodes.items():
        gpus = ", ".join(gpu.name for gpu in allocation.gpus(host))
        cores = f"{text.count(allocation.cores(host), 'core')} of {next(iter(agents.values())).cpu}"
        kernels = f"a kernel ran on {gpus}" if gpus else "no GPU in use"
        yield Finding(True, "devices", f"{host}: {cores}; {kernels}")


def _nodes(launcher: Launcher, allocation: Allocation, shared: Path) -> Iterator[Finding]:
    nodes = allocation.nodes
    token = shared / f".doctor-{uuid.uuid4().hex}"
    try:
        files.write_atomically(token, b"")
    except InputError as error:
        yield Finding(False, "folders", f"{error} Choose another --results-dir.")
        return
    task = tasks.CheckNode(hosts=tuple(nodes), shared_file=token)
    try:
        jobs = [Job(next(iter(agents)), task, {}) for agents in nodes.values()]
        healths = launcher.run(jobs, tasks.NodeHealth)
    finally:
        token.unlink()

    problems: dict[str, list[str]] = {"names": [], "folders": []}
    for host, health in zip(nodes, healths, strict=True):
        problems["names"] += [
            f"{host} cannot resolve {name} to another machine. Add it to DNS or /etc/hosts."
            for name in health.unresolved
        ]
        problems["folders"] += [
            f"{host} cannot write to {folder}. Free some space there, or fix its permissions."
            for folder in health.unwritable
        ]
        if not health.sees_shared_file:
            problems["folders"] += [f"{host} does not see {shared}. Use a shared --results-dir."]
    healthy = {
        "names": "every node resolves the others" if len(nodes) > 1 else "one node needs none",
        "folders": f"{shared}, the temporary folder and /dev/shm can be written",
    }
    for check, found in problems.items():
        yield from (Finding(False, check, problem) for problem in found)
        if not found:
            yield Finding(True, check, healthy[check])


def _collective(nodes: Nodes, device: Device) -> Finding:
    topology = nodes.allocation.whole(device)
    backend = "NCCL" if device == "cuda" else "gloo"
    what = f"an all-reduce over {backend} at {topology}"
    try:
        jobs = nodes.jobs(nodes.place(device, topology), tasks.AddRanks, device)
        sums = nodes.launcher.run(
            jobs, tasks.RankSum, Limits(hang_seconds=_COLLECTIVE_HANG_SECONDS)
        )
    except (CaseFailure, InputError) as error:
        fix = f"Set {backend.upper()}_SOCKET_IFNAME to an interface that joins the nodes"
        return Finding(False, "collective", f"{what} failed ({text.plain(str(error))}). {fix}.")
    right = sum(range(1, len(jobs) + 1))
    if wrong := {found.total for found in sums} - {right}:
        return Finding(False, "collective", f"{what} gave {wrong} for {right}. Test the hardware.")
    return Finding(True, "collective", f"{what} gave the right sum")
