"""Reads a sheet's rows as cases."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from epochbench.errors import InputError
from epochbench.importing.numbers import MISSING, Numbers
from epochbench.importing.sheet import Sheet
from epochbench.plan.topology import Topology

_STRATEGIES = {
    r"single(_gpu|_device)?|baseline": "single",
    r"dp|data_?parallel": "dataparallel",
    r"(torch_)?ddp": "ddp",
    r"(?:deepspeed_)?(?:zero|stage)_?([123])(_offload)?": r"deepspeed_zero\1\2",
    r"(fsdp|hsdp|horovod)": r"\1",
}


@dataclass(frozen=True, kw_only=True)
class Given:
    """What the user says of all rows, where the file lacks it."""

    model: str
    hardware: str
    strategy: str | None
    devices_per_node: int | None
    epochs: int | None
    decimal: str | None


class Key(NamedTuple):
    hardware: str
    model: str
    strategy: str
    topology: Topology
    epochs: int | None
    precision: str | None
    batch: int | None
    batch_mode: str | None


@dataclass
class Timing:
    line: int
    final_loss: float | None = None
    # By epoch id, or one average under None. A time is None if the run never finished.
    epoch_seconds: dict[int | None, float | None] = field(default_factory=dict)


def read(sheet: Sheet, given: Given) -> dict[Key, Timing]:
    cells = (
        row.get(name, "")
        for row in sheet.rows.values()
        for name in (sheet.time_column, "final_loss")
    )
    numbers = Numbers(cells, sheet.delimiter, given.decimal)
    named = {strategy_name(row.get("strategy", "")) for row in sheet.rows.values()}
    names_stages = bool(named & {"deepspeed_zero1", "deepspeed_zero3"})
    spellings: dict[str, str] = {}  # the first way in which each name was written
    timings: dict[Key, Timing] = {}
    for line, row in sheet.rows.items():
        try:
            key = _key(row, given, numbers, spellings, names_stages=names_stages)
            _add(timings.setdefault(key, Timing(line)), row, key, numbers, sheet)
        except InputError as error:
            raise InputError(f"{sheet.path}, row {line}: {error}") from None
    return timings


def assumed_topology(sheet: Sheet, given: Given) -> str | None:
    """What `read` takes for granted, where nothing says how devices are spread over nodes."""
    columns = sheet.columns
    is_stated = columns & {"devices_per_node", "topology"} or columns >= {"workers", "nodes"}
    if is_stated or given.devices_per_node:
        return None
    return "one node" if "workers" in columns else "one device a node"


def strategy_name(text: str, *, names_stages: bool = False) -> str:
    word = re.sub(r"[\s_-]+", "_", text.lower().rstrip("."))
    if word == "deepspeed":  # beside other stages, it is Lightning's name for stage 2
        return "deepspeed_zero2" if names_stages else word
    for pattern, name in _STRATEGIES.items():
        if match := re.fullmatch(pattern, word):
            return match.expand(name)
    return text


def _key(
    row: dict[str, str],
    given: Given,
    numbers: Numbers,
    spellings: dict[str, str],
    *,
    names_stages: bool,
) -> Key:
    def text(name: str, default: str | None) -> str | None:
        if name in row and not row[name]:
            raise InputError(f"its {name} is empty. Fill in every row, or delete this one.")
        value = row.get(name, default)
        return value and spellings.setdefault(f"{name} {value.casefold()}", value)

    def count(name: str, default: int | None = None) -> int | None:
        if (value := text(name, None)) is None:
            return default
        if (number := numbers.count(value)) == 0:
            raise InputError(f"its {name} is 0.")
        return number

    if topology_text := text("topology", None):
        topology = Topology.parse(topology_text)
    else:
        per_node = count("devices_per_node", given.devices_per_node)
        topology = _topology(count("nodes"), per_node, count("workers"))
    strategy = text("strategy", given.strategy) or ("single" if topology.devices == 1 else None)
    if strategy is None:
        raise InputError("it has several devices and no strategy. Name one with --strategy.")
    strategy = strategy_name(strategy, names_stages=names_stages)
    precision = text("precision", None)
    return Key(
        text("hardware", given.hardware) or "",
        text("model", given.model) or "",
        strategy,
        topology,
        count("epochs", given.epochs),
        precision and precision.lower(),
        *_batch(topology, count("batch_per_device"), count("global_batch"), count("batch")),
    )


def _batch(
    topology: Topology, each: int | None, in_all: int | None, unspecified: int | None
) -> tuple[int | None, str | None]:
    if each and in_all and each * topology.devices != in_all:
        raise InputError(
            f"{topology.devices} batches of {each} are not its global batch of {in_all}."
        )
    if each or in_all:
        return (each, "per-device") if each else (in_all, "global")
    return unspecified, None


def _topology(nodes: int | None, per_node: int | None, workers: int | None) -> Topology:
    if workers is None:
        return Topology(nodes=nodes or 1, per_node=per_node or 1)
    per_node = workers // nodes if nodes else min(workers, per_node or workers)
    if not per_node or workers % per_node or (nodes and workers % nodes):
        raise InputError(f"{workers} workers do not fill whole nodes.")
    return Topology(nodes=workers // per_node, per_node=per_node)


def _add(timing: Timing, row: dict[str, str], key: Key, numbers: Numbers, sheet: Sheet) -> None:
    epoch = numbers.count(row["epoch_id"]) if "epoch_id" in row else None
    if epoch in timing.epoch_seconds:
        raise InputError(f"it repeats the case that begins in row {timing.line}. Keep one.")
    cell = row[sheet.time_column]
    seconds = None if cell.lower() in MISSING else numbers.seconds(cell, sheet.time_unit)
    if seconds and epoch is None and sheet.time_column in ("time", "total_time"):
        if key.epochs is None:
            raise InputError(
                "its time could be one epoch's or the whole run's. Give the run's --epochs, or "
                "name the column epoch_time."
            )
        seconds /= key.epochs
    timing.epoch_seconds[epoch] = seconds
    if (loss := row.get("final_loss", "")).lower() not in MISSING:
        timing.final_loss = numbers.number(loss)
