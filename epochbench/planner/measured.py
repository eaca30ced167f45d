"""Scales estimates to the times in a saved run."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from epochbench import locations, tasks
from epochbench.errors import InputError
from epochbench.plan import cards, matrix, speed
from epochbench.plan.case import Case
from epochbench.plan.source import find_strategy, names_in
from epochbench.planner.local import Planner, Row
from epochbench.planner.plans import Rate, published_rate
from epochbench.results.case_record import CaseRecord

# The settings that change a step's time, as a saved case has them. The most telling is first.
_SETTINGS = (
    "precision", "lora", "seq_len", "preset", "padded", "activation_checkpointing", "batch",
    "batch_mode", "grad_accum",
)  # fmt: skip


class _Anchor(NamedTuple):
    record: CaseRecord
    speedup: float  # its measured rate over its estimated one


class Measured:
    def __init__(self, records: Sequence[CaseRecord], planner: Planner, given: matrix.Given):
        self._planner = planner
        self._given = given
        self._strategies = {name: find_strategy(name) for name in names_in(locations.STRATEGIES)}
        self._strategies |= {source.name: source for source in given.get("strategy", ())}
        self._records = [
            record
            for record in records
            if record.samples_per_second and not record.caveat
            if record.strategy in self._strategies
        ]
        self._anchors: dict[int, _Anchor | None] = {}

    def rate(self, row: Row, estimate: tasks.Estimate) -> Rate:
        case, hardware = row.case, row.target.hardware
        alike = [
            record
            for record in self._records
            if record.model == case.model.name and _is_on(record, case, hardware)
        ]
        nearest_first = sorted(alike, key=lambda record: _distance(record, case))
        anchor = next(filter(None, (self._anchor(record, case) for record in nearest_first)), None)
        if not anchor:
            raise InputError(
                f"the saved runs have no verified time of {case.model.name} on {hardware}. Name "
                "a run that has, or none."
            )
        record = anchor.record
        published = published_rate(case, estimate, hardware)
        interval = published.interval if published else speed.WIDE_INTERVAL
        if not any(_distance(record, case)) and len(record.times) > 1:
            mean_seconds = fmean(record.times)
            interval = mean_seconds / max(record.times), mean_seconds / min(record.times)
        samples_per_second = anchor.speedup * case.global_batch / estimate.step_seconds
        method = f"arithmetic, scaled to the nearest case that the run {record.run} measured"
        return Rate(samples_per_second, interval, method, is_from_saved_run=True)

    def _anchor(self, record: CaseRecord, like: Case) -> _Anchor | None:
        """None if the saved case has no estimate."""
        if id(record) not in self._anchors:
            saved = {name: getattr(record, name) for name in _SETTINGS}
            given = {name: value for name, value in self._given.items() if name not in _SETTINGS}
            given |= {name: value for name, value in saved.items() if value is not None}
            given |= {"model": [like.model], "topology": [record.topology]}
            given |= {"strategy": [self._strategies[record.strategy]], "batch": [record.batch]}
            if not record.batch:  # an imported table need not give it
                del given["batch"]
            row, *_ = self._planner.rows(self._planner.cases(given))
            self._anchors[id(record)] = None
            if row.estimate and record.samples_per_second:
                estimated = row.case.global_batch / row.estimate.step_seconds
                self._anchors[id(record)] = _Anchor(record, record.samples_per_second / estimated)
        return self._anchors[id(record)]


def _is_on(record: CaseRecord, case: Case, hardware: str) -> bool:
    saved = record.hardware or ""
    card = cards.named(hardware)
    if card or cards.named(saved):
        return cards.named(saved) is card
    if hardware == cards.UNNAMED:
        return record.device == case.device
    return saved == hardware or saved.startswith(f"{hardware}, ")  # a CPU's has its threads


def _distance(record: CaseRecord, case: Case) -> tuple[float, ...]:
    """All zeros for the same case."""
    precision, *others = (getattr(record, name) != getattr(case, name) for name in _SETTINGS)
    return (
        precision,
        (record.topology.nodes > 1) != (case.topology.nodes > 1),
        record.strategy != case.strategy.name,
        abs(math.log(record.topology.devices / case.topology.devices)),
        record.topology != case.topology,
        *others,
    )
