"""Decides whether stored results belong to this run."""

from collections.abc import Collection, Sequence
from pathlib import Path

from epochbench import files
from epochbench.errors import InputError
from epochbench.plan.case import Case
from epochbench.results import fingerprint, inputs
from epochbench.results.fingerprint import Planned
from epochbench.results.result import Result
from epochbench.runner import libraries

_ADVICE = "Repeat the first command on the same kind of hardware, or save under a new name."


def require_same_cases(stored: Sequence[Result], selected: Collection[Case]) -> None:
    ids = {case.id for case in selected}
    for result in stored:
        if result.case.id not in ids:
            raise InputError(
                f"--resume: the run has a result for {result.case.id}, but this command does "
                f"not select it. {_ADVICE}"
            )


def require_same_work(stored: Result, case: Case, planned: Planned, *, repeats: int) -> None:
    then_and_now: dict[str, tuple[object, object]] = {
        "hardware": (stored.hardware, planned.hardware),
        "threads": (stored.case.threads, case.threads),
        "--repeats": (len(stored.runs), repeats),
        "work": (stored.work, planned.work),
        "workloads": (stored.case.recipe.remark, case.recipe.remark),
        f"work, as {case.model.path.name} has changed": (
            stored.case.recipe.file_digest,
            case.recipe.file_digest,
        ),
    }
    for path, digest in stored.files.items():
        today = files.digest(_moved(path, stored.case, case))
        then_and_now[f"code, as {path.name} has changed"] = digest, today
    for name, version in stored.libraries.items():
        then_and_now[f"versions of {name}"] = version, libraries.version(name)
    for what, (then, now) in then_and_now.items():
        if then != now:
            raise InputError(
                f"--resume: {case.id} was measured with different {what}: {then!r} then, and "
                f"{now!r} now. {_ADVICE}"
            )
    if changed := inputs.first_changed(stored.inputs or {}):
        raise InputError(
            f"--resume: {changed} has changed since {case.id} read it. Restore it, or save under "
            "a new name."
        )
    if differing := fingerprint.differences(stored.fingerprint, planned.fingerprint):
        raise InputError(
            f"--resume: {case.id} was measured with other work: {differing}. {_ADVICE}"
        )


def _moved(path: Path, then: Case, now: Case) -> Path:
    """Where a file is today, if it went along with the model's or the strategy's."""
    pairs = (then.model.path, now.model.path), (then.strategy.path, now.strategy.path)
    if found := dict(pairs).get(path):
        return found
    for old, new in pairs:
        if path.is_relative_to(old.parent):
            return new.parent / path.relative_to(old.parent)
    return path
