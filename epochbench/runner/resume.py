"""Decides whether stored results belong to this run."""

from collections.abc import Collection, Sequence
from pathlib import Path

from epochbench import files
from epochbench.errors import InputError
from epochbench.plan.case import Case
from epochbench.plan.script_case import AnyCase
from epochbench.results import fingerprint, inputs
from epochbench.results.fingerprint import Planned
from epochbench.results.result import Result
from epochbench.runner import libraries

_ADVICE = "Repeat the first command on the same kind of hardware, or save under a new name."


def require_same_cases(stored: Sequence[Result], selected: Collection[AnyCase]) -> None:
    ids = {case.id for case in selected}
    for result in stored:
        if result.case.id not in ids:
            raise InputError(
                f"--resume: the run has a result for {result.case.id}, but this command does "
                f"not select it. {_ADVICE}"
            )


def require_same_work(stored: Result, case: AnyCase, planned: Planned, *, repeats: int) -> None:
    then_and_now: dict[str, tuple[object, object]] = {
        "hardware": (stored.hardware, planned.hardware),
        "threads": (stored.case.threads, case.threads),
        "--repeats": (len(stored.runs), repeats),
        "work": (stored.work, planned.work),
        "workloads": (_remark(stored.case), _remark(case)),
        f"work, as {case.model.path.name} has changed": (stored.case.file_digest, case.file_digest),
    }
    for path, digest in stored.files.items():
        current_digest = files.digest(_current_path(path, stored.case, case))
        then_and_now[f"code, as {path.name} has changed"] = digest, current_digest
    for name, version in stored.libraries.items():
        then_and_now[f"versions of {name}"] = version, libraries.version(name)
    for what, (then, now) in then_and_now.items():
        if then != now:
            raise InputError(
                f"--resume: {case.id} was measured with different {what}: {then!r} then, and "
                f"{now!r} now. {_ADVICE}"
            )
    changed_input = inputs.first_changed(stored.inputs or {})
    if changed_input:
        raise InputError(
            f"--resume: {changed_input} has changed since {case.id} read it. Restore it, or save "
            "under a new name."
        )
    differences = fingerprint.differences(stored.fingerprint, planned.fingerprint)
    if differences:
        raise InputError(
            f"--resume: {case.id} was measured with other work: {differences}. {_ADVICE}"
        )


def _current_path(path: Path, stored: AnyCase, current: AnyCase) -> Path:
    """Where a stored case's file is now, if it moved with the model's or the strategy's file."""
    moves = (stored.model.path, current.model.path), (stored.strategy.path, current.strategy.path)
    new_paths = dict(moves)
    if path in new_paths:
        return new_paths[path]
    for old, new in moves:
        if path.is_relative_to(old.parent):
            return new.parent / path.relative_to(old.parent)
    return path


def _remark(case: AnyCase) -> str | None:
    return case.recipe.remark if isinstance(case, Case) else None
