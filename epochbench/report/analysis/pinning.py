"""`epochbench pin`: writes a run's figures into the expectations, and keeps all else there."""

import glob
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import tomlkit

from epochbench import files
from epochbench.errors import InputError
from epochbench.expectations import limits_file
from epochbench.results.case_record import CaseRecord
from epochbench.results.check_result import CheckResult
from epochbench.results.storage.saved import SavedRun

_LOSS_SLACK = 0.02


def select(run: SavedRun, *, allow_disturbed: bool) -> tuple[SavedRun, dict[str, str]]:
    """The part of a run that is fit to pin, and by id why each other case is not."""
    cases: list[CaseRecord | CheckResult] = [*run.records, *run.checks]
    reasons = {case.id: _why_unfit(case, allow_disturbed) for case in cases}
    # If all of a kind failed, it was an earlier pin that failed them, and this one replaces it.
    passed_kinds = {check.kind for check in run.checks if check.status == "passed"}
    for check in run.checks:
        if check.status == "failed" and check.kind in passed_kinds:
            reasons[check.id] = reasons[check.id] or "it failed where its peers passed"
    records = []
    for record in run.records:
        if reasons[record.id]:
            continue
        # A baseline that was slowed, or is in doubt, makes a speedup that no good run may reach.
        if reasons.get(record.baseline or ""):
            record = record.model_copy(update={"speedup": None})
        records.append(record)
    checks = [check for check in run.checks if not reasons[check.id]]
    # A training case that a whole run skipped cannot run on that hardware, and needs no pin.
    skipped = {record.id for record in run.records if record.status == "skipped"}
    cannot_run = skipped if run.is_complete else set()
    left_out = {name: why for name, why in reasons.items() if why and name not in cannot_run}
    return replace(run, records=records, checks=checks), left_out


def disturbed(run: SavedRun) -> list[str]:
    cases: list[CaseRecord | CheckResult] = [*run.records, *run.checks]
    return [case.id for case in cases if case.disturbed]


def _why_unfit(case: CaseRecord | CheckResult, allow_disturbed: bool) -> str | None:
    if not case.rounds:
        return f"it has no time ({case.status}: {case.reason})"
    if isinstance(case, CaseRecord) and case.imported:
        return "it was imported, and not measured here"
    if isinstance(case, CaseRecord) and case.verification == "not verified":
        return f"it is {case.caveat}"
    if case.disturbed and not allow_disturbed:
        return "other load disturbed it. Pin a quiet run, or insist with --allow-disturbed"
    return None


def pin(run: SavedRun, path: Path, margin: float) -> int:
    """Pins all of what `select` has kept. Returns the number of entries that it wrote."""
    entries = [_entry(record, margin) for record in run.records]
    entries += _entries_for_checks(run, margin)
    if not entries:
        raise InputError(
            f"{run.path} has no case that was measured here, verified and undisturbed, so nothing "
            "to pin."
        )
    document = tomlkit.document()
    if path.exists():
        limits_file.load(path)  # never write over a file that we cannot read
        document = tomlkit.parse(limits_file.read(path))
    name = next((key for key in document if key.lower() == "expect"), "expect")
    tables: Any = document.setdefault(name, tomlkit.aot())
    if not isinstance(tables, tomlkit.items.AoT):
        raise InputError(f"{path}: begin each entry with [[expect]], so that more can be added.")

    identity = ("hardware", "case", "work")
    earlier = {tuple(map(table.get, identity)): table for table in tables if "pinned" in table}
    for entry in entries:
        table = earlier.get(tuple(map(entry.get, identity)))
        if table is None:
            tables.append(tomlkit.item(entry))
        else:
            table.update(entry)
            for outdated in ({"min_speedup", "fingerprint"} & table.keys()) - entry.keys():
                del table[outdated]

    content = tomlkit.dumps(document).encode()
    if len(content) > limits_file.LARGEST_MIB * files.MIB:
        raise InputError(f"{path} would pass its limit of {limits_file.LARGEST_MIB} MiB.")
    files.write_atomically(path.resolve(), content)
    return len(entries)


def _entry(record: CaseRecord, margin: float) -> dict[str, Any]:
    assert record.epoch_seconds
    bounds = {"max_epoch_seconds": record.epoch_seconds * (1 + margin)}
    if record.speedup and record.strategy != "single" and not record.oversubscribed:
        bounds["min_speedup"] = record.speedup / (1 + margin) ** 2  # two times, each with its noise
    loss = record.final_loss
    if loss is not None:
        bounds["max_final_loss"] = loss + max(margin * abs(loss), _LOSS_SLACK)
    where = {"hardware": record.hardware, "case": glob.escape(record.id), "work": record.work}
    if record.fingerprint:
        where["fingerprint"] = str(record.fingerprint)
    return {**where, "pinned": record.run, **_rounded(bounds)}


def _entries_for_checks(run: SavedRun, margin: float) -> Iterator[dict[str, Any]]:
    """One entry for all devices or links of a kind, from their median, whatever their hosts."""
    groups: dict[tuple[str, str | None, str | None], list[CheckResult]] = {}
    for check in run.checks:
        groups.setdefault((check.kind, check.hardware, check.work), []).append(check)
    for (kind, hardware, work), checks in groups.items():
        typical = median(check.step_seconds or check.bus_gb_per_second or 0 for check in checks)
        if kind == "device":
            bounds = {"max_step_seconds": typical * (1 + margin)}
        elif checks[0].is_storage:
            writes = median(check.write_gb_per_second or 0 for check in checks)
            reads = median(check.read_gb_per_second or 0 for check in checks)
            bounds = {
                "min_write_gb_per_second": writes / (1 + margin),
                "min_read_gb_per_second": reads / (1 + margin),
            }
        else:
            bounds = {"min_gb_per_second": typical / (1 + margin)}
        where = {"hardware": hardware, "case": f"{kind}-*", "work": work}
        yield {**where, "pinned": run.name, **_rounded(bounds)}


def _rounded(bounds: dict[str, float]) -> dict[str, float]:
    return {name: float(f"{value:.4g}") for name, value in bounds.items()}
