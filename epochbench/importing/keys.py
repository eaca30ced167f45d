"""Finds the case that a table's row belongs to."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from epochbench.errors import InputError
from epochbench.importing import names, sizes
from epochbench.importing.cells import is_missing
from epochbench.importing.columns import Table
from epochbench.importing.numbers import Numbers
from epochbench.importing.titles import unclear
from epochbench.plan.topology import MOST_DEVICES, MOST_PER_NODE, Topology

Round = Literal["epoch", "step", "sample", "token"]

_COUNTS = "nodes", "devices_per_node", "devices"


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
    grad_accum: int = 1

    @property
    def global_batch(self) -> int | None:
        if not (self.batch and self.batch_mode):
            return None
        return self.batch * (1 if self.batch_mode == "global" else self.topology.devices)


def assumed_topology(table: Table, given: Given) -> str | None:
    """What is taken for granted, where nothing says how devices are spread over nodes."""
    roles = {role for row in table.rows for role in _with_sizes(table, row.cells)}
    is_stated = "devices_per_node" in roles or roles >= {"devices", "nodes"}
    if is_stated or given.devices_per_node:
        return None
    return "one node" if "devices" in roles else "one device a node"


class Keys:
    """Shared by all the tables of one import, so that they spell each name alike."""

    def __init__(self, tables: list[Table], given: Given) -> None:
        named = {row.cells.get("strategy", "") for table in tables for row in table.rows}
        stages = {"deepspeed_zero1", "deepspeed_zero3"}
        self._names_stages = not stages.isdisjoint(map(names.strategy, named))
        self._given = given
        self._spellings: dict[tuple[str, str], str] = {}  # the first spelling of each name

    def of(self, table: Table, cells: dict[str, str], time_role: str, numbers: Numbers) -> Key:
        row = _with_sizes(table, cells)

        def text(role: str, default: str | None = None) -> str | None:
            if role in row and not row[role]:
                raise InputError(f"its {role} is empty. Fill in every row, or delete this one.")
            value = row.get(role, default)
            value = value and value.replace("\n", " ")
            return value and self._spellings.setdefault((role, value.casefold().rstrip(".")), value)

        def count(role: str, default: int | None = None) -> int | None:
            value = text(role)
            if value is None:
                return default
            number = numbers.count(value)
            if number == 0:
                raise InputError(f"its {role} is 0.")
            return number

        given = self._given
        per_node = count("devices_per_node", given.devices_per_node)
        topology = _topology(table, count("nodes"), per_node, count("devices"))

        if topology.devices == 1 and is_missing(row.get("strategy", "ddp")):
            row["strategy"] = "single"
        strategy = text("strategy", given.strategy)
        if not strategy and topology.devices > 1:
            raise InputError("it has several devices and no strategy. Name one with --strategy.")
        name = names.strategy(strategy or "single", names_stages=self._names_stages)
        if name == "single" and topology.devices > 1:
            raise _miscounted(table, f"puts {strategy} on {topology.devices} devices")

        grad_accum = 1 if is_missing(row.get("grad_accum", "")) else count("grad_accum") or 1
        batch = count("batch", given.batch)
        mode = given.batch_mode
        per_device = count("batch_per_device", batch if mode == "per-device" else None)
        splits = {"tp": count("tensor_parallel") or 1, "pp": count("pipeline_parallel") or 1}
        replicas, left_over = divmod(topology.devices, math.prod(splits.values()))
        if left_over:
            raise InputError(f"its model cannot be split so among {topology.devices} devices.")
        name += "".join(f" {axis}{size}" for axis, size in splits.items() if size > 1)
        passes = replicas * grad_accum
        batch_and_mode = _batch(topology, per_device, passes, count("global_batch"), mode)
        if batch_and_mode:
            batch, mode = batch_and_mode
        elif batch and grad_accum > 1:
            raise InputError(
                "its batch could be each device's in one pass, or a whole step's. Give "
                "--batch-mode per-device, or call the column global_batch."
            )
        precision = text("precision")
        model = text("model", given.model) or ""
        return Key(
            hardware=text("hardware", given.hardware) or "",
            model=f"{model} ({text('setting')})" if "setting" in row else model,
            strategy=name,
            topology=topology,
            epochs=count("epochs", given.epochs),
            precision=precision and precision.lower(),
            batch=batch,
            batch_mode=mode,
            round=_round(time_role, batch, mode),
            grad_accum=grad_accum,
        )


def _with_sizes(table: Table, cells: dict[str, str]) -> dict[str, str]:
    """Moves the counts in cells such as `2x4`, `8x A100` or `DDP (4 GPUs)` to their own roles."""
    row = dict(cells)
    if "device_ids" in row:
        if not re.fullmatch(r"\[?\d+(?:[,; ]+\d+)*\]?", row["device_ids"]):
            raise InputError(f"{row['device_ids']!r} is not a list of devices, such as 0,1.")
        listed = set(re.findall(r"\d+", row["device_ids"]))
        row["devices_per_node" if "nodes" in row else "devices"] = str(len(listed))
    for role in ("topology", *_COUNTS, "hardware", "strategy"):
        cell = cells.get(role, "")
        counts, rest = sizes.find(cell)
        if role == "topology" and role in cells and not counts:
            Topology.parse(cell)  # it says how to write one
        # Beside a count, `8x A100` describes the machine, of which a run may use a part.
        describes_machine = role == "hardware" and not cells.keys().isdisjoint(_COUNTS[1:])
        if not counts or describes_machine:
            continue
        if role == "hardware" and "nodes" in cells and counts.keys() == {"devices"}:
            raise InputError(
                f"{cell!r} could count all devices, or those of one node. Add a column of devices."
            )
        if role == "devices_per_node" and counts.keys() == {"devices"}:
            counts = {role: counts["devices"]}
        has_own_count = role in _COUNTS and rest.isdecimal()  # as in `8 (2 nodes)`
        if has_own_count or (role in ("hardware", "strategy") and rest):
            row[role] = rest
        else:
            del row[role]
            other_role = names.role_of({rest}) if rest else None
            if rest and (not other_role or row.setdefault(other_role, rest) != rest):
                raise InputError(f"{cell!r} is more than a count of nodes or devices.")
        for counted, number in counts.items():
            if counted == role or counted not in cells:
                row[counted] = str(number)
            elif cells[counted].split(" ")[0] != str(number):
                raise _miscounted(table, f"disagrees with {cell!r}")
    return row


def _round(time_role: str, batch: int | None, mode: str | None) -> Round:
    if time_role.startswith("step") and not batch:
        raise InputError(
            "it times steps, which say nothing without their batch. Give --batch and "
            "--batch-mode, or name a column batch_per_device or global_batch."
        )
    if time_role.startswith("step") and not mode:
        raise InputError("its batch could be each device's or all devices'. Give --batch-mode.")
    if time_role.startswith(("step", "samples")):
        return "step" if batch and mode else "sample"
    return "token" if time_role.startswith("tokens") else "epoch"


def _batch(
    topology: Topology,
    per_device: int | None,
    passes: int,
    global_batch: int | None,
    mode: str | None,
) -> tuple[int, str] | None:
    """A step's batch and its mode. `passes` = the model's replicas x the accumulation."""
    if not per_device:
        return (global_batch, "global") if global_batch else None
    total = per_device * passes
    if global_batch and total != global_batch:
        raise InputError(
            f"{passes} batches of {per_device} are not its global batch of "
            f"{global_batch}. Name the accumulation with --column TITLE=grad_accum, or leave out "
            "the batch of a device with --column TITLE=unused."
        )
    share, left_over = divmod(total, topology.devices)
    return (total, "global") if mode == "global" or left_over else (share, "per-device")


def settled(keys: Sequence[Key], given: Given) -> dict[Key, Key]:
    """What only all of the rows show: the kind of scaling, and if accumulation tells runs apart."""
    groups: defaultdict[tuple[object, ...], set[Key]] = defaultdict(set)
    for key in keys:
        groups[key.model, key.hardware, key.precision].add(key)
    final = {}
    for group in groups.values():
        scaled = {key: key for key in group} if given.batch_mode else _with_one_batch(group)
        merged = {key._replace(grad_accum=1) for key in scaled.values()}
        for key, new in scaled.items():
            if len(merged) < len(set(scaled.values())):
                new = new._replace(model=f"{new.model} (grad_accum={new.grad_accum})")
            final[key] = new._replace(grad_accum=1)
    return final


def _with_one_batch(keys: set[Key]) -> dict[Key, Key]:
    """Batches of 64, 32 and 16 a device, on 1, 2 and 4 devices, are one global batch of 64."""
    totals = {key: key.global_batch or 0 for key in keys}
    if all(totals.values()) and len({key.batch for key in keys}) > 1:
        shares = {total / key.topology.devices for key, total in totals.items()}
        if len(set(totals.values())) == 1:
            return {key: key._replace(batch=totals[key], batch_mode="global") for key in keys}
        if len(shares) == 1 and min(shares).is_integer():
            share = int(min(shares))
            return {key: key._replace(batch=share, batch_mode="per-device") for key in keys}
    return {key: key for key in keys}


def _topology(
    table: Table, nodes: int | None, per_node: int | None, devices: int | None
) -> Topology:
    topology = Topology(nodes=nodes or 1, per_node=per_node or 1)
    if devices and not (nodes or per_node) and MOST_PER_NODE < devices <= MOST_DEVICES:
        raise InputError(
            f"{devices:,} devices are more than one node holds. Say how many each node has with "
            "--devices-per-node."
        )
    if devices:
        on_each_node = devices // nodes if nodes else min(devices, per_node or devices)
        if not on_each_node or devices % on_each_node or (nodes and devices % nodes):
            raise _miscounted(table, f"has {devices} devices, which do not fill whole nodes")
        topology = Topology(nodes=devices // on_each_node, per_node=on_each_node)

    # A run on one node may leave some of that node's devices unused.
    uses_part_of_node = (
        bool(devices) and topology.nodes == 1 and topology.per_node < (per_node or 0)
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
