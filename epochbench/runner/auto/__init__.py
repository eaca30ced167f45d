"""`--strategy auto`: short trials of many settings, then the checks and a timed run of the best.

A trial has fresh processes, and takes four steps to warm up. Plain ddp is tried first, and the
closest rivals of the best are timed again for longer. Of settings that tie in speed, one that
leaves notably more memory free wins. `search.py` has the thresholds.
"""

import time
from collections import Counter
from collections.abc import Sequence
from functools import cached_property, partial
from statistics import fmean
from typing import Any, cast, get_args

from epochbench import text
from epochbench.errors import CaseFailure, FailureStatus
from epochbench.launch.heartbeat import Progress
from epochbench.plan.allocation import memory_per_device
from epochbench.plan.case import Case
from epochbench.plan.choice import Choice
from epochbench.results.result import Result
from epochbench.results.search import Search, SearchFailure, Trial
from epochbench.runner.auto import candidates, priors, search
from epochbench.runner.auto.log import TrialLog
from epochbench.runner.auto.search import Candidate, Outcome
from epochbench.runner.case_runner import CaseRunner
from epochbench.runner.context import RunContext

# The least time and steps that a trial measures.
_SHORT = {"seconds": 0.5, "least_steps": 3}
_LONG = {"seconds": 2.0, "least_steps": 10}
_HOPELESS = 2  # a trial ends early if its steps take this many times the best so far
_MOST_FULL_RUNS = 5
_MOST_REJECTIONS_OF_AN_ENGINE = 2
_CHANGES_TRAINING = "changes training"


