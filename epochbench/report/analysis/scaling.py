"""Sets saved cases against their baselines."""

import itertools
from collections import ChainMap, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from epochbench.plan.case import BASELINE_STRATEGY
from epochbench.results import fingerprint, inputs
from epochbench.results.case_record import CaseRecord
from epochbench.results.fingerprint import Fingerprint
from epochbench.results.speedup import efficiency, speedup, speedup_interval
from epochbench.results.storage.saved import SavedRun

BaselineKind = Literal["one-device", "smallest"]
_Key = tuple[str, str, str, Fingerprint | None]

UNRANKED = "unverified", "approximate"  # marks

# Scaling flattens where the added devices give less than this share of what they could.
WORTHWHILE_GAIN = 0.25

_RATIOS = "speedup", "efficiency"
_SUPERLINEAR = 1.02  # a margin, so that rounding and a little noise do not earn the mark


@dataclass(eq=False)
class Cell:
    """A record in a table. In a report, its speedup is against the report's own baseline."""

    record: CaseRecord
    run: SavedRun | None = None
    seeds: Sequence[CaseRecord] = ()  # the pooled records, if `record` is a mean over seeds
    baseline: "Cell | None" = None
    superlinear: bool = False
    hardware_speedup: float | None = None

    @cached_property
    def strategy(self) -> str:
        return " ".join([self.record.strategy, *self.record.labels("engine")])

    @cached_property
    def name(self) -> str:
        return f"{self.strategy} at {self.record.topology}"

    @property
    def devices(self) -> int:
        return self.record.topology.devices

    @property
    def serial_fraction(self) -> float | None:
        """Karp and Flatt's: (1 / speedup - 1 / n) / (1 - 1 / n), for n times the devices.

        It holds only where more devices share the same work.
        """
        ratio = self.record.speedup
        n = self.devices / (self.baseline or self).devices
        if not ratio or n <= 1 or self.record.batch_mode == "per-device":
            return None
        return (1 / ratio - 1 / n) / (1 - 1 / n)

    @property
    def marks(self) -> list[str]:
        record = self.record
        marks = {
            "superlinear": self.superlinear,
            "oversubscribed": record.oversubscribed,
            "disturbed": record.disturbed,
            "unverified": record.verification == "not verified",
            "approximate": record.verification == "approximate",
            "imported": record.imported is not None,
            "failed": record.status == "failed",
        }
        return [mark for mark, applies in marks.items() if applies]


@dataclass
class Section:
    """One piece of work, run by one method, on one kind of hardware."""

    work: str
    method: str
    hardware: str
    fingerprint: Fingerprint | None
    baseline_strategy: str | None = BASELINE_STRATEGY  # None: each strategy is its own
    every_cell: list[Cell] = field(default_factory=list)  # of all runs, oldest first
    cells: list[Cell] = field(default_factory=list)  # the latest for each strategy and topology

    @property
    def record(self) -> CaseRecord:
        """Any cell's record, for the settings that all cells share."""
        return (self.valid or self.cells)[-1].record

    @property
    def described_work(self) -> str:
        """The benchmark group's name, without a preset that the model does not have."""
        record = self.record
        work = f"{self.work} {self.method}".strip()
        unused = f"{record.model} {record.preset} "
        return work if record.follows_preset else work.replace(unused, f"{record.model} ", 1)

    @property
    def other_inputs(self) -> str:
        """Such as "with config.json as in 0002_large", if an earlier run read another."""
        return self.work.removeprefix(self.record.work or self.work).removeprefix(", ")

    @property
    def valid(self) -> list[Cell]:
        return [cell for cell in self.cells if _is_valid(cell.record)]

    @property
    def ranked(self) -> list[Cell]:
        return [cell for cell in self.valid if not cell.record.caveat]


