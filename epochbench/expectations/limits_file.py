"""Reads bench/expectations.toml: the times and speedups expected of known hardware."""

import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import Field, ValidationError

from epochbench import files
from epochbench.errors import InputError, unknown
from epochbench.record import Record, first_problem
from epochbench.results.check_result import Component
from epochbench.results.fingerprint import Fingerprint

Limit = Literal[
    "max_epoch_seconds", "min_speedup", "max_final_loss", "min_evaluation", "max_evaluation",
    "max_step_seconds", "min_gb_per_second", "min_write_gb_per_second", "min_read_gb_per_second",
]  # fmt: skip
TRAINING_LIMITS: Sequence[Limit] = get_args(Limit)[:-4]
_Number = Annotated[float, Field(allow_inf_nan=False, strict=True)]

LARGEST_MIB = 1


class _Entry(Record):
    hardware: str = Field(pattern=r"\S")
    case: str = "*"
    max_epoch_seconds: float | None = Field(None, gt=0, allow_inf_nan=False, strict=True)
    min_speedup: float | None = Field(None, ge=0, allow_inf_nan=False, strict=True)
    max_final_loss: float | None = Field(None, allow_inf_nan=False, strict=True)
    min_evaluation: dict[str, _Number] | None = Field(None, min_length=1)
    max_evaluation: dict[str, _Number] | None = Field(None, min_length=1)
    max_step_seconds: float | None = Field(None, gt=0, allow_inf_nan=False, strict=True)
    min_gb_per_second: float | None = Field(None, gt=0, allow_inf_nan=False, strict=True)
    min_write_gb_per_second: float | None = Field(None, gt=0, allow_inf_nan=False, strict=True)
    min_read_gb_per_second: float | None = Field(None, gt=0, allow_inf_nan=False, strict=True)
    work: str | None = None
    fingerprint: str | None = None
    pinned: str | None = None  # the run that `epochbench pin` took it from

    def names_case(self, case_id: str) -> bool:
        pattern = re.sub(r"^.*test_\w+\[(.*)\]$", r"\1", self.case.strip())
        return fnmatchcase(case_id.lower(), pattern.lower())

    def names_hardware(self, hardware: str) -> bool:
        # Whole words, or "A10" would cover an A100. A pin is exact, or it would cover a "Ti".
        words = r"\s+".join(map(re.escape, self.hardware.split()))
        name = f"^{words}$" if self.pinned else rf"(?<!\w){words}(?!\w)"
        return re.search(name, hardware, re.IGNORECASE) is not None

    def covers(self, hardware: str, case_id: str, work: str, workload: Fingerprint | None) -> bool:
        is_this_workload = not (workload and self.fingerprint) or self.fingerprint == str(workload)
        is_this_work = self.work in (None, work) and is_this_workload
        return is_this_work and self.names_case(case_id) and self.names_hardware(hardware)


@dataclass(frozen=True)
class LimitsFile:
    path: Path | None = None
    entries: Sequence[_Entry] = ()

    def find(
        self,
        limit: Limit,
        hardware: str,
        case_id: str,
        work: str = "",
        workload: Fingerprint | None = None,
    ) -> tuple[float, str] | None:
        """The value in the last entry that covers this case, and where it stands."""
        return self.find_all(limit, hardware, case_id, work, workload).get(limit)

    def find_all(
        self, limit: Limit, hardware: str, case_id: str, work: str, workload: Fingerprint | None
    ) -> dict[str, tuple[float, str]]:
        """The same for each name, where the limit is a table."""
        found = {}
        for number, entry in enumerate(self.entries, start=1):
            value = getattr(entry, limit)
            if value is not None and entry.covers(hardware, case_id, work, workload):
                for name, bound in (value if isinstance(value, dict) else {limit: value}).items():
                    found[name] = bound, f"entry {number} of {self.path}, for {entry.hardware}"
        return found

    def pins(self, hardware: str, case_id: str) -> bool:
        """Whether `epochbench pin` saw this case run on this hardware."""
        pinned = (entry for entry in self.entries if entry.pinned)
        return any(entry.names_case(case_id) and entry.names_hardware(hardware) for entry in pinned)

    def why_none(
        self,
        hardware: str,
        case_id: str,
        work: str,
        limits: Sequence[Limit] = TRAINING_LIMITS,
        workload: Fingerprint | None = None,
    ) -> str | None:
        """Why no entry holds this case to any of these limits. None if one does."""
        named = [
            entry
            for entry in self.entries
            if entry.names_case(case_id) and any(getattr(entry, x) is not None for x in limits)
        ]
        here = [entry for entry in named if entry.names_hardware(hardware)]
        if any(entry.covers(hardware, case_id, work, workload) for entry in here):
            return None
        if here and here[-1].work in (None, work):
            return "its entry is for another network, optimizer or schedule of that name"
        if here:
            return f"its entry is for the work {here[-1].work!r}, and this is {work!r}"
        if named:
            return f"its entry is for {named[-1].hardware!r}, and this is {hardware!r}"
        return "no entry names it"


def limits_for(component: Component) -> list[Limit]:
    if component.is_storage:
        return ["min_write_gb_per_second", "min_read_gb_per_second"]
    return ["max_step_seconds" if component.kind == "device" else "min_gb_per_second"]


def read(path: Path) -> str:
    """Text pasted from a web page has no-break spaces, which TOML does not take for spaces."""
    return files.read_text(path, limit_mib=LARGEST_MIB).replace("\N{NO-BREAK SPACE}", " ")


def load(path: Path) -> LimitsFile:
    try:
        document = _lower_keys(tomllib.loads(read(path)), path)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. Put text in straight quotes, and write numbers "
            "like 1.5, with no unit."
        ) from None
    tables = document.pop("expect", [])
    tables = [tables] if isinstance(tables, dict) else tables
    if document or not isinstance(tables, list) or not all(isinstance(t, dict) for t in tables):
        stray = next(iter(document), "expect")
        raise InputError(f"{path}: {stray!r} is outside an entry. Begin each one with [[expect]].")
    return LimitsFile(path, [_entry(t, f"{path}, entry {n}") for n, t in enumerate(tables, 1)])


def _entry(table: dict[str, Any], where: str) -> _Entry:
    table = _lower_keys(table, where)
    for key in table.keys() - _Entry.model_fields.keys():
        raise InputError(f"{where}: {unknown('key', key, _Entry.model_fields)}")
    if "hardware" not in table:
        raise InputError(f'{where} names no hardware. Add a line such as hardware = "A100".')
    try:
        entry = _Entry.model_validate(table)
    except ValidationError as error:
        raise InputError(f"{where}: {first_problem(error)}.") from None
    if all(getattr(entry, limit) is None for limit in get_args(Limit)):
        raise InputError(f"{where} expects nothing. Add {' or '.join(get_args(Limit))}.")
    return entry


def _lower_keys(table: dict[str, Any], where: object) -> dict[str, Any]:
    lowered = {key.lower().replace("-", "_"): value for key, value in table.items()}
    if len(lowered) < len(table):
        raise InputError(f"{where} has one key in two spellings. Keep one.")
    return lowered
