"""Sets saved cases against their baselines, and machines against each other."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from epochbench.analysis.saved import Row, SavedRun
from epochbench.errors import InputError, unknown
from epochbench.files import MIB
from epochbench.plan.case import BASELINE_STRATEGY
from epochbench.results.spread import ratio_interval

BaselineKind = Literal["one-device", "smallest"]

_SUPERLINEAR = 1.02  # a margin, so that rounding and a little noise do not earn the mark


@dataclass(eq=False)
class Cell:
    row: Row
    strategy: str  # with a mark for each DeepSpeed configuration
    baseline: Row | None = None
    speedup: float | None = None
    interval: tuple[float, float] | None = None
    efficiency: float | None = None
    no_speedup: str | None = None
    superlinear: bool = False
    hardware_speedup: float | None = None

    @cached_property
    def name(self) -> str:
        return f"{self.strategy} at {self.row.topology}"

    @property
    def devices(self) -> int:
        return self.row.topology.devices

    @property
    def marks(self) -> list[str]:
        info = self.row.info
        marks = {
            "superlinear": self.superlinear,
            "oversubscribed": info.oversubscribed,
            "disturbed": info.disturbed,
            "unverified": info.verification == "not verified",
            "imported": info.imported is not None,
            "failed": info.status == "failed",
        }
        return [mark for mark, applies in marks.items() if applies]


@dataclass
class Section:
    """One piece of work, run in one way, on one kind of hardware."""

    work: str
    way: str
    hardware: str
    baseline_kind: BaselineKind = "one-device"
    every_cell: list[Cell] = field(default_factory=list)  # of all runs, oldest first
    cells: list[Cell] = field(default_factory=list)  # the latest for each strategy and topology

    @property
    def valid(self) -> list[Cell]:
        return [cell for cell in self.cells if _is_valid(cell.row)]


@dataclass(frozen=True)
class Race:
    """One case on several kinds of hardware."""

    work: str
    case: str
    reference: Cell
    cells: Sequence[Cell]


def sections(runs: Sequence[SavedRun], kind: BaselineKind | None) -> list[Section]:
    found: dict[tuple[str, str, str], Section] = {}
    by_run: defaultdict[tuple[tuple[str, str, str], int], list[Cell]] = defaultdict(list)
    for number, run in enumerate(runs):
        for row in run.rows:
            info = row.info
            key = (
                row.work or f"{info.model}, not measured",
                _way(row),
                info.hardware or info.device or "?",
            )
            config = re.search(r"-(config\w{6})$", row.id) if info.deepspeed_config else None
            cell = Cell(row, info.strategy + (f" {config[1]}" if config else ""))
            found.setdefault(key, Section(*key)).every_cell.append(cell)
            by_run[key, number].append(cell)

    for section in found.values():
        section.cells = _latest(section.every_cell)
        has_single = any(cell.strategy == BASELINE_STRATEGY for cell in section.valid)
        section.baseline_kind = kind or ("one-device" if has_single else "smallest")
    shared = {key: _baselines(section.cells) for key, section in found.items()}
    for (key, _), cells in by_run.items():
        # A baseline from the same run saw the same machine on the same day.
        own, is_one_device = _baselines(cells), found[key].baseline_kind == "one-device"
        for cell in cells:
            name = BASELINE_STRATEGY if is_one_device else cell.strategy
            near, far = own.get(name), shared[key].get(name)
            _scale(cell, near if near and far and near.topology == far.topology else far or near)
    for section in found.values():
        _mark_superlinear_steps(section.valid)
    return list(found.values())


def speedup(row: Row, over: Row) -> float:
    """Of samples per second. An imported table gives no samples, and its epochs are all alike."""
    assert row.epoch_seconds
    assert over.epoch_seconds
    return over.epoch_seconds / row.epoch_seconds * _sample_ratio(row, over)


def speedup_interval(row: Row, over: Row) -> tuple[float, float] | None:
    return ratio_interval(over.spread, row.spread, _sample_ratio(row, over))


def races(all_sections: Sequence[Section], against: str | None) -> list[Race]:
    entrants: defaultdict[tuple[str, str], list[Cell]] = defaultdict(list)
    for section in all_sections:
        for cell in section.valid:
            entrants[f"{section.work} {section.way}".strip(), cell.name].append(cell)
    chosen = against and _hardware_named(against, all_sections)
    found = []
    for (work, case), cells in entrants.items():
        if len(cells) > 1:
            slowest = max(cells, key=lambda cell: cell.row.epoch_seconds or 0)
            reference = next((c for c in cells if c.row.info.hardware == chosen), slowest)
            for cell in cells:
                cell.hardware_speedup = speedup(cell.row, reference.row)
            found.append(Race(work, case, reference, cells))
    return found


def unlike_work(all_sections: Sequence[Section]) -> Iterator[str]:
    """Why the runs of one model on different hardware are in no common ratio."""
    first: dict[str, Section] = {}
    compared = {
        s.hardware + s.work for s in all_sections if any(c.hardware_speedup for c in s.cells)
    }
    for section in (s for s in all_sections if s.valid):
        model = section.cells[0].row.info.model
        other = first.setdefault(model, section)
        if other.hardware == section.hardware or section.hardware + section.work in compared:
            continue
        if differing := differences(other.valid[0].row, section.valid[0].row):
            where = f"on {other.hardware} and on {section.hardware}"
            yield f"{model} {where} is not compared: {differing}."


def differences(one: Row, other: Row) -> str:
    """The settings in which the work of two cases differs."""

    def settings(row: Row) -> dict[str, object]:
        names = "preset", "data", "epochs", "precision", "batch", "batch_mode", "includes_startup"
        samples = re.search(r" samples=(\d+)", row.work or "")
        found = {name.replace("_", " "): getattr(row.info, name) for name in names}
        return found | {
            "samples an epoch": samples and samples[1],
            "the way it ran": _way(row) or "plain",
        }

    if bool(one.info.imported) != bool(other.info.imported):
        return "one is imported, so its data and recipe are not known"
    pairs = ((name, a, settings(other)[name]) for name, a in settings(one).items())
    return "; ".join(f"{name} is {a} against {b}" for name, a, b in pairs if a != b)


def _way(row: Row) -> str:
    info = row.info
    labels = {
        f"grad-accum={info.grad_accum}": info.grad_accum != 1,
        "checkpointed": info.activation_checkpointing,
        "compiled": info.compile,
        f"seed={info.seed}": info.seed != 0,
        f"memory-limit={(info.memory_limit or 0) // MIB}MiB": info.memory_limit is not None,
    }
    return " ".join(label for label, applies in labels.items() if applies)


def _spans_nodes_alone(row: Row) -> bool:
    return row.info.strategy == "dataparallel" and row.topology.nodes > 1


def _is_valid(row: Row) -> bool:
    return bool(row.rounds) and not _spans_nodes_alone(row)


def _sample_ratio(row: Row, over: Row) -> float:
    ours, theirs = row.info.samples_per_epoch, over.info.samples_per_epoch
    return ours / theirs if ours and theirs else 1


def _latest(cells: Sequence[Cell]) -> list[Cell]:
    latest: dict[str, Cell] = {}
    for cell in cells:
        if cell.name not in latest or cell.row.info.status != "skipped":
            latest[cell.name] = cell
    return sorted(latest.values(), key=lambda cell: (cell.devices, cell.row.topology.nodes))


def _baselines(cells: Sequence[Cell]) -> dict[str, Row]:
    """Each strategy's smallest run."""
    by_size = sorted(cells, key=lambda cell: (cell.devices, cell.row.topology.nodes), reverse=True)
    return {cell.strategy: cell.row for cell in by_size if _is_valid(cell.row)}