class _InputVariants:
    """Keeps apart the runs of a script that read another config, or other data."""

    def __init__(self) -> None:
        self._known: defaultdict[str, dict[str, inputs.Inputs]] = defaultdict(dict)

    def work_of(self, record: CaseRecord, run: SavedRun) -> str | None:
        if not (record.work and any(case.inputs for case in run.records)):
            return record.work
        same_work = [case for case in run.records if case.work == record.work]
        run_inputs = dict(ChainMap(*(case.inputs for case in same_work if case.inputs)))
        variants = self._known[record.work]
        differing_files = {
            work: inputs.other_data(variant_inputs, run_inputs)
            for work, variant_inputs in variants.items()
        }
        work = next((work for work, names in differing_files.items() if not names), record.work)
        if differing_files.get(work):
            work = f"{work}, with {differing_files[work][0]} as in {run.path.stem}"
        variants[work] = {**variants.get(work, {}), **run_inputs}
        return work


def sections(runs: Sequence[SavedRun], kind: BaselineKind | None) -> list[Section]:
    by_key: dict[_Key, Section] = {}
    cells_by_run: defaultdict[tuple[_Key, int], list[Cell]] = defaultdict(list)
    # A case with no fingerprint goes with the first that has one for its work.
    with_fingerprint = [record for run in runs for record in run.records if record.fingerprint]
    fingerprints = {record.work: record.fingerprint for record in reversed(with_fingerprint)}
    variants = _InputVariants()
    for number, run in enumerate(runs):
        for record in run.records:
            work = variants.work_of(record, run) or f"{record.model}, not measured"
            hardware = record.hardware or record.device or "?"
            work_fingerprint = record.fingerprint or fingerprints.get(record.work)
            key = work, _method(record), hardware, work_fingerprint
            cell = Cell(record, run)
            by_key.setdefault(key, Section(*key)).every_cell.append(cell)
            cells_by_run[key, number].append(cell)

    for section in by_key.values():
        section.cells = _latest(section.every_cell)
        section.baseline_strategy = _baseline_strategy(section, kind)
    section_baselines = {key: _baselines(section.cells) for key, section in by_key.items()}
    for (key, _), cells in cells_by_run.items():
        run_baselines = _baselines(cells)
        for cell in cells:
            strategy = by_key[key].baseline_strategy or cell.strategy
            baseline = _better_baseline(
                run_baselines.get(strategy), section_baselines[key].get(strategy)
            )
            _scale(cell, baseline)
    for section in by_key.values():
        _mark_superlinear_steps(section.valid)
    return list(by_key.values())


def _better_baseline(of_run: Cell | None, of_section: Cell | None) -> Cell | None:
    """At one topology, the same run's baseline is better: it saw the machine on the same day."""
    if of_run and of_section and of_run.record.topology == of_section.record.topology:
        return of_run
    return of_section or of_run


def baseline_in_place_of_single(cells: Sequence[Cell]) -> Cell | None:
    """The case that a run measured against, as its model did not fit one device."""
    for cell in cells:
        is_own_baseline = cell.record.baseline == cell.record.id
        if is_own_baseline and not cell.record.imported and cell.strategy != BASELINE_STRATEGY:
            return cell
    return None


def _baseline_strategy(section: Section, kind: BaselineKind | None) -> str | None:
    if kind:
        return BASELINE_STRATEGY if kind == "one-device" else None
    if any(cell.strategy == BASELINE_STRATEGY for cell in section.valid):
        return BASELINE_STRATEGY
    smallest = baseline_in_place_of_single(section.valid)
    return smallest.strategy if smallest else None


def of_new_cells(like: Section, method: str, cells: Sequence[Cell]) -> Section:
    """A section of cells that were never saved as such, each set against its baseline."""
    section = replace(like, method=method, every_cell=[], cells=_latest(cells))
    baselines = _baselines(cells)
    for cell in cells:
        _scale(cell, baselines.get(section.baseline_strategy or cell.strategy))
    _mark_superlinear_steps(section.valid)
    return section


