"""Sets machines against each other, on the cases that they share."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from epochbench.errors import InputError, unknown
from epochbench.report.analysis.scaling import Cell, Section, differences
from epochbench.results.fingerprint import Fingerprint
from epochbench.results.speedup import speedup


@dataclass(frozen=True)
class SharedCase:
    """One case on several kinds of hardware."""

    work: str
    name: str
    reference: Cell
    cells: Sequence[Cell]


def shared_cases(all_sections: Sequence[Section], against: str | None) -> list[SharedCase]:
    cells_by_case: defaultdict[tuple[str, str, Fingerprint | None], list[Cell]] = defaultdict(list)
    for section in all_sections:
        work = section.described_work
        for cell in section.valid:
            cells_by_case[work, cell.name, section.fingerprint].append(cell)
    chosen = against and _hardware_named(against, all_sections)
    shared = []
    for (work, case, _), cells in cells_by_case.items():
        if len(cells) > 1:
            slowest = max(cells, key=lambda cell: cell.record.epoch_seconds or 0)
            reference = next((cell for cell in cells if cell.record.hardware == chosen), slowest)
            for cell in cells:
                cell.hardware_speedup = speedup(cell.record, reference.record)
            shared.append(SharedCase(work, case, reference, cells))
    return shared


def different_work(all_sections: Sequence[Section]) -> Iterator[str]:
    """Why the runs of one model on different hardware are not compared."""
    first: dict[str, Section] = {}
    compared = {
        (section.hardware, section.work, section.fingerprint)
        for section in all_sections
        if any(cell.hardware_speedup for cell in section.cells)
    }
    for section in all_sections:
        if not section.valid:
            continue
        model = section.cells[0].record.model
        other = first.setdefault(model, section)
        is_compared = (section.hardware, section.work, section.fingerprint) in compared
        if other.hardware == section.hardware or is_compared:
            continue
        differing = differences(other.valid[0].record, section.valid[0].record)
        if differing:
            where = f"on {other.hardware} and on {section.hardware}"
            yield f"{model} {where} is not compared: {differing}."


def _hardware_named(text: str, all_sections: Sequence[Section]) -> str:
    names = list(dict.fromkeys(section.hardware for section in all_sections if section.valid))
    exact = [name for name in names if name.casefold() == text.casefold()]
    matches = exact or [name for name in names if text.casefold() in name.casefold()]
    if not matches:
        raise unknown("hardware", text, names)
    if len(matches) > 1:
        raise InputError(f"--against {text!r} could be {matches[0]} or {matches[1]}. Say which.")
    return matches[0]
