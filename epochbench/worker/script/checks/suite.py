"""All the checks of a script's timed run, and when each one listens."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from epochbench.results.findings import Finding, Findings
from epochbench.worker import checks
from epochbench.worker.script.checks import passes, settings, weights
from epochbench.worker.script.checks.epoch import read_epoch
from epochbench.worker.script.checks.overlap import Overlap
from epochbench.worker.script.checks.remarks import Shuffling, Waits, debugging_remarks
from epochbench.worker.script.checks.repeats import Repeats, one_batch_only
from epochbench.worker.script.gradients import GradientReader
from epochbench.worker.script.watcher import Watcher


@dataclass
class Judgement:
    findings: Findings = field(default_factory=Findings)
    remarks: list[str] = field(default_factory=list)
    observed: dict[str, Any] = field(default_factory=dict)  # fields of the `Observation`
    useful_share: float = 1  # of the samples: neither repeated by workers nor thrown away


class NoChecks:
    """For a run that is only timed. The methods are called in this order."""

    @contextmanager
    def throughout(self) -> Iterator[None]:
        yield

    @contextmanager
    def first_steps(self) -> Iterator[None]:
        yield

    @contextmanager
    def reading_gradients(self) -> Iterator[None]:
        yield

    @contextmanager
    def checked_steps(self, *, are_last: bool = False) -> Iterator[None]:
        """Within `reading_gradients`."""
        yield

    def ranks_load_alike(self) -> bool:
        return False

    def has_one_input(self) -> bool:
        return False

    def judge(self, trained_share: float) -> Judgement:
        return Judgement(observed={"scales": (), "fingerprint": None})


class Checks(NoChecks):
    def __init__(self, watcher: Watcher) -> None:
        self.start = weights.Start(watcher)
        self._watcher = watcher
        self._trained = weights.Trained(watcher)
        self._settings = settings.Settings(watcher)
        self._modes = passes.Modes(watcher)
        self._overlap = Overlap(watcher)
        self._repeats = Repeats(watcher)
        self._shuffling = Shuffling()
        self._waits = Waits(watcher)
        self._reader: GradientReader | None = None

    @contextmanager
    def throughout(self) -> Iterator[None]:
        with self._watcher.listening(self._settings, self._repeats):
            yield

    @contextmanager
    def first_steps(self) -> Iterator[None]:
        with self._watcher.listening(self.start, self._trained):
            yield
        self._fingerprint = weights.fingerprint_of(self._watcher)

    @contextmanager
    def reading_gradients(self) -> Iterator[None]:
        if self._reader is None:
            self._reader = GradientReader(self._watcher)
            self._shared = checks.for_source(self._watcher)
        with self._reader.steps():
            yield

    @contextmanager
    def checked_steps(self, *, are_last: bool = False) -> Iterator[None]:
        listeners = self._overlap, self._trained, self._modes, *self._shared
        with ExitStack() as stack:
            stack.enter_context(self._watcher.listening(*listeners))
            if are_last:
                stack.enter_context(self._waits.steps())
            yield

    def ranks_load_alike(self) -> bool:
        return self._overlap.ranks_load_alike()

    def has_one_input(self) -> bool:
        return self._overlap.has_one_input()

    def judge(self, trained_share: float) -> Judgement:
        """All ranks call this together. Causes come before their effects."""
        watcher, reader = self._watcher, self._reader
        assert reader
        loader, findings = watcher.loaders.main, Findings(checks=["counters"])
        remarks = [
            *self._shuffling.remarks(loader),
            *self._waits.remarks(),
            *passes.remarks(reader),
            *debugging_remarks(),
        ]
        observed: dict[str, Any] = {
            "scales": tuple(reader.scales),
            "settings": tuple(self._settings.read()),
            "overflows": self._settings.overflows,
            "first_steps": tuple(self._repeats.count()),
            "follows_its_loss": settings.follows_its_loss(),
            "start": self.start.digest,
            "fingerprint": None,
        }
        useful_share = 1.0
        if watcher.why_unreadable() is None:
            untrained, on_weights = self._trained.judge()
            other_modes, on_modes = self._modes.judge()
            own: list[Finding | None] = [untrained, other_modes]
            own.append(watcher.group.first_finding(passes.fault(reader)))
            if watcher.group.size > 1:
                own += self.start.fault, self._settings.fault()
                own.append(self._overlap.fault(is_sliced=trained_share < 1))
                findings.checks.append("data")
            epoch = read_epoch(watcher, trained_share, ranks_load_alike=self.ranks_load_alike())
            stuck = one_batch_only(observed["first_steps"], epoch.coverage, loader)
            findings.found += filter(
                None, [*own, epoch.finding, watcher.group.first_finding(stuck)]
            )
            remarks += *on_weights, *on_modes
            observed |= {"coverage": tuple(epoch.coverage), "fingerprint": self._fingerprint}
            useful_share = epoch.new_share * -watcher.group.largest(
                -passes.kept_share(reader.passes)
            )
        checks.judge(self._shared, findings)
        return Judgement(findings, remarks, observed, useful_share)
