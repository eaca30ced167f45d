"""Finds the table in a CSV file, as people and spreadsheets save one."""

import csv
import io
import json
import math
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path

import charset_normalizer

from epochbench import files
from epochbench.errors import InputError

LARGEST_MIB = 8

_SPELLINGS = {
    "hardware": "hardware gpu machine",
    "model": "model",
    "strategy": "strategy name",
    "topology": "topology",
    "nodes": "nodes num_nodes",
    "devices_per_node": "devices_per_node gpus_per_node",
    "workers": "workers num_workers devices gpus",
    "epochs": "epochs",
    "epoch_id": "epoch_id epoch",
    "time": "time duration",
    "total_time": "total_time total",
    "epoch_time": "avg_epoch_time average_epoch_time epoch_time time_per_epoch",
    "step_time": "step_time avg_step_time time_per_step iteration_time",
    "final_loss": "final_loss loss",
    "precision": "precision",
    "batch": "batch batch_size",
    "batch_per_device": "batch_per_device batch_per_gpu per_device_batch local_batch",
    "global_batch": "global_batch global_batch_size",
}
_COLUMNS = {word: name for name, words in _SPELLINGS.items() for word in words.split()}
TIME_COLUMNS = ("time", "total_time", "epoch_time", "step_time")
_UNIT_SUFFIX = re.compile(r"_(ms|s|secs?|seconds|mins?|minutes|h|hours)$")
_HEADER_WITHIN_LINES = 50


@dataclass(frozen=True)
class Sheet:
    path: Path
    delimiter: str
    time_column: str
    time_unit: str
    columns: frozenset[str]
    ignored: tuple[str, ...]
    rows: dict[int, dict[str, str]]  # by line


def read(path: Path) -> Sheet:
    raw = files.read_bytes(path, limit_mib=LARGEST_MIB)
    # Unicode wins whenever it is valid, as a short table has too little text for a guess.
    encodings = [json.detect_encoding(raw).removesuffix("-sig"), "cp1252"]
    readings = charset_normalizer.from_bytes(raw, cp_isolation=encodings, threshold=math.inf)
    text = str(min(readings, key=lambda reading: reading.encoding == "cp1252", default=""))
    lines = re.sub("\r\n?", "\n", text).split("\n", _HEADER_WITHIN_LINES)
    for skipped, line in enumerate(lines[:_HEADER_WITHIN_LINES]):
        for delimiter in ",;\t|":
            if _is_header(line, delimiter):
                return _parse(path, "\n".join(lines[skipped:]), delimiter, skipped)
    raise InputError(
        f"{path} has no header row. It needs a column named time, total_time, epoch_time or "
        "step_time, and one such as strategy, hardware or nodes. Save a workbook as CSV first."
    )


def _is_header(line: str, delimiter: str) -> bool:
    names = {_column(cell)[0] for cell in line.split(delimiter)[:200]} - {None}
    return len(names) > 1 and not names.isdisjoint(TIME_COLUMNS)


def _column(title: str) -> tuple[str | None, str]:
    """The column's name here, and the unit in its title, as in `Time (ms)`."""
    word = re.sub(r"[\W_]+", "_", _clean(title).lower()).strip("_")
    unit = _UNIT_SUFFIX.search(word)
    if unit and (name := _COLUMNS.get(word[: unit.start()], word[: unit.start()])):
        name = "epoch_time" if name == "epoch_id" else name
        return (name, unit[1]) if name in TIME_COLUMNS else (None, "")
    return _COLUMNS.get(word), "s"


def _clean(cell: str) -> str:
    """Without what cannot be seen, and with full-width letters and digits made plain."""
    visible = re.sub(r"\x1b\[[\d;]*m|[\0\u200b\u200e\u200f\u2060\ufeff\xad]", "", cell)
    narrow = re.sub("[\uff01-\uff5e]", lambda wide: unicodedata.normalize("NFKC", wide[0]), visible)
    return " ".join(unicodedata.normalize("NFC", narrow).split())


def _parse(path: Path, text: str, delimiter: str, skipped: int) -> Sheet:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        records = [(skipped + reader.line_num, [_clean(cell) for cell in row]) for row in reader]
    except csv.Error as error:
        raise InputError(f"{path}, row {skipped + reader.line_num}: {error}.") from None
    header = records[0][1]
    found = [_column(title) for title in header]
    names = [name for name, _ in found]
    known = list(filter(None, names))
    if len(set(known)) < len(known):
        raise InputError(f"{path} has two columns for {max(known, key=known.count)}. Keep one.")
    width = max(index for index, title in enumerate(header) if title) + 1

    rows = {}
    for line, cells in records[1:]:
        if not any(cells) or cells == header or cells[0].startswith(("#", "```")):
            continue
        if re.fullmatch(r"(grand )?totals?:?|sum|average|mean", cells[0], re.IGNORECASE):
            raise InputError(f"{path}, row {line}, is a summary and not a run. Delete it.")
        if any(cells[width:]):
            raise InputError(
                f"{path}, row {line}, has more cells than the header. If a number has a decimal "
                "comma, put it in quotes or separate the cells with semicolons."
            )
        rows[line] = dict.fromkeys(known, "") | {
            n: c for n, c in zip(names, cells, strict=False) if n
        }
    if not rows:
        raise InputError(f"{path} has a header and no rows.")
    time = next(name for name in ("epoch_time", "total_time", "time", "step_time") if name in known)
    if time == "step_time" and not {"batch_per_device", "global_batch"} & set(known):
        raise InputError(
            f"{path} has step times, which say nothing without their batch. Name a column "
            "batch_per_device or global_batch."
        )
    ignored = {None, *TIME_COLUMNS} - {time}
    unused = [title for title, name in zip(header, names, strict=True) if title and name in ignored]
    return Sheet(path, delimiter, time, dict(found)[time], frozenset(known), tuple(unused), rows)
