"""A search's trials, each written to the run's folder as it ends, ready for --resume."""

from epochbench import files, text
from epochbench.plan.allocation import hardware_name
from epochbench.plan.case import Case
from epochbench.record import Record
from epochbench.results.search import Trial
from epochbench.results.storage import journal
from epochbench.runner import libraries
from epochbench.runner.context import RunContext


class _Stored(Record):
    conditions: dict[str, str | None]
    trials: tuple[Trial, ...]


class TrialLog:
    def __init__(self, run: RunContext, case: Case) -> None:
        self.trials: list[Trial] = []
        self._path = run.journal.case_folder(case) / "trials.json"
        self._conditions = _conditions(run, case)
        if not self._path.exists():
            return
        stored = journal.read(self._path, _Stored)
        changed = [
            name for name, value in self._conditions.items() if stored.conditions.get(name) != value
        ]
        if changed:
            run.display.say(f"{case.id}: the search starts again, as its {changed[0]} has changed.")
            return
        self.trials = list(stored.trials)
        run.display.say(f"{case.id}: resuming after {text.count(len(self.trials), 'trial')}.")

    def add(self, trial: Trial) -> None:
        self.trials.append(trial)
        stored = _Stored(conditions=self._conditions, trials=tuple(self.trials))
        files.write_atomically(self._path, stored.model_dump_json(indent=2).encode())


def _conditions(run: RunContext, case: Case) -> dict[str, str | None]:
    data = run.data_for(case)
    placements = run.nodes.allocation.place(case.device, case.topology)
    return {
        "work": case.work(data.id, data.samples),
        "hardware": hardware_name(placements, case.threads),
        "model's file": case.file_digest,
        "workload": str(run.fingerprint_of(case)),
        **{f"version of {name}": libraries.version(name) for name in ("torch", "deepspeed")},
    }
