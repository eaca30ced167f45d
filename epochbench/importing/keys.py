"""Finds the case that a table's row belongs to."""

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
    """The options that stand in for columns that the file lacks."""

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
    round: Round  # what each time measures

    @property
    def global_batch(self) -> int | None:
        if not (self.batch and self.batch_mode):
            return None
        return self.batch * (1 if self.batch_mode == "global" else self.topology.devices)


def strategy_name(text: str, *, names_stages: bool = False) -> str:
    word = re.sub(r"[\s_-]+", "_", text.lower().rstrip("."))
    if word == "deepspeed":  # beside other stages, this is Lightning's name for stage 2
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
    """Shared by all the tables of one import, so that they spell each name alike."""

    def __init__(self, tables: list[Table], given: Given) -> None:
        named = {row.get("strategy", "") for table in tables for row in table.rows.values()}
        stages = {"deepspeed_zero1", "deepspeed_zero3"}
        self._names_stages = not stages.isdisjoint(map(strategy_name, named))
        self._given = given
        self._spellings: dict[tuple[str, str], str] = {}  # the first spelling of each name

    def of(self, table: Table, row: dict[str, str], numbers: Numbers) -> Key:
        def text(role: str, default: str | None = None) -> str | None:
            if role in row and not row[role]:
                raise InputError(f"its {role} is empty. Fill in every row, or delete this one.")
            value = row.get(role, default)
            return value and self._spellings.setdefault((role, value.casefold()), value)

        def count(role: str, default: int | None = None) -> int | None:
            value = text(role)
            if value is None:
                return default
            number = numbers.count(value)
            if number == 0:
                raise InputError(f"its {role} is 0.")
            return number

        given = self._given
        topology_text = text("topology")
        nodes = count("nodes")
        per_node = count("devices_per_node", given.devices_per_node)
        devices = count("devices")
        stated = Topology.parse(topology_text) if topology_text else None
        topology = _topology(table, stated, nodes, per_node, devices)

        strategy = text("strategy", given.strategy)
        if not strategy and topology.devices > 1:
            raise InputError("it has several devices and no strategy. Name one with --strategy.")
        name = strategy_name(strategy or "single", names_stages=self._names_stages)
        if name == "single" and topology.devices > 1:
            raise _miscounted(table, f"puts {strategy} on {topology.devices} devices")

        batch = count("batch", given.batch)
        mode = given.batch_mode
        batch_and_mode = _batch(topology, count("batch_per_device"), count("global_batch"), mode)
        if batch_and_mode:
            batch, mode = batch_and_mode
        precision = text("precision")
        return Key(
            hardware=text("hardware", given.hardware) or "",
            model=text("model", given.model) or "",
            strategy=name,
            topology=topology,
            epochs=count("epochs", given.epochs),
            precision=precision and precision.lower(),
            batch=batch,
            batch_mode=mode,
            round=_round(table, has_global_batch=bool(batch and mode)),
        )


def _round(table: Table, *, has_global_batch: bool) -> Round:
    role = table.time.role or ""
    if role.startswith("step") and not has_global_batch:
        raise InputError("its batch could be each device's or all devices'. Give --batch-mode.")
    if role.startswith(("step", "samples")):
        return "step" if has_global_batch else "sample"
    return "epoch"


def _batch(
    topology: Topology, per_device: int | None, global_batch: int | None, mode: str | None
) -> tuple[int, str] | None:
    """The batch and its mode, from the columns whose titles give the mode."""
    if not per_device:
        return (global_batch, "global") if global_batch else None
    total = per_device * topology.devices
    if global_batch and total != global_batch:
        raise InputError(
            f"{topology.devices} batches of {per_device} are not its global batch of "
            f"{global_batch}."
        )
    return (total, "global") if mode == "global" else (per_device, "per-device")


def _topology(
    table: Table,
    stated: Topology | None,
    nodes: int | None,
    per_node: int | None,
    devices: int | None,
) -> Topology:
    topology = stated or Topology(nodes=nodes or 1, per_node=per_node or 1)
    if devices and not stated:
        on_each_node = devices // nodes if nodes else min(devices, per_node or devices)
        if not on_each_node or devices % on_each_node or (nodes and devices % nodes):
            raise _miscounted(table, f"has {devices} devices, which do not fill whole nodes")
        topology = Topology(nodes=devices // on_each_node, per_node=on_each_node)

    # A run on one node may leave some of that node's devices unused.
    uses_part_of_node = (
        bool(devices or stated) and topology.nodes == 1 and topology.per_node < (per_node or 0)
    )
    counts_agree = (
        (per_node in (None, topology.per_node) or uses_part_of_node)
        and nodes in (None, topology.nodes)
        and devices in (None, topology.devices)
    )
    if not counts_agree:
        raise _miscounted(table, "disagrees with the other counts of nodes and devices")
    return topology.within_limits()


def _miscounted(table: Table, why: str) -> InputError:
    if "devices" in table.columns:
        return unclear(table.columns["devices"], why, "devices_per_node", "unused")
    for role in ("devices_per_node", "nodes", "topology"):
        if role in table.columns:
            return unclear(table.columns[role], why, "unused")
    return InputError(f"--devices-per-node {why}. Add a column of devices.")