def _scale(cell: Cell, baseline: Row | None) -> None:
    row = cell.row
    if not row.rounds:
        return
    if _spans_nodes_alone(row):
        cell.no_speedup = "DataParallel cannot span nodes, so this was not one training run"
    elif baseline is None:
        cell.no_speedup = "there is no one-device run of this work on this hardware"
    else:
        cell.baseline, cell.speedup = baseline, speedup(row, baseline)
        cell.efficiency = cell.speedup * baseline.topology.devices / cell.devices
        cell.superlinear = (
            cell.efficiency > _SUPERLINEAR and cell.devices > baseline.topology.devices
        )
        if min(row.repeats, baseline.repeats) > 1 and row is not baseline:
            cell.interval = speedup_interval(row, baseline)


def best_at_each_size(cells: Sequence[Cell]) -> dict[str, list[Cell]]:
    """For each strategy, its fastest topology at each number of devices, smallest first."""
    best: dict[str, dict[int, Cell]] = {cell.strategy: {} for cell in cells}
    for cell in sorted(cells, key=lambda cell: (cell.devices, -(cell.row.epoch_seconds or 0))):
        best[cell.strategy][cell.devices] = cell
    return {strategy: list(sizes.values()) for strategy, sizes in best.items()}


def _mark_superlinear_steps(cells: Sequence[Cell]) -> None:
    for ladder in best_at_each_size(cells).values():
        for smaller, larger in itertools.pairwise(ladder):
            gain = speedup(larger.row, smaller.row) * smaller.devices / larger.devices
            larger.superlinear |= gain > _SUPERLINEAR


def _hardware_named(text: str, all_sections: Sequence[Section]) -> str:
    names = list(dict.fromkeys(section.hardware for section in all_sections if section.valid))
    exact = [name for name in names if name.casefold() == text.casefold()]
    matches = exact or [name for name in names if text.casefold() in name.casefold()]
    if not matches:
        raise unknown("hardware", text, names)
    if len(matches) > 1:
        raise InputError(f"--against {text!r} could be {matches[0]} or {matches[1]}. Say which.")
    return matches[0]
