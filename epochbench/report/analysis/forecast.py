"""Forecasts each model, strategy and batch of some saved runs at other topologies."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import median

from epochbench.plan.case import BASELINE_STRATEGY
from epochbench.plan.topology import Topology
from epochbench.report.analysis import costs
from epochbench.report.analysis.scaling import WORTHWHILE_GAIN, Cell, Section
from epochbench.report.analysis.step_model import Link, NeedsRun, Point, Prediction, StepModel
from epochbench.results.case_record import CaseRecord
from epochbench.results.check_result import CheckResult

MOST_NODES = 64  # as far as it looks for the end of scaling
_ALL_REDUCE = "ddp", "horovod", "script"
# How often a step sends the trained weights' bytes around the ring: once, and for each part.
_TRANSFERS = {
    BASELINE_STRATEGY: (2, 0), "ddp": (2, 0), "horovod": (2, 0), "hsdp": (0, 2), "fsdp": (0, 3),
    "deepspeed_zero1": (3, 0), "deepspeed_zero2": (1, 2), "deepspeed_zero3": (0, 3),
}  # fmt: skip


@dataclass(frozen=True)
class Forecast:
    topology: Topology
    prediction: Prediction
    samples_per_second: float
    efficiency: float
    whole_seconds: float  # of the series' `training`

    @property
    def speed_interval(self) -> tuple[float, float]:
        samples = self.samples_per_second * self.prediction.seconds
        short, long = self.prediction.interval
        return samples / long, samples / short

    @property
    def device_hours(self) -> float:
        return self.topology.devices * self.whole_seconds / 3600


@dataclass(frozen=True)
class Series:
    """One strategy at one batch."""

    section: Section
    strategy: str
    like: CaseRecord
    training: costs.Training
    forecasts: Sequence[Forecast]
    declined: Sequence[str]
    rests_on: str
    useful_up_to: Topology | None  # None: all the way, or only one node was forecast
    helps_all_the_way: bool

    @property
    def kind(self) -> tuple[object, ...]:
        return _kind(self.section)


def point_of(record: CaseRecord) -> Point | None:
    if not (record.epoch_seconds and record.steps_per_epoch and record.global_batch):
        return None
    seconds, devices = record.epoch_seconds / record.steps_per_epoch, record.topology.devices
    compute = seconds if devices == 1 else None
    if devices > 1 and (parts := record.breakdown):
        compute = seconds * (1 - parts.exposed_communication_us / parts.span_us)
    return Point(record.topology, record.global_batch / devices, seconds, compute)


def series(
    sections: Sequence[Section], checks: Sequence[CheckResult], topologies: Sequence[Topology]
) -> Iterator[Series]:
    """Sections that differ only in their batch are fitted together."""
    kin: defaultdict[tuple[object, ...], list[Cell]] = defaultdict(list)
    usable = {id(s): [cell for cell in s.ranked if point_of(cell.record)] for s in sections}
    for section in sections:
        kin[_kind(section)] += usable[id(section)]
    for section in sections:
        by_strategy = {cell.strategy: cell.record for cell in usable[id(section)]}
        if len(by_strategy) > 1:
            by_strategy.pop(BASELINE_STRATEGY, None)
        for strategy, like in by_strategy.items():
            cells = [c for c in kin[_kind(section)] if c.strategy in (strategy, BASELINE_STRATEGY)]
            # A run on one device alone says what its simplest spread would do.
            name = "ddp" if strategy == BASELINE_STRATEGY and not like.script else strategy
            yield _series(section, name, like, cells, _link(checks, like), topologies)


def _kind(section: Section) -> tuple[object, ...]:
    record = section.record
    alike = record.model, record.preset, record.precision, record.data
    return *alike, section.method, section.hardware, section.fingerprint


def _series(
    section: Section,
    strategy: str,
    like: CaseRecord,
    cells: Sequence[Cell],
    link: Link | None,
    topologies: Sequence[Topology],
) -> Series:
    points = [point for cell in cells if (point := point_of(cell.record))]
    is_ring = like.device == "cpu" or like.strategy not in _ALL_REDUCE
    model, training = StepModel(points, link, is_ring=is_ring), costs.Training.of(like)

    def batch_on(topology: Topology) -> float:
        assert like.global_batch
        sharing = topology if like.batch_mode == "global" else like.topology
        return like.global_batch / sharing.devices

    def at(topology: Topology) -> Forecast:
        one = Topology(nodes=1, per_node=1)
        prediction = model.predict(topology, batch := batch_on(topology))
        speed = batch * topology.devices / prediction.seconds
        alone = batch_on(one) / model.predict(one, batch_on(one)).seconds
        efficiency = speed / alone / topology.devices
        return Forecast(topology, prediction, speed, efficiency, training.samples / speed)

    forecasts, declined = [], []
    for topology in topologies:
        try:
            if why := _obstacle(like, topology):
                declined.append(f"{topology}: {why}")
            else:
                forecasts.append(at(topology))
        except NeedsRun as needed:
            declined.append(f"{topology}: {_advice(like, needed.topology)}")

    def useful_up_to() -> Topology | None:
        per_node = max(each.topology.per_node for each in forecasts)
        nodes = (2**power for power in range(MOST_NODES.bit_length()))
        ladder = [Topology(nodes=1, per_node=2**n) for n in range((per_node - 1).bit_length())]
        ladder += [Topology(nodes=count, per_node=per_node) for count in nodes]
        speeds = {}
        for topology in (each for each in ladder if not _obstacle(like, each)):
            with suppress(NeedsRun):
                speeds[topology] = at(topology).samples_per_second
        # A second node may cost more than it gives and a fourth still pay: the last gain counts.
        best, end = 0.0, None
        for topology, speed in speeds.items():
            if speed > best * (1 + WORTHWHILE_GAIN):
                best, end = speed, topology
        return None if end == ladder[-1] else end

    has_nodes = any(forecast.topology.nodes > 1 for forecast in forecasts)
    end = useful_up_to() if has_nodes else None
    return Series(
        section,
        strategy,
        like,
        training,
        forecasts,
        declined,
        _basis(cells, link),
        end,
        has_nodes and not end,
    )


def _obstacle(like: CaseRecord, topology: Topology) -> str | None:
    if like.strategy == "dataparallel" and topology.nodes > 1:
        return "DataParallel cannot span nodes"
    if like.axis_titles:
        return f"{like.axis_titles[0]} sends activations, which the forecast does not model"
    parts = topology.devices * like.grad_accum
    if like.batch_mode == "global" and (like.global_batch or 0) % parts:
        return f"a global batch of {like.global_batch} does not divide into {parts} parts"
    return None


def _advice(like: CaseRecord, needed: Topology) -> str:
    why = "one node says little of several" if needed.nodes > 1 else "nothing shows what it costs"
    if needed.devices == 1:
        return (
            "there is no run on one device to tell compute from communication. Add one, or run "
            "again with --profiling"
        )
    strategy = "ddp" if like.strategy == BASELINE_STRATEGY else like.strategy
    option = f"--strategy {strategy} " * (not like.script)
    return f"{why}. Run it with {option}--topology {needed}"


def _link(checks: Sequence[CheckResult], like: CaseRecord) -> Link | None:
    """A ring is as fast as its slowest link."""
    between = [c for c in checks if c.kind == "between" and c.transfers and c.device == like.device]
    if not (between := [check for check in between if check.host in (like.hosts or ())] or between):
        return None
    hop = median((c.latency_seconds or 0) / (2 * (c.transfers[0].ranks - 1)) for c in between)
    once, each_part = _TRANSFERS.get(like.strategy.removesuffix("_offload"), (0, 0))
    sent = (like.gradient_bytes or 0) * (once + each_part * like.grad_accum)
    return Link(hop, sent / min(1e9 * (check.bus_gb_per_second or 0) for check in between) or None)


def _basis(cells: Sequence[Cell], link: Link | None) -> str:
    records = [cell.record for cell in cells]
    topologies = sorted({r.topology for r in records}, key=lambda t: (t.devices, t.nodes))
    batches = len({record.batch for record in records})
    parts = [
        f"{'imported ' * any(r.imported for r in records)}runs at {', '.join(map(str, topologies))}"
        + f", of {batches} batches" * (batches > 1)
    ]
    parts += ["their profiles"] * any(record.breakdown for record in records)
    if link:
        is_all = link.transfer_seconds and all(t.nodes == 1 for t in topologies)
        parts.append("the links' bandwidth, and the bytes sent" if is_all else "the links' latency")
    return "; ".join(parts)
