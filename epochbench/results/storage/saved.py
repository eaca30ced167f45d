"""Finds saved runs by name, number or path, and reads their records. It needs no torch."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from statistics import fmean
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from epochbench import files, masking
from epochbench.errors import InputError, unknown
from epochbench.record import first_problem
from epochbench.results.case_record import CaseRecord
from epochbench.results.check_result import CheckResult, Seconds
from epochbench.results.checkpoints.record import CheckpointRecord
from epochbench.results.storage import secrets
from epochbench.results.storage.writer import SCHEMA

LARGEST_MIB = 64


class Node(BaseModel):
    host: str
    cpu: str
    cores: int
    gpus: list[dict[str, Any]]
    software: dict[str, str | None]


@dataclass(frozen=True)
class SavedRun:
    name: str
    path: Path
    records: Sequence[CaseRecord]
    nodes: Sequence[Node]
    checks: Sequence[CheckResult] = ()
    versions: Mapping[str, str] = field(default_factory=dict)  # of its software, and its commit
    time: datetime | None = None
    command: str | None = None
    is_example: bool = False  # the run that a clone comes with
    run_id: str | None = None
    is_complete: bool = True
    checkpoints: Sequence[CheckpointRecord] = ()


class _Origin(BaseModel):
    time: datetime | None = None
    command: str | None = None
    example: bool = False
    run_id: str | None = None
    complete: bool = True


class _Stats(BaseModel):
    data: list[Seconds] = Field(min_length=1)


class _Benchmark(BaseModel):
    group: str
    param: str
    stats: _Stats
    extra_info: dict[str, Any]


class Unreadable(InputError):
    """A file that is damaged, too large, too new, or not epochbench's."""


def load(wanted: Sequence[str], storage: Path, warn: Callable[[str], None]) -> list[SavedRun]:
    """The runs asked for, or all the user's own. Unreadable files are named and skipped."""
    paths = [find(text, storage) for text in wanted] or stored(storage)
    runs = []
    for path in (unique := dict.fromkeys(paths)):
        try:
            runs.append(read(path))
        except Unreadable as error:
            if len(unique) == 1:
                raise
            warn(f"skipped: {error}")
    if paths and not runs:
        raise InputError(f"none of the {len(unique)} runs could be read, for the reasons above.")
    if not runs:
        raise InputError(f"found no saved run in {storage}. Save one with --benchmark-save=NAME.")
    if wanted:
        return runs
    if not (own := [run for run in runs if not run.is_example]):
        warn("you have saved no run yet, so this is the example. Save one with --benchmark-save.")
    return own or runs


def stored(storage: Path) -> list[Path]:
    return sorted([*storage.glob("*.json"), *storage.glob("*/*.json")], key=lambda path: path.name)


def find(text: str, storage: Path) -> Path:
    """A name means the latest run of that name."""
    if Path(text).is_file():
        return Path(text)
    paths = stored(storage)
    if named := [path for path in paths if text in (path.stem, name_of(path))]:
        return named[-1]
    numbered = [path for path in paths if path.name.startswith(f"{text.zfill(4)}_")]
    if len(numbered) > 1:
        raise InputError(f"{text} could be {numbered[0]} or {numbered[1]}. Give the path.")
    if not paths:
        raise InputError(f"{text!r} is not a file, and {storage} holds no saved runs.")
    if not numbered:
        raise unknown("run", text, dict.fromkeys(map(name_of, paths)), ", a number or a path")
    return numbered[0]


def with_run_id(folder: Path, name: str, run_id: str | None) -> Path | None:
    for path in (path for path in stored(folder) if run_id and name_of(path) == name):
        with suppress(Unreadable):
            if read(path).run_id == run_id:
                return path
    return None


def name_of(path: Path) -> str:
    return re.sub(r"^\d{4,}_", "", path.stem)


