"""Pools the cases that differ only in their seed."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, harmonic_mean
from typing import Any

from epochbench.report.analysis import scaling
from epochbench.report.analysis.scaling import Cell, Section
from epochbench.results.case_record import CaseRecord
from epochbench.results.metrics import METRICS


def pooled(sections: Sequence[Section]) -> list[Section]:
    alike: defaultdict[tuple[object, ...], list[Section]] = defaultdict(list)
    for section in sections:
        alike[section.work, _method(section), section.hardware, section.fingerprint].append(section)
    return [found[0] if len(found) == 1 else _section(found) for found in alike.values()]


def _method(section: Section) -> str:
    phrases = section.record.phrases("method")
    return " ".join(phrase for name, phrase in phrases.items() if name != "seed")


def _section(seeds: Sequence[Section]) -> Section:
    cases: defaultdict[str, list[Cell]] = defaultdict(list)
    for section in sorted(seeds, key=lambda section: section.record.seed):
        for cell in section.cells:
            cases[cell.name].append(cell)
    like = min(seeds, key=lambda section: not section.baseline_strategy)
    found = scaling.of_new_cells(like, _method(like), list(map(_cell, cases.values())))
    found.every_cell = [cell for section in seeds for cell in section.every_cell]
    return found


def _cell(cells: Sequence[Cell]) -> Cell:
    records = [cell.record for cell in cells]
    if not (timed := [record for record in records if record.rounds]):
        return Cell(records[0], cells[0].run)
    remarks = [remark for record in timed for remark in record.remarks]
    remarks += [f"seed {r.seed} is {r.status}: {r.reason}" for r in records if r.reason]
    pool = {"seed": 0, "reason": None, "remarks": tuple(dict.fromkeys(remarks))}
    means = _means(timed) if len(timed) > 1 else {}
    # What is not pooled, such as the printed loop, is the lowest seed's and never the luckiest's.
    record = timed[0].model_copy(update=pool | means | _verdict(records))
    vars(record).pop("spread", None)  # a copy keeps what was cached
    return Cell(record, cells[0].run, timed if means else ())


def _means(records: Sequence[CaseRecord]) -> dict[str, Any]:
    found: dict[str, Any] = {"repeat_epoch_seconds": [record.epoch_seconds for record in records]}
    for name, metric in METRICS.items():
        values = [getattr(record, name) for record in records]
        if all(isinstance(value, float) for value in values):
            is_rate = metric.unit.endswith("/s") or name == "mfu"  # to agree with the mean time
            found[name] = harmonic_mean(values) if is_rate else fmean(values)
        elif None in values:
            found[name] = None
        elif metric.unit == "bytes" and metric.better:
            found[name] = (max if metric.better == "lower" else min)(values)
    if all(evaluations := [record.evaluation or {} for record in records]):
        found["evaluation"] = {n: _mean([e.get(n) for e in evaluations]) for n in evaluations[0]}
    if all(curves := [record.epoch_losses or [] for record in records]):
        found["epoch_losses"] = list(map(_mean, zip(*curves, strict=False)))
    return found | {"projected_total_interval": None, "verification_reason": None}


def _mean(values: Sequence[float | None]) -> float | None:
    return None if None in values else fmean(value or 0 for value in values)


def _verdict(records: Sequence[CaseRecord]) -> dict[str, Any]:
    """One seed's doubt is the pool's."""
    found: dict[str, Any] = {
        mark: any(getattr(record, mark) for record in records)
        for mark in ("disturbed", "oversubscribed")
    }
    for record in records:
        if record.status == "failed":
            found["status"] = "failed"
        if record.status == "wrong" or record.verification == "not verified":
            why = record.verification_reason or "it is wrong"
            found["verification"] = "not verified"
            found["verification_reason"] = f"with seed {record.seed}, {why}"
    return found