class Tuner:
    def __init__(self, run: RunContext, case: Case) -> None:
        """Refuses bad input, and trains nothing."""
        self._run = run
        self._case = case
        self._is_too_large = False
        self.choices = {choice.name: choice for choice in candidates.choices(run, case)}
        run.inspector.preload(choice.applied_to(case).strategy for choice in self.choices.values())

    def train(self, repeats: int, *, is_too_large: bool) -> Result:
        """The winner's result, under the name of the case."""
        self._is_too_large = is_too_large
        if not self.choices:
            raise CaseFailure("crashed", "no engine can run this case. --strategy ddp says why")
        unverified: list[Result] = []
        while choice := self._best_left():
            began = time.monotonic()
            try:
                result = self._runner(choice).train(repeats)
                objection = self._objection(choice, result)
            except CaseFailure as failure:
                objection = failure.status, failure.reason
            if not objection:
                return self._as_auto(result)
            status, reason = objection
            if status == "not verified":
                unverified.append(result)
            self._note(choice, "full", began, status=status, reason=reason)
        if unverified:  # it has a time, and its verdict says what that is worth
            return self._as_auto(unverified[0])
        raise self._failure()

    def trial(self, choice: Choice, *, is_long: bool = False) -> Trial:
        best_speed = max(search.speeds(self._outcomes()).values(), default=None)
        batch = self._case.global_batch
        hopeless = _HOPELESS * batch / best_speed if best_speed and not is_long else None
        length = "long" if is_long else "short"
        runner = self._runner(choice, f"trial{len(self._log.trials) + 1}")
        began = time.monotonic()
        try:
            ranks = runner.time_steps(
                partial(self._show, choice),
                hopeless_step_seconds=hopeless,
                **(_LONG if is_long else _SHORT),
            )
        except CaseFailure as failure:
            return self._note(choice, length, began, status=failure.status, reason=failure.reason)
        return self._note(
            choice,
            length,
            began,
            status="ok",
            steps=ranks[0].steps,
            samples_per_second=batch / ranks[0].step_seconds,
            peak_memory_bytes=max(rank.peak_memory_bytes or 0 for rank in ranks) or None,
            has_batch_norm=ranks[0].has_batch_norm,
        )

    def _best_left(self) -> Choice | None:
        """Searches on for as long as that is worth it, also after a winner was rejected."""
        if sum(trial.length == "full" for trial in self._log.trials) >= _MOST_FULL_RUNS:
            return None
        while True:
            outcomes = self._outcomes()
            trials_left = self._run.options.trials - len(self._timed_trials)
            request = search.next_trial(self._eligible(), outcomes, len(outcomes) + trials_left)
            if not request:
                winner = search.winner(outcomes)
                return self.choices[winner] if winner else None
            self.trial(self.choices[request.name], is_long=request.is_long)

    def _eligible(self) -> list[Candidate]:
        excluded = self._excluded()
        return [candidate for candidate in self._candidates if candidate.name not in excluded]

    def _excluded(self) -> dict[str, str]:
        """The choices that the trials have shown cannot win, and why."""
        trials = self._log.trials
        keeps_micro_batch = any(
            trial.has_batch_norm or trial.status == _CHANGES_TRAINING for trial in trials
        )
        rejections = Counter(
            trial.settings.strategy
            for trial in trials
            if trial.length == "full" and trial.status not in ("oom", _CHANGES_TRAINING)
        )
        excluded = {}
        for name, choice in self.choices.items():
            if keeps_micro_batch and choice.micro_batch != self._case.micro_batch:
                excluded[name] = "its micro-batch would change the training"
            elif rejections[choice.strategy] >= _MOST_REJECTIONS_OF_AN_ENGINE:
                excluded[name] = f"{choice.strategy} was rejected with other settings"
        return excluded

    def _outcomes(self) -> list[Outcome]:
        eligible = {candidate.name for candidate in self._eligible()}
        trials = [trial for trial in self._log.trials if trial.settings.name in eligible]
        return [_outcome(trial, self._capacity_bytes) for trial in trials]

    def _objection(self, choice: Choice, result: Result) -> tuple[str, str] | None:
        verification = result.verification
        if verification.loss_depends_on_split and choice.micro_batch != self._case.micro_batch:
            return _CHANGES_TRAINING, "its loss depends on the micro-batch"
        if verification.verdict != "verified":
            return "not verified", verification.reason or verification.verdict
        return None

    def _runner(self, choice: Choice, subfolder: str = "") -> CaseRunner:
        return CaseRunner(
            self._run,
            choice.applied_to(self._case),
            is_too_large=self._is_too_large,
            folder=self._run.journal.case_folder(self._case) / subfolder,
        )

    def _note(self, choice: Choice, length: str, began: float, **outcome: Any) -> Trial:
        trial = Trial(settings=choice, length=length, seconds=time.monotonic() - began, **outcome)
        self._run.nodes.restart_lost()  # first: a trial that the job's end cut short is not kept
        self._log.add(trial)
        return trial

    def _show(self, choice: Choice, progress: Progress) -> None:
        done, budget = self._timed_trials, self._run.options.trials
        parts = [f"trial {len(done) + 1} of at most {budget} ({choice.name})", str(progress.stage)]
        if done:
            seconds_left = (budget - len(done)) * fmean(trial.seconds for trial in done)
            parts.append(f"about {text.clock_time(seconds_left)} left")
        self._run.display.show(f"{self._case.id}: {', '.join(parts)}")

    def _as_auto(self, result: Result) -> Result:
        assert isinstance(result.case, Case)
        found = self._search(winner=Choice.of(result.case))
        return result.model_copy(update={"case": self._case, "search": found})

    def _search(self, winner: Choice | None = None) -> Search:
        tried = {trial.settings.name for trial in self._log.trials}
        return Search(
            candidates=len(self._candidates),
            too_large=len(self._candidates) - len(search.may_fit(self._candidates)),
            plain=Choice.plain(self._case),
            trials=tuple(self._log.trials),
            passed_over={name: why for name, why in self._excluded().items() if name in tried},
            winner=winner,
        )

    def _failure(self) -> SearchFailure:
        """A wrong result says more than a crash, and a crash more than a lack of memory."""
        failed = [trial for trial in self._log.trials if trial.status != "ok"]
        if not failed:
            reason = "no trial kept the micro-batch, as batch norm needs. Give more --trials"
            return SearchFailure("crashed", reason, self._search())
        first = min(failed, key=lambda trial: (trial.length != "full", trial.status == "oom"))
        status = first.status if first.status in get_args(FailureStatus) else "wrong"
        tried = text.count(len({trial.settings for trial in self._log.trials}), "setting")
        reason = f"it tried {tried}, and none won. {first.settings.name}: {first.reason}"
        return SearchFailure(cast(FailureStatus, status), reason, self._search())

    @property
    def _timed_trials(self) -> Sequence[Trial]:
        return [trial for trial in self._log.trials if trial.length != "full"]

    @cached_property
    def _candidates(self) -> list[Candidate]:
        self._run.display.show(f"{self._case.id}: planning {len(self.choices)} settings")
        return priors.candidates(self._run, self._case, list(self.choices.values()))

    @cached_property
    def _log(self) -> TrialLog:
        return TrialLog(self._run, self._case)

    @cached_property
    def _capacity_bytes(self) -> int:
        case = self._case
        placements = self._run.nodes.allocation.place(case.device, case.topology)
        return case.memory_limit or memory_per_device(placements)


def _outcome(trial: Trial, capacity_bytes: int) -> Outcome:
    name, is_long = trial.settings.name, trial.length != "short"
    if trial.samples_per_second is None:
        return Outcome(name, "oom" if trial.status == "oom" else "failed", is_long=is_long)
    memory_share = trial.peak_memory_bytes and trial.peak_memory_bytes / capacity_bytes
    return Outcome(name, "ok", trial.samples_per_second, memory_share, is_long)
