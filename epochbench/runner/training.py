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
from epochbench.plan.source import Source
from epochbench.results.case_record import CaseRecord
from epochbench.results.fingerprint import Planned
from epochbench.results.inputs import FileState
from epochbench.results.result import NOT_COUNTED, Baseline, NoBaseline, Result
from epochbench.results.telemetry import Measurement, PeakSource, peak_tflops
from epochbench.runner import resume
from epochbench.runner.case_runner import CaseRunner
from epochbench.runner.context import RunContext
from epochbench.runner.progress import outlook
from epochbench.runner.script_runner import ScriptRunner
from epochbench.workload import Context


class Training:
    def __init__(self, run: RunContext) -> None:
        self.selected: Sequence[Case] = ()
        self.records: dict[Case, CaseRecord] = {}
        self.resumed: dict[str, Result] = {}
        self.results: dict[Case, Result] = {}
        self.cut_short: set[Case] = set()  # by a lost agent or a full disk, and so worth resuming
        self._run = run
        self._without_data: dict[Source, InputError] = {}
        self._flops: dict[tuple[Path, Context, int], Measurement] = {}
        self._ahead: dict[Case, Result | CaseFailure] = {}  # trained early, to serve as a baseline
        self._files: dict[Path, str | None] = {}
        self._inputs: dict[str, FileState] = {}
        self._peaks: dict[tuple[str, str], Measurement] = {}

    @cached_property
    def matrix(self) -> matrix.Matrix:
        run, nodes = self._run, self._run.nodes
        nodes.launcher.require_all()
        if run.options.script:
            return matrix.of_scripts(run.options.script, run.options.settings, nodes.allocation)
        with run.display.activity("importing the engines, and reading the models"):
            cases = matrix.build(run.options.settings, nodes.allocation, run.inspector)
            nodes.confirm_fork()
        if not cases:
            raise next(iter(run.inspector.refused.values()))
        return cases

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
            planned[case.id] = Planned(work, hardware, run.fingerprint_of(case))
        for result in stored:
            case = runnable[result.case.id]
            resume.require_same_work(result, case, planned[case.id], repeats=run.options.repeats)
            self._inputs |= result.inputs or {}
            trained = case.with_batch(result.case.batch)
            self.resumed[case.id] = result.model_copy(update={"case": trained})
        if run.options.script and runnable:
            run.sandboxes.require_protection()
        return planned

    def skip_reason(self, case: Case) -> str | None:
        """What only the size of the data can tell."""
        if self._refusal(case):
            return None
        samples = case.samples_offered(self._run.data_for(case).samples)
        if samples < case.global_batch:
            return f"an epoch's {samples} samples do not fill a global batch of {case.global_batch}"
        return None

    def train(self, case: Case, profiler: Profiler) -> Result:
        if refusal := self._refusal(case):
            raise CaseFailure.of(refusal)
        if isinstance(ahead := self._ahead.pop(case, None), CaseFailure):
            raise ahead
        run, measured = self._run, ahead or self.resumed.get(case.id)
        if case.model.script:
            runner: CaseRunner = ScriptRunner(run, case, self.results.get(case.baseline()))
        else:
            trained = measured.case if measured else case
            runner = CaseRunner(run, trained, is_too_large=self._is_too_large(case))
        if case.is_baseline:
            runner.progress.on_pace = partial(self._say_how_long, case)
        with run.display.activity(f"{case.id}: starting"):
            if not measured:
                measured = runner.train(run.options.repeats, near=self._last_batch_like(case))
                found = measured.script.fingerprint if measured.script else run.fingerprint_of(case)
                measured = measured.model_copy(update={"fingerprint": found})
                self._require_same_files(measured)
                run.journal.store(measured)  # now, so that a signal during the rest cannot lose it
            result = self.results[case] = self._completed(measured, runner, profiler)
        if result != measured:
            run.journal.store(result)
        return result

    def baseline(self, case: Case, expected: Expected) -> Baseline:
        if case.is_baseline:
            return NoBaseline(reason="this case is the baseline")
        wanted = case.baseline()
        if wanted not in self.records:  # xdist gave it to another worker
            self.records[wanted] = self._train_baseline(wanted, expected)
        if (record := self.records[wanted]).rounds:
            return self.results[wanted]
        if self._is_too_large(case) and (smallest := self._smallest_that_fits(wanted, expected)):
            return smallest
        return NoBaseline(reason=f"the baseline has no valid time ({record.status})")

    def _say_how_long(self, baseline: Case, before: float, epochs: float) -> None:
        ahead = (c for c in self.selected if not (self.matrix[c] or c.id in self.resumed))
        others = [case for case in ahead if case != baseline == case.baseline()]
        if said := outlook(baseline, others, before, epochs * self._run.options.repeats):
            self._run.display.say(said)

    def _is_too_large(self, case: Case) -> bool:
        """For one device."""
        single = self.records.get(case.baseline())
        return bool(single and single.status == "oom" and not case.model.script)

    def _smallest_that_fits(self, single: Case, expected: Expected) -> Result | None:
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
            found, record = self.results.get(case), self.records.get(case)
            if not found or (record and not record.rounds):
                continue
            has_learnt = found.final_loss in expected.progress(found)
            if found.verification.verdict == "verified" and has_learnt:
                return found
        return None

    def _refusal(self, case: Case) -> InputError | None:
        """One model's bad data does not end the others' cases."""
        if case.model not in self._without_data:
            try:
                self._run.data_for(case)
            except InputError as error:
                self._without_data[case.model] = error
        return self._without_data.get(case.model)

    def _train_baseline(self, case: Case, expected: Expected) -> CaseRecord:
        try:
            result = self.train(case, Profiler())
        except CaseFailure as failure:
            return CaseRecord.without_time(case, failure.status, failure.reason, failure.kind)
        if result.final_loss not in (bound := expected.progress(result)):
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

    def _last_batch_like(self, case: Case) -> int | None:
        if not case.largest_batch:
            return None
        baseline, earlier = case.baseline(), reversed(self.records.items())
        return next((r.batch for c, r in earlier if r.rounds and c.baseline() == baseline), None)

    def _completed(self, result: Result, runner: CaseRunner, profiler: Profiler) -> Result:
        """Adds the FLOPs, the peak and the profile, unless a resumed result has them."""
        case, (peak, source) = result.case, self._peak_tflops(result, runner)
        found: dict[str, object] = {"peak_tflops": peak, "peak_tflops_source": source}
        if result.flops_per_sample == NOT_COUNTED:
            key = case.model.path, case.context, case.batch // case.grad_accum
            if key not in self._flops:
                self._flops[key] = runner.count_flops()
            found["flops_per_sample"] = self._flops[key]
        if profiler.is_on and (not result.profile.folder or result.profile.error):
            found["profile"] = runner.profile(profiler)
        return result.model_copy(update=found)

    def _peak_tflops(
        self, result: Result, runner: CaseRunner
    ) -> tuple[float | None, PeakSource | None]:
        key = result.hardware, result.case.number_format
        if given := self._run.options.peak_tflops:
            return given, "given"
        if result.peak_tflops:  # it was resumed
            return result.peak_tflops, result.peak_tflops_source
        # A CPU has no peak, and nor has a mix of cards.
        if len(runner.gpu_names) != 1 or result.script:
            return None, None
        if published := peak_tflops(*key):
            return published, "published"
        if key not in self._peaks:
            self._peaks[key] = measured = runner.measure_peak_tflops()
            if measured.reason:
                self._run.nodes.notes.append(f"There is no MFU: {measured.reason}.")
        peak = self._peaks[key].value
        return peak, "measured" if peak else None
