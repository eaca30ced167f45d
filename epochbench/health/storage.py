"""Times each node's writing and reading in one folder: alone, and then all nodes at once."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from epochbench import tasks, text
from epochbench.errors import CaseFailure, InputError
from epochbench.files import MIB
from epochbench.plan.allocation import Allocation, hardware_name
from epochbench.plan.case import Device
from epochbench.plan.options import Options
from epochbench.results.check_result import Bandwidths, CheckResult, Component, slowdowns
from epochbench.runner.context import RunContext

_ByHost = Mapping[str, Sequence[tasks.StorageTimes]]


class _Attempt(NamedTuple):
    """Of one node, or of all. It lasts until its last rank is done."""

    write_seconds: float
    read_seconds: float

    @classmethod
    def of(cls, ranks: Sequence[tasks.StorageTimes]) -> "_Attempt":
        return cls(max(r.write_seconds for r in ranks), max(r.read_seconds for r in ranks))

    def bandwidths(self, size_bytes: int) -> Bandwidths:
        return Bandwidths(
            write_gb_per_second=size_bytes / self.write_seconds / 1e9,
            read_gb_per_second=size_bytes / self.read_seconds / 1e9,
        )


def components(allocation: Allocation, device: Device) -> Iterator[Component]:
    placements = {host: allocation.all_of(host, device) for host in allocation.nodes}
    for host, own in placements.items():
        yield Component(kind="storage", device=device, host=host, hardware=hardware_name(own, 1))
    if len(placements) > 1:
        hardware = hardware_name([placement for own in placements.values() for placement in own], 1)
        yield Component(kind="all-storage", device=device, hardware=hardware)


def work_name(component: Component, options: Options, nodes: int) -> str:
    who = "a node" if component.host else f"each of {nodes} nodes"
    folder = options.checkpoint_dir or options.results_dir
    return f"{options.storage_size // MIB} MiB from {who} to {folder}"


def require_room(run: RunContext) -> None:
    folder = run.checkpoint_folder
    needed_bytes = run.options.storage_size * len(run.nodes.allocation.nodes)
    if needed_bytes > folder.free_bytes:
        raise InputError(
            f"the test writes {text.file_size(needed_bytes)}, and {folder.parent} has "
            f"{text.file_size(folder.free_bytes)} free. Make room, or lower --storage-size."
        )


class Check:
    def __init__(self, run: RunContext, device: Device) -> None:
        self._run, self._device = run, device
        self._rounds = 0
        self._evidence: dict[str, str] = {}
        self._attempts: dict[Component, list[_Attempt]] = {}
        self._failures: dict[Component, CaseFailure] = {}

    def run(self) -> Mapping[Component, CheckResult | CaseFailure]:
        run = self._run
        every = list(components(run.nodes.allocation, self._device))
        nodes = {
            one.host: one for one in every if one.host and one.host not in run.nodes.launcher.absent
        }
        for host, problem in run.checkpoint_folder.problems(run.nodes, nodes).items():
            self._failures[nodes.pop(host)] = CaseFailure("crashed", problem)
        for node in nodes.values():
            self._time_alone(node)
        for node, percent in self._slowdowns().items():
            if percent > run.options.storage_tolerance:  # others use the file system too
                self._time_alone(node)

        together: _ByHost = {}
        results: dict[Component, CheckResult] = {}
        if len(self._attempts) > 1:
            try:
                together = self._time([node.host or "" for node in self._attempts])
                whole = _Attempt.of([rank for ranks in together.values() for rank in ranks])
                results[every[-1]] = self._result(every[-1], [whole], nodes=len(together))
            except CaseFailure as failure:
                self._failures[every[-1]] = failure
        slower = self._slowdowns()
        for node, attempts in self._attempts.items():
            ranks = together.get(node.host or "")
            size_bytes = run.options.storage_size
            standing = {
                "peers": sum(other.hardware == node.hardware for other in self._attempts) - 1,
                "slowdown_percent": slower.get(node),
                "with_all_nodes": _Attempt.of(ranks).bandwidths(size_bytes) if ranks else None,
            }
            results[node] = self._result(node, attempts).model_copy(update=standing)
        return {**results, **self._failures}

    def _time_alone(self, node: Component) -> None:
        assert node.host
        try:
            attempt = _Attempt.of(self._time([node.host])[node.host])
        except CaseFailure as failure:
            self._failures[node] = failure
            self._attempts.pop(node, None)
        else:
            self._attempts.setdefault(node, []).append(attempt)

    def _slowdowns(self) -> dict[Component, float]:
        """In writing or in reading, whichever is worse."""
        best = {node: _best(attempts) for node, attempts in self._attempts.items()}
        writing = slowdowns({node: attempt.write_seconds for node, attempt in best.items()})
        reading = slowdowns({node: attempt.read_seconds for node, attempt in best.items()})
        return {node: max(writing[node], reading[node]) for node in writing}

    def _time(self, hosts: Sequence[str]) -> _ByHost:
        """With a process for each device, as in a checkpoint. Each node reads the next's files."""
        run, self._rounds = self._run, self._rounds + 1
        run.display.show(f"timing storage on {hosts[0] if len(hosts) == 1 else 'all nodes'}")
        of_nodes = [run.nodes.allocation.all_of(host, self._device) for host in hosts]
        per_node = min(map(len, of_nodes))
        ranks = [placement for own in of_nodes for placement in own[:per_node]]
        stem = f"round{self._rounds}"
        logs = [run.journal.folder / "storage" / f"{stem}-rank{n}.log" for n in range(len(ranks))]
        with run.checkpoint_folder.fresh(stem) as folder:
            size_bytes = run.options.storage_size // per_node
            task = partial(tasks.TimeStorage, folder=folder, size_bytes=size_bytes, shift=per_node)
            try:
                jobs = run.nodes.jobs(ranks, task, "cpu", logs=logs)
                times = run.nodes.launcher.run(jobs, tasks.StorageTimes)
            except InputError as error:
                raise CaseFailure.of(error) from None
        by_host: dict[str, list[tasks.StorageTimes]] = {}
        for placement, own in zip(ranks, times, strict=True):
            if own.wrong:
                raise CaseFailure("wrong", f"on {placement.node.host}, {own.wrong}")
            self._evidence["file system"] = own.file_system
            if own.why_cached:
                self._evidence["reads may be cached"] = own.why_cached
            by_host.setdefault(placement.node.host, []).append(own)
        return by_host

    def _result(self, part: Component, attempts: Sequence[_Attempt], nodes: int = 1) -> CheckResult:
        run = self._run
        bandwidths = _best(attempts).bandwidths(run.options.storage_size * nodes)
        rates = {
            "writes": text.rate(bandwidths.write_gb_per_second),
            "reads": text.rate(bandwidths.read_gb_per_second),
        }
        return CheckResult(
            **dict(part),
            **dict(bandwidths),
            work=work_name(part, run.options, len(run.nodes.allocation.nodes)),
            rounds=tuple(attempt.write_seconds for attempt in attempts),
            evidence=rates | self._evidence,
        )


def _best(attempts: Sequence[_Attempt]) -> _Attempt:
    return _Attempt(*map(min, zip(*attempts, strict=True)))
