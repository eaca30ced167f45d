"""Forecasts each model, strategy and batch of some saved runs at other topologies."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import median

from epochbench.plan import traffic
from epochbench.plan.case import BASELINE_STRATEGY
from epochbench.plan.topology import ONE_DEVICE, Topology
from epochbench.report.analysis import costs
from epochbench.report.analysis.compute_time import Point
from epochbench.report.analysis.scaling import WORTHWHILE_GAIN, Cell, Section
from epochbench.report.analysis.step_model import Link, NeedsRun, Prediction, StepModel
from epochbench.results.case_record import CaseRecord
from epochbench.results.check_result import CheckResult
from epochbench.results.speedup import efficiency

MOST_NODES = 64  # the search for the end of scaling stops here
WIDEST_USEFUL = 2  # an interval's long end over its short end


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
        shortest, longest = self.prediction.interval
        return samples / longest, samples / shortest

    @property
    def is_too_wide(self) -> bool:
        shortest, longest = self.prediction.interval
        return longest > WIDEST_USEFUL * shortest

    @property
    def device_hours(self) -> float:
        return self.topology.devices * self.whole_seconds / 3600


@dataclass(frozen=True)
class Series:
    """One strategy at one batch."""

    section: Section
    strategy: str
    like: CaseRecord  # a measured case, whose settings the forecasts share
    training: costs.Training
    forecasts: Sequence[Forecast]
    declined: Sequence[str]
    rests_on: str
    useful_up_to: Topology | None  # None: all the way, or only one node was forecast
    helps_as_far_as: Topology | None  # the largest that could be forecast, if it still helps

    @property
    def kind(self) -> tuple[object, ...]:
        return _kind(self.section)

    def narrowing_run(self, forecast: Forecast) -> str | None:
        """The options of the one run that would narrow an interval which is too wide to use."""
        run = forecast.prediction.narrowing_run
        if not (run and forecast.is_too_wide):
            return None
        if run.batch is None:
            return _options(self.like, run.topology)
        if self.like.script:
            return f"--topology 1x1, with a batch of {run.batch:.0f} in the script"
        return f"--strategy {BASELINE_STRATEGY} --batch {run.batch:.0f}"


def point_of(record: CaseRecord) -> Point | None:
    if not (record.epoch_seconds and record.steps_per_epoch and record.global_batch):
        return None
    step_seconds = record.epoch_seconds / record.steps_per_epoch
    devices = record.topology.devices
    compute_seconds = None
    if devices == 1:
        compute_seconds = step_seconds
    elif record.breakdown:
        waiting_share = record.breakdown.exposed_communication_us / record.breakdown.span_us
        compute_seconds = step_seconds * (1 - waiting_share)
    return Point(record.topology, record.global_batch / devices, step_seconds, compute_seconds)


def series(
    sections: Sequence[Section], checks: Sequence[CheckResult], topologies: Sequence[Topology]
) -> Iterator[Series]:
    """Sections that differ only in their batch are fitted together."""
    cells_by_kind: defaultdict[tuple[object, ...], list[Cell]] = defaultdict(list)
    for section in sections:
        cells_by_kind[_kind(section)] += _timed_cells(section)
    for section in sections:
        by_strategy = {cell.strategy: cell.record for cell in _timed_cells(section)}
        if len(by_strategy) > 1:
            by_strategy.pop(BASELINE_STRATEGY, None)
        for strategy, like in by_strategy.items():
            cells = [
                cell
                for cell in cells_by_kind[_kind(section)]
                if cell.strategy in (strategy, BASELINE_STRATEGY)
            ]
            # A workload that ran only on one device is forecast as ddp.
            name = "ddp" if strategy == BASELINE_STRATEGY and not like.script else strategy
            yield _series(section, name, like, cells, _link(checks, like), topologies)


def _timed_cells(section: Section) -> list[Cell]:
    """A search may choose another engine at each size, so its cases give no trend."""
    return [cell for cell in section.ranked if point_of(cell.record) and not cell.record.search]


def _kind(section: Section) -> tuple[object, ...]:
    record = section.record
    work = record.model, record.preset, record.precision, record.data
    return *work, section.method, section.hardware, section.fingerprint


class _Forecaster:
    def __init__(self, like: CaseRecord, cells: Sequence[Cell], link: Link | None) -> None:
        points = list(filter(None, (point_of(cell.record) for cell in cells)))
        is_ring = like.device == "cpu" or not traffic.between_nodes(like.strategy).can_use_tree
        self.training = costs.Training.of(like)
        self._like = like
        self._model = StepModel(points, link, is_ring=is_ring)

    def at(self, topology: Topology) -> Forecast:
        prediction, speed = self._predict(topology)
        _, baseline_speed = self._predict(ONE_DEVICE)
        share = efficiency(speed / baseline_speed, topology.devices, baseline_devices=1)
        return Forecast(topology, prediction, speed, share, self.training.samples / speed)

    def end_of_scaling(self, per_node: int) -> tuple[Topology | None, Topology | None]:
        """The last topology that gives a worthwhile gain, and the largest that was tried."""
        ladder = [Topology(nodes=1, per_node=2**n) for n in range((per_node - 1).bit_length())]
        ladder += [Topology(nodes=2**n, per_node=per_node) for n in range(MOST_NODES.bit_length())]
        best_speed = 0.0
        end = largest = None
        # A second node may cost more than it gives and a fourth still pay, so all are tried.
        for topology in ladder:
            if _obstacle(self._like, topology):
                continue
            with suppress(NeedsRun):
                speed = self.at(topology).samples_per_second
                largest = topology
                if speed > best_speed * (1 + WORTHWHILE_GAIN):
                    best_speed = speed
                    end = topology
        return end, largest

    def _predict(self, topology: Topology) -> tuple[Prediction, float]:
        """The step's time, and the samples a second."""
        like = self._like
        assert like.global_batch
        divided_among = topology if like.batch_mode == "global" else like.topology
        device_batch = like.global_batch / divided_among.devices
        prediction = self._model.predict(topology, device_batch)
        return prediction, device_batch * topology.devices / prediction.seconds


