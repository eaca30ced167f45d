"""The devices, links and storage that a run checks, and how each of them came out."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Literal

from epochbench.errors import CaseFailure, InputError
from epochbench.health import devices, link_verdicts, links, storage
from epochbench.plan import matrix
from epochbench.plan.case import Case, Device
from epochbench.plan.source import find_model
from epochbench.results.check_result import CheckResult, Component
from epochbench.results.fingerprint import Planned
from epochbench.runner.context import RunContext

_DEFAULT_MODEL = "bert_qa"  # large matrix products, which draw the most power


class Checks:
    def __init__(self, run: RunContext) -> None:
        self.selected: Sequence[Component] = ()
        self.results: dict[Component, CheckResult] = {}
        self._run = run

    @cached_property
    def devices(self) -> list[Component]:
        case, nodes = self._case, self._run.nodes
        placements = devices.placements(nodes.allocation, case.device)
        present = [devices.component_at(p, case.device, case.threads) for p in placements]
        return present + self._absent("device")

    @cached_property
    def links(self) -> list[Component]:
        device = self._device
        return [*links.components(self._run.nodes.allocation, device), *self._absent("between")]

    @cached_property
    def storage(self) -> list[Component]:
        device = self._device
        return [*storage.components(self._run.nodes.allocation, device), *self._absent("storage")]

    def prepare(self) -> dict[str, Planned]:
        """Each selected component's work and hardware."""
        if any(component.is_storage for component in self.selected):
            storage.require_room(self._run)
        return {c.id: Planned(self._work(c), c.hardware) for c in self.selected if c.hardware}

    def measure(self, component: Component) -> CheckResult | None:
        """The first call measures all its peers too. None if it has no working node to talk to."""
        findings = self._findings_like(component)
        if isinstance(found := findings.get(component), CheckResult):
            return found
        if reason := self._run.nodes.launcher.absent.get(component.host or ""):
            raise CaseFailure("crashed", reason)
        if found:
            raise CaseFailure(found.status, f"{component.name}: {found.reason}")
        return None

    @cached_property
    def _device(self) -> Device:
        """A node without the GPUs that the others have fails, and the others go on."""
        nodes, asked = self._run.nodes, self._run.options.settings.get("device")
        if asked and len(asked) > 1:
            raise InputError("devices and links are checked for one --device at a time.")
        infos = nodes.allocation.agents.values()
        if working := {info.host for info in infos if info.gpus}:
            problems = {s.host: s.gpu_problem for s in infos if s.gpu_problem}
            for host in (nodes.allocation.nodes.keys() - working) | problems.keys():
                nodes.leave_out(host, problems.get(host) or "torch finds no GPU there")
        return nodes.allocation.devices(asked)[0]

    @cached_property
    def _case(self) -> Case:
        device, nodes = self._device, self._run.nodes
        cores = nodes.allocation.cores_per_rank(devices.placements(nodes.allocation, device))
        given = {"model": [find_model(_DEFAULT_MODEL)], **self._run.options.settings}
        with self._run.display.activity("reading the model"):
            case, *more = matrix.baselines_of(given, device, cores, self._run.inspector)
            nodes.confirm_fork()
        if more or case.largest_batch:
            raise InputError(
                "devices are checked on one case. Give --model, --batch, --precision and similar "
                "options one fixed value each."
            )
        if reason := matrix.obstacle(case, nodes.allocation):
            raise InputError(f"the devices cannot be checked: {reason}.")
        return case

    def _absent(self, kind: Literal["device", "between", "storage"]) -> list[Component]:
        nodes = self._run.nodes
        hosts = [host for host in nodes.launcher.absent if host not in nodes.allocation.nodes]
        return [Component(kind=kind, device=self._device, host=host) for host in hosts]

    def _work(self, component: Component) -> str:
        if component.kind == "device":
            return devices.work_name(self._case, self._run.data_for(self._case))
        nodes = len(self._run.nodes.allocation.nodes)
        if component.is_storage:
            return storage.work_name(component, self._run.options, nodes)
        return link_verdicts.work_name(component, nodes)

    def _findings_like(self, component: Component) -> Mapping[Component, CheckResult | CaseFailure]:
        if component.is_storage:
            return self._storage_findings
        return self._device_findings if component.kind == "device" else self._link_findings

    @cached_property
    def _device_findings(self) -> Mapping[Component, CheckResult | CaseFailure]:
        return devices.check(self._run, self._case)

    @cached_property
    def _link_findings(self) -> Mapping[Component, CheckResult | CaseFailure]:
        with self._run.display.activity("timing links"):
            return links.Check(self._run, self._device).run()

    @cached_property
    def _storage_findings(self) -> Mapping[Component, CheckResult | CaseFailure]:
        with self._run.display.activity("timing storage"):
            return storage.Check(self._run, self._device).run()
