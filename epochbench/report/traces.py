"""`epochbench trace`: one row for each trace file, or for each of its GPUs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from epochbench import text
from epochbench.errors import InputError
from epochbench.results import trace

_TIMES = {
    "span": "span_us",
    "idle": "idle_us",
    "compute": "compute_us",
    "communication": "communication_us",
    "exposed": "exposed_communication_us",
}


def read(paths: Sequence[Path]) -> tuple[list[dict[str, Any]], list[str]]:
    """The rows of the files that could be read, and a message for each of the others."""
    rows = []
    errors = []
    for path in paths:
        try:
            analysis = trace.read(path)
            for gpu, breakdown in analysis.breakdowns.items():
                row: dict[str, Any] = {"file": str(path)}
                if len(analysis.breakdowns) > 1:
                    row["gpu"] = gpu
                if analysis.note:
                    row["note"] = analysis.note
                rows.append(row | breakdown.model_dump())
        except trace.Unavailable as reason:
            nothing = dict.fromkeys([*_TIMES.values(), "overlap_percent", "computation_fraction"])
            rows.append({"file": str(path), **nothing, "unavailable": str(reason)})
        except InputError as error:
            errors.append(text.plain(str(error)))
    return rows, errors


def table(rows: Sequence[dict[str, Any]]) -> list[str]:
    header = ["file", *(f"{name} us" for name in _TIMES), "overlap", "computation", ""]
    notes = dict.fromkeys(f"{row['file']}: {row['note']}." for row in rows if "note" in row)
    lines = text.table(header, [[_name(row), *_cells(row)] for row in rows], text_columns=1)
    return [*lines, *map(text.plain, notes)]


def _name(row: dict[str, Any]) -> str:
    return f"{row['file']}, GPU {row['gpu']}" if "gpu" in row else str(row["file"])


def _cells(row: dict[str, Any]) -> list[str]:
    if "unavailable" in row:
        blanks = ["-"] * (len(_TIMES) + 2)
        return [*blanks, f"unavailable: {row['unavailable']}"]
    overlap = "-" if row["overlap_percent"] is None else f"{row['overlap_percent']:.2f}%"
    times = [f"{row[field]:,.0f}" for field in _TIMES.values()]
    return [*times, overlap, f"{row['computation_fraction']:.1%}", f"largest: {row['bottleneck']}"]