def _series(
    section: Section,
    strategy: str,
    like: CaseRecord,
    cells: Sequence[Cell],
    link: Link | None,
    topologies: Sequence[Topology],
) -> Series:
    forecaster = _Forecaster(like, cells, link)
    forecasts = []
    declined = []
    for topology in topologies:
        obstacle = _obstacle(like, topology)
        if obstacle:
            declined.append(f"{topology}: {obstacle}")
            continue
        try:
            forecasts.append(forecaster.at(topology))
        except NeedsRun as needed:
            declined.append(f"{topology}: {_advice(like, needed)}")

    end = largest = None
    if any(forecast.topology.nodes > 1 for forecast in forecasts):
        per_node = max(forecast.topology.per_node for forecast in forecasts)
        end, largest = forecaster.end_of_scaling(per_node)
    return Series(
        section=section,
        strategy=strategy,
        like=like,
        training=forecaster.training,
        forecasts=forecasts,
        declined=declined,
        rests_on=_basis(cells, link),
        useful_up_to=None if end == largest else end,
        helps_as_far_as=end if end == largest else None,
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


def _advice(like: CaseRecord, needed: NeedsRun) -> str:
    topology = needed.topology
    if needed.is_out_of_reach:
        return f"it is too far beyond the sizes that were run. It needs a run at {topology} or more"
    if topology.devices == 1:
        return (
            "there is no run on one device to tell compute from communication. Add one, or run "
            "again with --profiling"
        )
    why = "one node says little of several" if topology.nodes > 1 else "nothing shows what it costs"
    return f"{why}. Run it with {_options(like, topology)}"


def _options(like: CaseRecord, topology: Topology) -> str:
    strategy = "ddp" if like.strategy == BASELINE_STRATEGY else like.strategy
    option = "" if like.script else f"--strategy {strategy} "
    return f"{option}--topology {topology}"


def _link(checks: Sequence[CheckResult], like: CaseRecord) -> Link | None:
    """From the checks of links between nodes, and of the case's own nodes if there are any."""
    links = [
        check
        for check in checks
        if check.kind == "between" and check.transfers and check.device == like.device
    ]
    links = [check for check in links if check.host in (like.hosts or ())] or links
    if not links:
        return None
    # An all-reduce's latency is that of 2(n - 1) hops.
    hop_seconds = median(
        (check.latency_seconds or 0) / (2 * (check.transfers[0].ranks - 1)) for check in links
    )
    trained_bytes = like.gradient_bytes or 0  # a saved run has no size for frozen weights
    step_bytes = traffic.between_nodes(like.strategy).step_bytes(
        gradient_bytes=trained_bytes, weight_bytes=trained_bytes, passes=like.grad_accum
    )
    # A ring is as fast as its slowest link.
    bytes_per_second = min(1e9 * (check.bus_gb_per_second or 0) for check in links)
    return Link(hop_seconds, step_bytes / bytes_per_second or None)


def _basis(cells: Sequence[Cell], link: Link | None) -> str:
    """What a forecast rests on, in words."""
    records = [cell.record for cell in cells]
    topologies = sorted(
        {record.topology for record in records},
        key=lambda topology: (topology.devices, topology.nodes),
    )
    runs = f"runs at {', '.join(map(str, topologies))}"
    if any(record.imported for record in records):
        runs = f"imported {runs}"
    batches = len({record.batch for record in records})
    if batches > 1:
        runs += f", of {batches} batches"
    sources = [runs]
    if any(record.breakdown for record in records):
        sources.append("their profiles")
    if link and link.transfer_seconds and all(topology.nodes == 1 for topology in topologies):
        sources.append("the links' bandwidth, and the bytes sent")
    elif link:
        sources.append("the links' latency")
    return "; ".join(sources)
