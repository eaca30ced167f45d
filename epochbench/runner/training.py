"""A run's training cases: plans them, resumes them, and keeps each one's record."""

import time
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path

from epochbench.errors import CaseFailure, InputError
from epochbench.expectations.expected import Expected
from epochbench.plan import matrix
from epochbench.plan.allocation import hardware_name
from epochbench.plan.case import Case
from epochbench.plan.profiler import Profiler
from epochbench.plan.script_case import AnyCase, ScriptCase
from epochbench.plan.source import Source
from epochbench.results.case_record import CaseRecord
from epochbench.results.fingerprint import Planned
from epochbench.results.inputs import FileState
from epochbench.results.result import NOT_COUNTED, Baseline, NoBaseline, Result
from epochbench.results.telemetry import Measurement, PeakSource, peak_tflops
from epochbench.runner import resume
from epochbench.runner.auto import Tuner
from epochbench.runner.case_runner import CaseRunner
from epochbench.runner.context import RunContext
from epochbench.runner.progress import outlook
from epochbench.runner.script_runner import ScriptRunner
from epochbench.workload import Context


class Training:
    def __init__(self, run: RunContext) -> None:
        self.selected: Sequence[AnyCase] = ()
        self.records: dict[AnyCase, CaseRecord] = {}
        self.resumed: dict[str, Result] = {}
        self.results: dict[AnyCase, Result] = {}
        self.cut_short: set[AnyCase] = (
            set()
        )  # by a lost agent or a full disk, and so worth resuming
        self._run = run
        self._without_data: dict[Source, InputError] = {}
        self._flops: dict[tuple[Path, Context, int], Measurement] = {}
        self._ahead: dict[
            AnyCase, Result | CaseFailure
        ] = {}  # trained early, to serve as a baseline
        self._files: dict[Path, str | None] = {}
        self._inputs: dict[str, FileState] = {}
        self._tuners: dict[Case, Tuner] = {}
        self._peaks: dict[tuple[str, str], Measurement] = {}

    @cached_property
    def matrix(self) -> dict[AnyCase, str | None]:
        """Every case, with the reason if it cannot run here."""
        run, nodes = self._run, self._run.nodes
        nodes.launcher.require_all()
        if run.options.script:
            scripts = matrix.of_scripts(run.options.script, run.options.settings, nodes.allocation)
            return dict.fromkeys(scripts)
        with run.display.activity("importing the engines, and reading the models"):
            cases = matrix.build(run.options.settings, nodes.allocation, run.inspector)
            nodes.confirm_fork()
        if not cases:
            raise next(iter(run.inspector.refused.values()))
        return dict(cases.items())

    @property
    def is_complete(self) -> bool:
        return self.records.keys() >= set(self.selected) and not self.cut_short

    def prepare(self) -> dict[str, Planned]:
        """Do all that can fail on bad input. Returns what is planned for each id."""
        run, stored, planned = self._run, self._run.journal.results(), {}
        wanted = [case for case in self.selected if not self.matrix[case]]
        runnable = {c.id: c for c in wanted if not (self._refusal(c) or self.skip_reason(c))}
        if wanted and all(case.model in self._without_data for case in wanted):
            raise self._without_data[wanted[0].model]
        for model, error in (run.inspector.refused | self._without_data).items():
            run.display.say(f"{model.name} is left out: {error}")
        resume.require_same_cases(stored, runnable.values())
        run.inspector.preload(case.strategy for case in runnable.values())
        for case in runnable.values():
            data, allocation = run.data_for(case), run.nodes.allocation
            where = allocation.place(case.device, case.topology, one_process=case.one_process)
            work, hardware = case.work(data.id, data.samples), hardware_name(where, case.threads)
            fingerprint = run.fingerprint_of(case) if isinstance(case, Case) else None
            planned[case.id] = Planned(work, hardware, fingerprint)
        for result in stored:
            case = runnable[result.case.id]
            resume.require_same_work(result, case, planned[case.id], repeats=run.options.repeats)
            self._inputs |= result.inputs or {}
            if isinstance(case, Case) and isinstance(result.case, Case):
                case = case.with_batch(result.case.batch)  # which a search may have found
            self.resumed[result.case.id] = result.model_copy(update={"case": case})
        for case in runnable.values():
            if isinstance(case, Case) and case.is_auto and case.id not in self.resumed:
                self._tuner(case)
        if run.options.script and runnable:
            run.sandboxes.require_protection()
        return planned

    def skip_reason(self, case: AnyCase) -> str | None:
        """What only the size of the data can tell."""
        if isinstance(case, ScriptCase) or self._refusal(case):
            return None
        samples = case.samples_offered(self._run.data_for(case).samples)
        if samples < case.global_batch:
            return f"an epoch's {samples} samples do not fill a global batch of {case.global_batch}"
        return None

    def train(self, case: AnyCase, profiler: Profiler) -> Result:
        refusal = self._refusal(case)
        if refusal:
            raise CaseFailure.of(refusal)
        ahead = self._ahead.pop(case, None)
        if isinstance(ahead, CaseFailure):
            raise ahead
        measured = ahead or self.resumed.get(case.id)
        runner = self._runner(case, measured)
        if case.is_baseline:
            runner.progress.on_pace = partial(self._say_how_long, case)
        journal = self._run.journal
        with self._run.display.activity(f"{case.id}: starting"):
            if not measured:
                measured = self._measure(case, runner)
                self._require_same_files(measured)
                journal.store(measured)  # now, so that a signal during the rest cannot lose it
            if measured.search:
                runner = self._runner(case, measured)  # the winner's
            result = self.results[case] = self._completed(measured, runner, profiler)
        if result != measured:
            journal.store(result)
        return result

    def _runner(self, case: AnyCase, measured: Result | None) -> CaseRunner | ScriptRunner:
        trained = measured.case if measured else case
        if isinstance(trained, ScriptCase):
            baseline = self.results.get(case.baseline()) or self.records.get(case.baseline())
            return ScriptRunner(self._run, trained, None if case.is_baseline else baseline)
        if measured and measured.search and measured.search.winner:
            trained = measured.search.winner.applied_to(trained)
        folder = self._run.journal.case_folder(case)
        return CaseRunner(self._run, trained, is_too_large=self._is_too_large(case), folder=folder)

    def _tuner(self, case: Case) -> Tuner:
        if case not in self._tuners:
            with self._run.display.activity(f"{case.id}: importing the engines"):
                self._tuners[case] = Tuner(self._run, case)
        return self._tuners[case]

    def _measure(self, case: AnyCase, runner: CaseRunner | ScriptRunner) -> Result:
        repeats = self._run.options.repeats
        if isinstance(runner, ScriptRunner):
            return runner.train(repeats)
        assert isinstance(case, Case)
        if case.is_auto:
            result = self._tuner(case).train(repeats, is_too_large=self._is_too_large(case))
        else:
            result = runner.train(repeats, near=self._last_batch_like(case))
        return result.model_copy(update={"fingerprint": self._run.fingerprint_of(case)})

    def baseline(self, case: AnyCase, expected: Expected) -> Baseline:
        if case.is_baseline:
            return NoBaseline(reason="this case is the baseline")
        wanted = case.baseline()
        if wanted not in self.records:  # xdist gave it to another worker
            self.records[wanted] = self._train_baseline(wanted, expected)
        record = self.records[wanted]
        if record.rounds:
            return self.results[wanted]
        smallest = self._smallest_that_fits(wanted, expected) if self._is_too_large(case) else None
        if smallest:
            return smallest
        return NoBaseline(reason=f"the baseline has no valid time ({record.status})")

    def _say_how_long(self, baseline: AnyCase, before: float, epochs: float) -> None:
        ahead = (c for c in self.selected if not (self.matrix[c] or c.id in self.resumed))
        others = [case for case in ahead if case != baseline == case.baseline()]
        message = outlook(baseline, others, before, epochs * self._run.options.repeats)
        if message:
            self._run.display.say(message)

    def _is_too_large(self, case: AnyCase) -> bool:
        """For one device."""
        single = self.records.get(case.baseline())
        return bool(single and single.status == "oom" and isinstance(case, Case))

    def _smallest_that_fits(self, single: AnyCase, expected: Expected) -> Result | None:
        """The verified case on the fewest devices. It is trained now if its turn has not come."""
        others = [c for c in self.selected if c.baseline() == single and not c.is_baseline]
        for case in sorted(others, key=lambda case: (case.topology.devices, case.topology.nodes)):
            if self.matrix[case] or self.skip_reason(case):
                continue
            if case not in self.records and case not in self.results and case not in self._ahead:
                try:
                    self._ahead[case] = self.train(case, Profiler())
                except CaseFailure as failure:
                    self._ahead[case] = failure
            result, record = self.results.get(case), self.records.get(case)
            if not result or (record and not record.rounds):
                continue
            has_learnt = result.final_loss in expected.progress(result)
            if result.verification.verdict == "verified" and has_learnt:
                return result
        return None

    def _refusal(self, case: AnyCase) -> InputError | None:
        """One model's bad data does not end the others' cases."""
        if case.model not in self._without_data:
            try:
                self._run.data_for(case)
            except InputError as error:
                self._without_data[case.model] = error
        return self._without_data.get(case.model)

    def _train_baseline(self, case: AnyCase, expected: Expected) -> CaseRecord:
        try:
            result = self.train(case, Profiler())
        except CaseFailure as failure:
            return CaseRecord.without_time(case, failure.status, failure.reason, failure.kind)
        bound = expected.progress(result)
        if result.final_loss not in bound:
            return CaseRecord.without_time(case, "wrong", bound.explain(result.final_loss))
        return CaseRecord.of(result, self.baseline(case, expected))

    def _require_same_files(self, result: Result) -> None:
        """Each case reads them anew, so an edit would set it against another model's baseline."""
        files, inputs = result.files.items(), (result.inputs or {}).items()
        changed: list[object] = [p for p, own in files if self._files.setdefault(p, own) != own]
        changed += [name for name, state in inputs if self._has_changed(name, state)]
        if changed:
            raise InputError(
                f"{changed[0]} changed during the run. Undo that and use --resume, or start again."
            )

    def _has_changed(self, name: str, state: FileState) -> bool:
        """A file that no case has read before may not have existed for the baseline."""
        if name in self._inputs:
            return state.may_differ_from(self._inputs[name])
        self._inputs[name] = state
        return self._run.journal.began_ns < state.modified_ns <= time.time_ns()

    def _last_batch_like(self, case: AnyCase) -> int | None:
        if not case.largest_batch:
            return None
        baseline, earlier = case.baseline(), reversed(self.records.items())
        return next((r.batch for c, r in earlier if r.rounds and c.baseline() == baseline), None)

    def _completed(
        self, result: Result, runner: CaseRunner | ScriptRunner, profiler: Profiler
    ) -> Result:
        """Adds the FLOPs, the peak and the profile, unless a resumed result has them."""
        case, added = result.case, dict[str, object]()
        given_peak = self._run.options.peak_tflops
        if isinstance(case, Case) and isinstance(runner, CaseRunner):
            added["peak_tflops"], added["peak_tflops_source"] = self._peak_tflops(result, runner)
            if result.flops_per_sample == NOT_COUNTED:
                added["flops_per_sample"] = self._flops_per_sample(case, runner)
        elif given_peak:
            added |= {"peak_tflops": given_peak, "peak_tflops_source": "given"}
        elif result.script and len(runner.gpu_names) == 1 and not result.peak_tflops:
            peak = peak_tflops(result.hardware, result.script.precision)
            added |= {"peak_tflops": peak, "peak_tflops_source": "published" if peak else None}
        if profiler.is_on and (not result.profile.folder or result.profile.error):
            added["profile"] = runner.profile(profiler)
        return result.model_copy(update=added)

    def _flops_per_sample(self, case: Case, runner: CaseRunner) -> Measurement:
        key = case.model.path, case.context, case.batch // case.grad_accum
        if key not in self._flops:
            self._flops[key] = runner.count_flops()
        return self._flops[key]

    def _peak_tflops(
        self, result: Result, runner: CaseRunner
    ) -> tuple[float | None, PeakSource | None]:
        assert isinstance(result.case, Case)
        key = result.hardware, result.case.number_format
        if self._run.options.peak_tflops:
            return self._run.options.peak_tflops, "given"
        if result.peak_tflops:  # it was resumed
            return result.peak_tflops, result.peak_tflops_source
        # A CPU has no peak, and nor has a mix of cards.
        if len(runner.gpu_names) != 1:
            return None, None
        published = peak_tflops(*key)
        if published:
            return published, "published"
        if key not in self._peaks:
            self._peaks[key] = measured = runner.measure_peak_tflops()
            if measured.reason:
                self._run.nodes.notes.append(f"There is no MFU: {measured.reason}.")
        peak = self._peaks[key].value
        return peak, "measured" if peak else None
