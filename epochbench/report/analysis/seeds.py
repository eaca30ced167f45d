"""Pools the cases that differ only in their seed."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, harmonic_mean
from typing import Any

from epochbench.report.analysis import scaling
from epochbench.report.analysis.scaling import Cell, Section
from epochbench.results.case_record import CaseRecord
from epochbench.results.metrics import METRICS
from epochbench.results.split import StepSplit


def pooled(sections: Sequence[Section]) -> list[Section]:
    groups: defaultdict[tuple[object, ...], list[Section]] = defaultdict(list)
    for section in sections:
        key = section.work, _method(section), section.hardware, section.fingerprint
        groups[key].append(section)
    return [group[0] if len(group) == 1 else _section(group) for group in groups.values()]


def _method(section: Section) -> str:
    phrases = section.record.phrases("method")
    return " ".join(phrase for name, phrase in phrases.items() if name != "seed")


def _section(seeds: Sequence[Section]) -> Section:
    cases: defaultdict[str, list[Cell]] = defaultdict(list)
    for section in sorted(seeds, key=lambda section: section.record.seed):
        for cell in section.cells:
            cases[cell.name].append(cell)
    like = min(seeds, key=lambda section: not section.baseline_strategy)
    pool = scaling.of_new_cells(like, _method(like), list(map(_cell, cases.values())))
    pool.every_cell = [cell for section in seeds for cell in section.every_cell]
    return pool


def _cell(cells: Sequence[Cell]) -> Cell:
    records = [cell.record for cell in cells]
    timed = [record for record in records if record.rounds]
    if not timed:
        return Cell(records[0], cells[0].run)
    remarks = [remark for record in timed for remark in record.remarks]
    for record in records:
        if record.reason:
            remarks.append(f"seed {record.seed} is {record.status}: {record.reason}")
    pool = {"seed": 0, "reason": None, "remarks": tuple(dict.fromkeys(remarks))}
    means = _means(timed) if len(timed) > 1 else {}
    # What is not pooled, such as the printed loop, is the lowest seed's and never the luckiest's.
    record = timed[0].model_copy(update=pool | means | _verdict(records))
    vars(record).pop("spread", None)  # a copy keeps what was cached
    return Cell(record, cells[0].run, timed if means else ())


def _means(records: Sequence[CaseRecord]) -> dict[str, Any]:
    fields: dict[str, Any] = {"repeat_epoch_seconds": [record.epoch_seconds for record in records]}
    for name, metric in METRICS.items():
        values = [getattr(record, name) for record in records]
        if all(isinstance(value, float) for value in values):
            is_rate = metric.unit.endswith("/s") or name == "mfu"  # to agree with the mean time
            fields[name] = harmonic_mean(values) if is_rate else fmean(values)
        elif None in values:
            fields[name] = None
        elif metric.unit == "bytes" and metric.better:
            fields[name] = (max if metric.better == "lower" else min)(values)
    evaluations = [record.evaluation or {} for record in records]
    if all(evaluations):
        fields["evaluation"] = {
            name: _mean([evaluation.get(name) for evaluation in evaluations])
            for name in evaluations[0]
        }
    splits = [record.step_split or () for record in records]
    if all(splits):
        fields["step_split"] = tuple(map(StepSplit.mean, zip(*splits, strict=True)))
    curves = [record.epoch_losses or [] for record in records]
    if all(curves):
        fields["epoch_losses"] = list(map(_mean, zip(*curves, strict=False)))
    return fields | {"projected_total_interval": None, "verification_reason": None}


def _mean(values: Sequence[float | None]) -> float | None:
    return None if None in values else fmean(value or 0 for value in values)


def _verdict(records: Sequence[CaseRecord]) -> dict[str, Any]:
    """A doubt about any one seed applies to the pooled case."""
    fields: dict[str, Any] = {
        mark: any(getattr(record, mark) for record in records)
        for mark in ("disturbed", "oversubscribed")
    }
    for record in records:
        if record.status == "failed":
            fields["status"] = "failed"
        if record.status == "wrong" or record.verification == "not verified":
            why = record.verification_reason or "it is wrong"
            fields["verification"] = "not verified"
            fields["verification_reason"] = f"with seed {record.seed}, {why}"
    return fields
