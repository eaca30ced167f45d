"""Which case a table's row is of."""

import re
from dataclasses import dataclass
from typing import Literal, NamedTuple

from epochbench.errors import InputError
from epochbench.importing.columns import Table, unclear
from epochbench.importing.numbers import Numbers
from epochbench.plan.topology import Topology

_STRATEGIES = {
    r"single(_gpu|_device)?|baseline": "single",
    r"dp|data_?parallel": "dataparallel",
    r"(torch_)?ddp": "ddp",
    r"(?:deepspeed_)?(?:zero|stage)_?([123])(_offload)?": r"deepspeed_zero\1\2",
    r"(fsdp|hsdp|horovod)": r"\1",
}

Round = Literal["epoch", "step", "sample"]


@dataclass(frozen=True, kw_only=True)
class Given:
    """What the user says of all rows, where the file lacks it."""

    model: str
    hardware: str
    strategy: str | None
    devices_per_node: int | None
    epochs: int | None
    batch: int | None
    batch_mode: str | None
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
    round: Round  # what a time is of

    @property
    def global_batch(self) -> int | None:
        if not (self.batch and self.batch_mode):
            return None
        return self.batch * (1 if self.batch_mode == "global" else self.topology.devices)


def strategy_name(text: str, *, names_stages: bool = False) -> str:
    word = re.sub(r"[\s_-]+", "_", text.lower().rstrip("."))
    if word == "deepspeed":  # beside other stages, it is Lightning's name for stage 2
        return "deepspeed_zero2" if names_stages else word
    for pattern, name in _STRATEGIES.items():
        if match := re.fullmatch(pattern, word):
            return match.expand(name)
    return text


def assumed_topology(table: Table, given: Given) -> str | None:
    """What is taken for granted, where nothing says how devices are spread over nodes."""
    roles = table.columns.keys()
    is_stated = roles & {"devices_per_node", "topology"} or roles >= {"devices", "nodes"}
    if is_stated or given.devices_per_node:
        return None
    return "one node" if "devices" in roles else "one device a node"


class Keys:
    """For all the tables of one import, so that they spell each name alike."""

    def __init__(self, tables: list[Table], given: Given) -> None:
        named = {row.get("strategy", "") for table in tables for row in table.rows.values()}
        stages = {"deepspeed_zero1", "deepspeed_zero3"}
        self._names_stages = not stages.isdisjoint(map(strategy_name, named))
        self._given = given
        self._spellings: dict[tuple[str, str], str] = {}  # the first of each name

    def of(self, table: Table, row: dict[str, str], numbers: Numbers) -> Key:
        def text(role: str, default: str | None = None) -> str | None:
            if role in row and not row[role]:
                raise InputError(f"its {role} is empty. Fill in every row, or delete this one.")
            value = row.get(role, default)
            return value and self._spellings.setdefault((role, value.casefold()), value)

        def count(role: str, default: int | None = None) -> int | None:
            if (value := text(role)) is None:
                return default
            if (number := numbers.count(value)) == 0:
                raise InputError(f"its {role} is 0.")
            return number

        given, stated = self._given, text("topology")
        counts = count("nodes"), count("devices_per_node", given.devices_per_node), count("devices")
        topology = _topology(table, Topology.parse(stated) if stated else None, *counts)
        strategy = text("strategy", given.strategy) or ("single" if topology.devices == 1 else None)
        if strategy is None:
            raise InputError("it has several devices and no strategy. Name one with --strategy.")
        name = strategy_name(strategy, names_stages=self._names_stages)
        if name == "single" and topology.devices > 1:
            raise _miscounted(table, f"puts {strategy} on {topology.devices} devices")
        batch, mode = count("batch", given.batch), given.batch_mode
        if sized := _batch(topology, count("batch_per_device"), count("global_batch"), mode):
            batch, mode = sized
        precision = text("precision")
        return Key(
            text("hardware", given.hardware) or "",
            text("model", given.model) or "",
            name,
            topology,
            count("epochs", given.epochs),
            precision and precision.lower(),
            batch,
            mode,
            _round(table, is_sized=bool(batch and mode)),
        )


def _round(table: Table, *, is_sized: bool) -> Round:
    role = table.time.role or ""
    if role.startswith("step") and not is_sized:
        raise InputError("its batch could be each device's or all devices'. Give --batch-mode.")
    if role.startswith(("step", "samples")):
        return "step" if is_sized else "sample"
    return "epoch"


def _batch(
    topology: Topology, each: int | None, in_all: int | None, mode: str | None
) -> tuple[int, str] | None:
    if each and in_all and each * topology.devices != in_all:
        raise InputError(
            f"{topology.devices} batches of {each} are not its global batch of {in_all}."
        )
    if each and mode == "global":
        return each * topology.devices, "global"
    return (each, "per-device") if each else (in_all, "global") if in_all else None


def _topology(
    table: Table, stated: Topology | None, nodes: int | None, per_node: int | None, all_: int | None
) -> Topology:
    found = stated or Topology(nodes=nodes or 1, per_node=per_node or 1)
    if all_ and not stated:
        each = all_ // nodes if nodes else min(all_, per_node or all_)
        if not each or all_ % each or (nodes and all_ % nodes):
            raise _miscounted(table, f"has {all_} devices, which do not fill whole nodes")
        found = Topology(nodes=all_ // each, per_node=each)
    is_partly_used = found.nodes == 1 and found.per_node < (per_node or 0) and bool(all_ or stated)
    agrees = per_node in (None, found.per_node) or is_partly_used
    if not (agrees and nodes in (None, found.nodes) and all_ in (None, found.devices)):
        raise _miscounted(table, "disagrees with the other counts of nodes and devices")
    return found.within_limits()


def _miscounted(table: Table, why: str) -> InputError:
    for role in ("devices", "devices_per_node", "nodes", "topology"):
        if column := table.columns.get(role):
            return unclear(column, why, *["devices_per_node"] * (role == "devices"), "unused")
    return InputError(f"--devices-per-node {why}. Add a column of devices.")