def read(path: Path) -> SavedRun:
    try:
        document = json.loads(files.read_bytes(path, limit_mib=LARGEST_MIB))
    except InputError as error:
        raise Unreadable(str(error)) from None
    except (ValueError, RecursionError) as error:
        raise Unreadable(f"{path} is damaged: {error}") from None
    section = document.get("epochbench") if isinstance(document, dict) else None
    if not isinstance(section, dict) or not isinstance(schema := section.get("schema"), int):
        raise Unreadable(f"{path} was not saved by epochbench.")
    if schema > SCHEMA:
        raise Unreadable(
            f"{path} has schema {schema}, and this epochbench reads up to {SCHEMA}. Upgrade it."
        )
    try:
        nodes = [Node(**node) for node in document["machine_info"].get("nodes", [])]
        timed, untimed = document["benchmarks"], section["unmeasured"]
        entries = [*(entry["extra_info"] for entry in timed), *untimed]
        records = _records(
            name_of(path),
            [entry for entry in timed if _is_training(entry["extra_info"])],
            [entry for entry in untimed if _is_training(entry)],
        )
        checks = [CheckResult(**entry) for entry in entries if "part" in entry]
        origin = _Origin.model_validate(section | {"time": document.get("datetime")})
        time = origin.time and origin.time.replace(tzinfo=origin.time.tzinfo or UTC)
        return SavedRun(
            name=name_of(path),
            path=path,
            records=secrets.mask_records(records, origin.command),
            nodes=nodes,
            checks=checks,
            versions=_versions(document, nodes),
            time=time,
            command=origin.command and masking.mask_command(origin.command),
            is_example=origin.example,
            run_id=origin.run_id,
            is_complete=origin.complete,
            checkpoints=[CheckpointRecord(**entry) for entry in entries if _is_checkpoint(entry)],
        )
    except ValidationError as error:
        raise Unreadable(f"{path} is damaged: {first_problem(error)[:200]}") from None
    except (InputError, KeyError, TypeError, AttributeError, ValueError) as error:
        raise Unreadable(f"{path} is damaged: {type(error).__name__} {error}") from None


def _is_training(entry: dict[str, Any]) -> bool:
    return "part" not in entry and not _is_checkpoint(entry)


def _is_checkpoint(entry: dict[str, Any]) -> bool:
    return entry.get("test") == "checkpoint"


def _versions(document: dict[str, Any], nodes: Sequence[Node]) -> dict[str, str]:
    found = {name: str(v) for name, v in document["epochbench"].get("libraries", {}).items()}
    for name in dict.fromkeys(name for node in nodes for name in node.software):
        each = sorted({node.software.get(name) or "not installed" for node in nodes})
        found[name] = " and ".join(each)
    commit = document.get("commit_info") or {}
    if commit.get("id"):
        short_id = str(commit["id"])[:12]
        found["commit"] = f"{short_id} with changes" if commit.get("dirty") else short_id
    return found


def _records(run: str, timed: list[Any], untimed: list[Any]) -> list[CaseRecord]:
    records = [
        CaseRecord(**_filled_in(b) | {"run": run, "id": b.param, "work": b.group})
        for b in map(_Benchmark.model_validate, timed)
    ]
    # A case with no time belongs with the measured cases that have its settings.
    siblings = {_settings(record): record for record in records}
    for record in (CaseRecord(**entry | {"run": run}) for entry in untimed):
        sibling = None if record.work else siblings.get(_settings(record))
        shared = ("work", "hardware", "fingerprint") if sibling else ()
        found = {name: getattr(sibling, name) for name in shared}
        records.append(record.model_copy(update=found))
    return records


def _filled_in(benchmark: _Benchmark) -> dict[str, Any]:
    """Adds the fields that format 1 does not require."""
    info, rounds = benchmark.extra_info, benchmark.stats.data
    epoch_seconds, epochs = fmean(rounds), info.get("epochs")
    samples = re.search(r" samples=(\d+) ", benchmark.group)
    return {
        "samples_offered": samples and int(samples[1]),
        **info,
        "rounds": rounds,
        "epoch_seconds": epoch_seconds,
        "total_seconds": epoch_seconds * epochs if epochs else None,
    }


def _settings(record: CaseRecord) -> tuple[object, ...]:
    return record.model, record.device, *record.work_settings.values()
