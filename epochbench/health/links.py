"""Times the links within each node and between nodes, in a few rounds.

Each node meets three different partners, and in a fourth round each suspect gets a good one. A time
is the median of three, on the slowest rank. The groups of a round run at once, unless their nodes
are one machine. A pairing that hangs or gets wrong values fails the node that fails all of its
pairings, or else both nodes.
"""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from epochbench import tasks
from epochbench.errors import CaseFailure
from epochbench.health import link_verdicts, pairing
from epochbench.health.link_verdicts import Attempt, Ending, Hosts, Verdicts
from epochbench.launch.watch import Job
from epochbench.plan.allocation import Allocation, hardware_name
from epochbench.plan.case import Device
from epochbench.results.check_result import CheckResult, Component
from epochbench.runner.context import RunContext


def components(allocation: Allocation, device: Device) -> Iterator[Component]:
    placements = {host: allocation.all_of(host, device) for host in allocation.nodes}
    for host in (host for host in placements if len(placements[host]) > 1):
        hardware = f"{len(placements[host])} of {hardware_name(placements[host], 1)}"
        yield Component(kind="within", device=device, host=host, hardware=hardware)
    if len(placements) > 1:
        for host in placements:
            hardware = hardware_name(placements[host], 1)
            yield Component(kind="between", device=device, host=host, hardware=hardware)
        hardware = hardware_name([placement for own in placements.values() for placement in own], 1)
        yield Component(kind="whole", device=device, hardware=hardware)


class Check:
    def __init__(self, run: RunContext, device: Device) -> None:
        self._run, self._device, self._rounds = run, device, 0
        self._allocation, self._launcher = run.nodes.allocation, run.nodes.launcher

    def run(self) -> Verdicts:
        every = list(components(self._allocation, self._device))
        within, between = (
            {link.host: link for link in every if link.kind == kind and link.host}
            for kind in ("within", "between")
        )
        attempts = self._round([(host,) for host in within])
        attempts += self._round([(host,) for host in self._suspects(within, attempts)])
        found = self._judge(within, attempts)

        attempts = [a for pairs in pairing.rounds(list(between)) for a in self._round(pairs)]
        # A suspect may only have had bad partners, so it gets one that has done well.
        suspects = self._suspects(between, attempts)
        sound = [host for host in between if host not in (*suspects, *self._launcher.absent)]
        attempts += self._round(list(zip(suspects, sound, strict=False)))
        found |= self._judge(between, attempts)

        working = tuple(
            h for h, link in between.items() if isinstance(found.get(link), CheckResult)
        )
        if len(working) > 1:
            for _, ending in self._round([working]):
                whole = every[-1]
                failed = ending if isinstance(ending, CaseFailure) else None
                found[whole] = failed or link_verdicts.result_of(whole, [(working, ending)])
        return found

    def _round(self, groups: Sequence[Hosts]) -> list[Attempt]:
        """Groups have no node in common and run at once, unless their nodes are one machine."""
        absent = self._launcher.absent
        if not (groups := [hosts for hosts in groups if absent.keys().isdisjoint(hosts)]):
            return []
        self._rounds += 1
        self._run.display.show(f"timing links, round {self._rounds}")
        machines = {info.kernel_id for info in self._allocation.agents.values()}
        apart = len(machines) == len(self._allocation.nodes)
        waves = [groups] if apart else [[hosts] for hosts in groups]
        return [attempt for wave in waves for attempt in self._wave(wave).items()]

    def _wave(self, groups: Sequence[Hosts]) -> dict[Hosts, Ending]:
        found: dict[Hosts, Ending] = {}
        jobs = {}
        for hosts in groups:
            try:
                jobs[hosts] = self._jobs(hosts)
            except CaseFailure as failure:
                found[hosts] = failure
        endings = self._launcher.run_side_by_side(list(jobs.values()), tasks.Transfers)
        for hosts, ending in zip(jobs, endings, strict=True):
            if not isinstance(ending, list):
                found[hosts] = CaseFailure.of(ending)
            elif wrong := next((rank.wrong for rank in ending if rank.wrong), None):
                found[hosts] = CaseFailure("wrong", wrong)
            else:
                found[hosts] = ending[0].transfers
        return found

    def _jobs(self, hosts: Hosts) -> list[Job]:
        """All GPUs, as each may have its own network card. CPU ranks share one."""
        most = 1 if self._device == "cpu" and len(hosts) > 1 else None
        ranks = [p for host in hosts for p in self._allocation.all_of(host, self._device)[:most]]
        stem = self._run.journal.folder / "links" / f"round{self._rounds}"
        logs = [Path(f"{stem}-{p.node.host}-rank{rank}.log") for rank, p in enumerate(ranks)]
        return self._run.nodes.jobs(ranks, tasks.TimeCollectives, self._device, logs=logs)

    def _suspects(self, links: Mapping[str, Component], attempts: Sequence[Attempt]) -> list[str]:
        return link_verdicts.suspects(
            self._judge(links, attempts), self._run.options.link_tolerance
        )

    def _judge(self, links: Mapping[str, Component], attempts: Sequence[Attempt]) -> Verdicts:
        return link_verdicts.judge(links, attempts, self._launcher.absent)