def differences(first: CaseRecord, second: CaseRecord) -> str:
    """The settings in which the work of two cases differs."""
    if bool(first.imported) != bool(second.imported):
        return "one is imported, so its data and recipe are not known"
    second_settings = _described_settings(second)
    differing = [
        f"{name} is {value} against {second_settings.get(name)}"
        for name, value in _described_settings(first).items()
        if value != second_settings.get(name)
    ]
    # A preset or a data set may bring a network of its own, which needs no second mention.
    return "; ".join(differing) or fingerprint.differences(first.fingerprint, second.fingerprint)


def _described_settings(record: CaseRecord) -> dict[str, object]:
    settings: dict[str, object] = (
        {"script": record.script} if record.script else {"data": record.data}
    )
    for name, value in record.work_settings.items():
        if name != "steps":  # the samples of an epoch show that difference
            settings[name.replace("_", " ")] = value
    settings["samples an epoch"] = record.samples_offered
    settings["method"] = _method(record) or "plain"
    return settings


def _method(record: CaseRecord) -> str:
    return " ".join(record.phrases("method").values())


def _is_dataparallel_across_nodes(record: CaseRecord) -> bool:
    return record.strategy == "dataparallel" and record.topology.nodes > 1


def _is_valid(record: CaseRecord) -> bool:
    return bool(record.rounds) and not _is_dataparallel_across_nodes(record)


def _latest(cells: Sequence[Cell]) -> list[Cell]:
    latest: dict[str, Cell] = {}
    for cell in cells:
        if cell.name not in latest or cell.record.status != "skipped":
            latest[cell.name] = cell
    return sorted(latest.values(), key=_size)


def _size(cell: Cell) -> tuple[int, int]:
    return cell.devices, cell.record.topology.nodes


def _baselines(cells: Sequence[Cell]) -> dict[str, Cell]:
    """Each strategy's smallest run."""
    largest_first = sorted(cells, key=_size, reverse=True)
    return {cell.strategy: cell for cell in largest_first if _is_valid(cell.record)}


def _scale(cell: Cell, baseline: Cell | None) -> None:
    """Replaces the ratios that were saved, since the report may have another baseline."""
    record = cell.record
    update: dict[str, object] = dict.fromkeys(["baseline", "speedup_interval", *_RATIOS])
    reasons = {name: why for name, why in record.null_reasons.items() if name not in _RATIOS}
    if record.rounds and _is_dataparallel_across_nodes(record):
        why = "DataParallel cannot span nodes, so this was not one training run"
        reasons |= dict.fromkeys(_RATIOS, why)
    elif record.rounds and baseline is None:
        why = "there is no one-device run of this work on this hardware"
        reasons |= dict.fromkeys(_RATIOS, why)
    elif record.rounds and baseline:
        ratio = speedup(record, baseline.record)
        share = efficiency(ratio, cell.devices, baseline.devices)
        update |= {"baseline": baseline.record.id, "speedup": ratio, "efficiency": share}
        if min(record.repeats, baseline.record.repeats) > 1 and cell is not baseline:
            update["speedup_interval"] = speedup_interval(record, baseline.record)
        cell.baseline = baseline
        cell.superlinear = cell.devices > baseline.devices and share > _SUPERLINEAR
    cell.record = record.model_copy(update={**update, "null_reasons": reasons})


def best_at_each_size(cells: Sequence[Cell]) -> dict[str, list[Cell]]:
    """For each strategy, its fastest topology at each number of devices, smallest first."""
    best: dict[str, dict[int, Cell]] = {cell.strategy: {} for cell in cells}
    for cell in sorted(cells, key=lambda cell: (cell.devices, -(cell.record.epoch_seconds or 0))):
        best[cell.strategy][cell.devices] = cell
    return {strategy: list(sizes.values()) for strategy, sizes in best.items()}


def _mark_superlinear_steps(cells: Sequence[Cell]) -> None:
    for ladder in best_at_each_size(cells).values():
        for smaller, larger in itertools.pairwise(ladder):
            ratio = speedup(larger.record, smaller.record)
            if efficiency(ratio, larger.devices, smaller.devices) > _SUPERLINEAR:
                larger.superlinear = True
