"""Times the links within each node and between nodes, in a few rounds."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from epochbench.acceptance import link_verdicts
from epochbench.acceptance.link_verdicts import Attempt, Ending, Hosts, Verdicts
from epochbench.errors import CaseFailure
from epochbench.launch import tasks
from epochbench.launch.launcher import Launcher
from epochbench.launch.watch import Job
from epochbench.plan import pairing
from epochbench.plan.allocation import Allocation, Slot, hardware_name
from epochbench.plan.case import Device
from epochbench.results.standing import Part, Standing


def parts(allocation: Allocation, device: Device) -> Iterator[Part]:
    slots = {host: allocation.all_of(host, device) for host in allocation.nodes}
    for host in (host for host in slots if len(slots[host]) > 1):
        hardware = f"{len(slots[host])} of {hardware_name(slots[host], 1)}"
        yield Part(part="within", device=device, host=host, hardware=hardware)
    if len(slots) > 1:
        for host in slots:
            hardware = hardware_name(slots[host], 1)
            yield Part(part="between", device=device, host=host, hardware=hardware)
        hardware = hardware_name([slot for own in slots.values() for slot in own], 1)
        yield Part(part="whole", device=device, hardware=hardware)


class Check:
    def __init__(
        self,
        launcher: Launcher,
        device: Device,
        *,
        tolerance_percent: float,
        folder: Path,
        show: Callable[[str], None],
    ) -> None:
        self._launcher = launcher
        self._allocation = launcher.allocation
        self._device = device
        self._tolerance_percent = tolerance_percent
        self._folder = folder
        self._show = show
        self._rounds = 0

    def run(self) -> Verdicts:
        every = list(parts(self._allocation, self._device))
        within, between = (
            {part.host: part for part in every if part.part == kind and part.host}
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

        working = tuple(h for h, part in between.items() if isinstance(found.get(part), Standing))
        if len(working) > 1:
            for _, ending in self._round([working]):
                whole = every[-1]
                failed = ending if isinstance(ending, CaseFailure) else None
                found[whole] = failed or link_verdicts.standing(whole, [(working, ending)])
        return found

    def _round(self, groups: Sequence[Hosts]) -> list[Attempt]:
        """Groups have no node in common and run at once, unless their nodes are one machine."""
        absent = self._launcher.absent
        if not (groups := [hosts for hosts in groups if absent.keys().isdisjoint(hosts)]):
            return []
        self._rounds += 1
        self._show(f"timing links, round {self._rounds}")
        machines = {survey.kernel_id for survey in self._allocation.surveys.values()}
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
        slots = self._slots(hosts)
        return [
            Job(
                slot.agent,
                tasks.TimeCollectives(seat=seat),
                self._device,
                self._folder / f"round{self._rounds}-{slot.survey.host}-rank{seat.rank}.log",
            )
            for slot, seat in zip(slots, self._launcher.seats(slots, self._device, 1), strict=True)
        ]

    def _slots(self, hosts: Hosts) -> list[Slot]:
        """Every GPU takes part, as each may have a network card of its own. CPU ranks share one."""
        most = 1 if self._device == "cpu" and len(hosts) > 1 else None
        return [s for host in hosts for s in self._allocation.all_of(host, self._device)[:most]]

    def _suspects(self, parts: Mapping[str, Part], attempts: Sequence[Attempt]) -> list[str]:
        return link_verdicts.suspects(self._judge(parts, attempts), self._tolerance_percent)

    def _judge(self, parts: Mapping[str, Part], attempts: Sequence[Attempt]) -> Verdicts:
        return link_verdicts.judge(parts, attempts, self._launcher.absent)
