"""One run of the suite: its plan, its data, its journal and each case's outcome."""

import time
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import pytest

from epochbench.errors import CaseFailure, InputError
from epochbench.launch import slurm, tasks
from epochbench.launch.launcher import Launcher
from epochbench.launch.ranks import Ranks
from epochbench.plan import matrix
from epochbench.plan.allocation import hardware_name
from epochbench.plan.case import Case
from epochbench.plan.options import Options
from epochbench.plan.profiler import Profiler
from epochbench.report.progress import CaseProgress, Display
from epochbench.results import expectations, resume
from epochbench.results.expected import Expected
from epochbench.results.journal import Journal
from epochbench.results.outcome import Measured, Outcome, Unmeasured
from epochbench.results.result import Baseline, NoBaseline, Profile, Result, work_name
from epochbench.results.telemetry import Figure, peak_tflops
from epochbench.workload import Context


class Suite:
    def __init__(
        self,
        options: Options,
        *,
        job: slurm.Job | None,
        name: str | None,
        timed: bool,
        display: Display,
    ) -> None:
        self.options = options
        self.job = job
        self.name = name
        self.timed = timed
        self.launcher: Launcher | None = None
        self.has_summoned_agents = False
        self.journal: Journal | None = None
        self.selected: Sequence[Case] = ()
        self.outcomes: dict[Case, Outcome] = {}
        self.resumed: dict[str, Result] = {}
        self.planned: dict[str, tuple[str, str]] = {}  # each case id's work and hardware
        self.compared: Sequence[str] = ()
        self.setup_seconds = 0.0
        self._began = time.monotonic()
        self._display = display
        self._data: dict[tuple[Path, Context], tasks.Data] = {}
        self._flops: dict[tuple[Path, Context, int], Figure] = {}
        self._expected: dict[Path, Expected] = {}

    @cached_property
    def matrix(self) -> matrix.Matrix:
        options, self.has_summoned_agents = self.options, True
        self.launcher = launcher = Launcher(
            self.job,
            options.results_dir,
            hang_seconds=options.hang_timeout,
            cold=options.cold_start,
        )
        with self._display.activity("importing torch and surveying the hardware"):
            allocation = launcher.survey(options.device)
        with self._display.activity("reading the models and strategies"):
            cases = matrix.build(options, allocation, launcher)
            launcher.confirm_fork()
        return cases

    def expected(self, test_folder: Path) -> Expected:
        if test_folder not in self._expected:
            path = self.options.expectations or test_folder / "expectations.toml"
            known = expectations.load(path) if path.exists() else expectations.Expectations()
            self._expected[test_folder] = Expected(
                expectations=known,
                max_epoch_seconds=self.options.max_epoch_seconds,
                min_speedup=self.options.min_speedup,
                timed=self.timed,
            )
        return self._expected[test_folder]

    def prepare(self) -> None:
        """Do all that can fail on bad input, so that it fails before any training."""
        runnable = {case.id: case for case in self.selected if not self.matrix[case]}
        stored = self._open_journal().results()
        resume.require_same_cases(stored, runnable.values())
        for case in runnable.values():
            data = self._data_for(case)
            slots = self._launcher.allocation.place(
                case.device, case.topology, one_process=case.one_process
            )
            work = work_name(case, data.id, data.samples)
            self.planned[case.id] = work, hardware_name(slots, case.threads)
        for result in stored:
            case, (work, hardware) = runnable[result.case.id], self.planned[result.case.id]
            resume.require_same_work(
                result, case, work=work, hardware=hardware, repeats=self.options.repeats
            )
            self.resumed[case.id] = result.model_copy(update={"case": case})
        self.setup_seconds = time.monotonic() - self._began

    def skip_reason(self, case: Case) -> str | None:
        """What only the size of the data can tell."""
        samples = case.samples_offered(self._data_for(case).samples)
        if samples < case.global_batch:
            return f"an epoch's {samples} samples do not fill a global batch of {case.global_batch}"
        return None

    def train(self, case: Case, profiler: Profiler) -> Result:
        if case.id in self.resumed:
            return self.resumed[case.id]
        journal = self._open_journal()
        ranks = Ranks(
            self._launcher,
            case,
            self._data_for(case),
            folder=journal.case_folder(case),
            scratch=journal.scratch,
            timeout=self.options.case_timeout,
            on_progress=CaseProgress(case, self._display),
        )
        with self._display.activity(f"{case.id}: starting"):
            result = ranks.train(self.options.repeats)
            journal.store(result)  # now, lest a signal during what follows lose it
            result = result.model_copy(
                update={
                    "flops_per_sample": self._flops_per_sample(case, ranks),
                    "peak_tflops": self.options.peak_tflops
                    or peak_tflops(result.hardware, case.precision),
                    "profile": ranks.profile(profiler) if profiler.is_on else Profile(),
                }
            )
        journal.store(result)
        return result

    def baseline(self, case: Case, expected: Expected) -> Baseline:
        if case.is_baseline:
            return NoBaseline(reason="this case is the baseline")
        wanted = case.baseline()
        if wanted not in self.outcomes:  # xdist gave it to another worker
            self.outcomes[wanted] = self._baseline_outcome(wanted, expected)
        outcome = self.outcomes[wanted]
        if isinstance(outcome, Measured):
            return outcome.result
        return NoBaseline(reason=f"the baseline has no valid time ({outcome.status})")

    def close(self) -> None:
        if self.launcher:
            self.launcher.close()
        if self.journal:
            self.journal.discard_scratch()

    @property
    def _launcher(self) -> Launcher:
        assert self.launcher is not None, "cases come from `matrix`, which starts the launcher"
        return self.launcher

    def _baseline_outcome(self, case: Case, expected: Expected) -> Outcome:
        try:
            result = self.train(case, Profiler())
        except CaseFailure as failure:
            return Unmeasured(case, failure.status, failure.reason)
        if result.final_loss not in expected.progress(result):
            return Unmeasured(case, "wrong", "its loss did not fall")
        return Measured(result, self.baseline(case, expected))

    def _flops_per_sample(self, case: Case, ranks: Ranks) -> Figure:
        key = case.model.path, case.context, case.batch
        if key not in self._flops:
            self._flops[key] = ranks.count_flops()
        return self._flops[key]

    def _open_journal(self) -> Journal:
        if self.journal is None:
            results = self.options.results_dir
            if self.options.resume and self.name:
                self.journal = Journal.resume(results, self.name)
            else:
                self.journal = Journal.begin(results, self.name)
        return self.journal

    def _data_for(self, case: Case) -> tasks.Data:
        key = case.model.path, case.context
        if key not in self._data:
            file = self._open_journal().scratch / f"data{len(self._data)}.pt"
            task, doing = (
                tasks.PrepareData(case=case, file=file),
                f"prepare {case.model.name}'s data",
            )
            with self._display.activity(f"preparing the data of {case.model.name}"):
                self._data[key] = self._launcher.run_alone(
                    task, tasks.Data, case.device, doing=doing
                )
        data = self._data[key]
        if data.samples < case.batch:
            raise InputError(
                f"{case.model.name} has {data.samples:,} samples, which do not fill one batch of "
                f"{case.batch:,}. Use a smaller --batch or more data."
            )
        return data


SUITE = pytest.StashKey[Suite]()
