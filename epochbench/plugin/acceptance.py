"""The devices and links that a run checks, and how each of them came out."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import pytest

from epochbench.acceptance import devices, link_verdicts, links
from epochbench.errors import CaseFailure, InputError
from epochbench.plan import matrix
from epochbench.plan.case import Case, Device
from epochbench.plan.source import find_model
from epochbench.plugin.site import Site
from epochbench.results.standing import Part, Standing

_DEFAULT_MODEL = "bert_qa"  # large matrix products, which draw the most power


class Acceptance:
    def __init__(self, site: Site) -> None:
        self.selected: Sequence[Part] = ()
        self.standings: dict[Part, Standing] = {}
        self._site = site

    @cached_property
    def devices(self) -> list[Part]:
        case, launcher = self._case, self._site.launcher
        slots = devices.slots(launcher.allocation, case.device)
        present = [devices.part_at(slot, case.device, case.threads) for slot in slots]
        return present + self._absent("device")

    @cached_property
    def links(self) -> list[Part]:
        device = self._device
        return [*links.parts(self._site.launcher.allocation, device), *self._absent("between")]

    def prepare(self) -> dict[str, tuple[str, str]]:
        """Each selected part's work and hardware."""
        return {p.id: (self._work(p), p.hardware) for p in self.selected if p.hardware}

    def measure(self, part: Part) -> Standing:
        """The first call runs the whole check, as a part can only be judged among its peers."""
        found = (self._device_findings if part.part == "device" else self._link_findings).get(part)
        if isinstance(found, Standing):
            return found
        if reason := self._site.launcher.absent.get(part.host or ""):
            raise CaseFailure("crashed", reason)
        if found is None:
            pytest.skip("it needs two nodes that work")
        raise CaseFailure(found.status, f"{part.name}: {found.reason}")

    @cached_property
    def _device(self) -> Device:
        """A node without the GPUs that the others have fails, and the others go on."""
        launcher, asked = self._site.launcher, self._site.options.device
        if asked and len(asked) > 1:
            raise InputError("devices and links are checked for one --device at a time.")
        surveys = launcher.allocation.surveys.values()
        if working := {survey.host for survey in surveys if survey.gpus}:
            problems = {s.host: s.gpu_problem for s in surveys if s.gpu_problem}
            for host in (launcher.allocation.nodes.keys() - working) | problems.keys():
                launcher.set_aside(host, problems.get(host) or "torch finds no GPU there")
        return launcher.allocation.devices(asked)[0]

    @cached_property
    def _case(self) -> Case:
        device, launcher, options = self._device, self._site.launcher, self._site.options
        cores = launcher.allocation.cores_per_rank(devices.slots(launcher.allocation, device))
        options = replace(options, model=options.model or [find_model(_DEFAULT_MODEL)])
        with self._site.display.activity("reading the model"):
            threads = options.threads or max(1, cores)
            case, *more = matrix.baselines_of(options, device, threads, self._site.inspector)
            launcher.confirm_fork()
        if more or case.largest_batch:
            raise InputError(
                "devices are checked on one piece of work: give --model, --batch, --precision and "
                "the like one fixed value each."
            )
        if reason := matrix.obstacle(case, launcher.allocation):
            raise InputError(f"the devices cannot be checked: {reason}.")
        return case

    def _absent(self, kind: str) -> list[Part]:
        launcher = self._site.launcher
        hosts = [host for host in launcher.absent if host not in launcher.allocation.nodes]
        return [
            Part.model_validate({"part": kind, "device": self._device, "host": h}) for h in hosts
        ]

    def _work(self, part: Part) -> str:
        if part.part == "device":
            return devices.work_name(self._case, self._site.data_for(self._case))
        return link_verdicts.work_name(part, len(self._site.launcher.allocation.nodes))

    @cached_property
    def _device_findings(self) -> Mapping[Part, Standing | CaseFailure]:
        site, case = self._site, self._case
        seconds = site.options.device_seconds or devices.DEFAULT_SECONDS[case.device]
        with site.display.activity(f"all devices work for {seconds:g} s, and again if one is slow"):
            return devices.check(
                site.launcher,
                case,
                site.data_for(case),
                seconds=seconds,
                tolerance_percent=site.options.device_tolerance,
                folder=site.journal.folder / "devices",
            )

    @cached_property
    def _link_findings(self) -> Mapping[Part, Standing | CaseFailure]:
        site = self._site
        with site.display.activity("timing links"):
            return links.Check(
                site.launcher,
                self._device,
                tolerance_percent=site.options.link_tolerance,
                folder=site.journal.folder / "links",
                show=site.display.show,
            ).run()
