"""The forecast's errors on published step times, with each cluster left out of the fit in turn.

EPOCHBENCH_SIA_TRACES names the folder sia-simulator/traces in a clone of
github.com/siasosp23/artifacts. Its cluster `aws` is Pollux's T4s.
"""

import csv
import itertools
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple

from epochbench.plan.topology import Topology
from epochbench.report.analysis.compute_time import Point
from epochbench.report.analysis.step_model import Constants, NeedsRun, Prediction, StepModel

# Its other models are kept as a test, and must take no part in a fit.
MODELS = "bert", "cifar10", "ncf"
CLUSTERS = "aws", "azure", "dgx-ext", "quad", "rtx"  # `dgx` is the same machine as `dgx-ext`


class Split(NamedTuple):
    is_known: Callable[[Topology], bool]
    is_asked: Callable[[Topology], bool]
    is_strong: bool = False  # only one global batch is known


def _small(topology: Topology) -> bool:
    return topology.nodes <= 2 and topology.per_node <= 2


def _full(topology: Topology) -> bool:
    return topology.per_node in (4, 8) and topology.nodes <= 8


MAIN = "from 2x2 to 4 or 8 devices on up to 8 nodes"
T4_TARGET = "from 2x2 to 2x4, 4x4 and 8x4"
STRONG = "as the first, at one global batch"
SPLITS = {
    MAIN: Split(_small, _full),
    T4_TARGET: Split(_small, lambda t: str(t) in ("2x4", "4x4", "8x4")),
    "from 2x2 to 12x4 and 16x4": Split(_small, lambda t: t.nodes > 8 and t.per_node == 4),
    "from 2x4 to 8 devices a node": Split(
        lambda t: t.nodes <= 2 and t.per_node <= 4, lambda t: t.per_node == 8
    ),
    "from two full nodes to more": Split(
        lambda t: t.nodes <= 2, lambda t: t.nodes > 2 and t.per_node in (4, 8)
    ),
    STRONG: Split(_small, _full, is_strong=True),
}
WIDEST_ON_T4 = 1.8
GROWTHS = [
    Constants(local, network, each_node)
    for local in (1.3, 1.4, 1.5, 1.6, 1.7)
    for network in (1.0, 1.1, 1.2, 1.3)
    for each_node in (0.0, 0.005, 0.01, 0.015, 0.02, 0.025, 0.03)
]

Trial = tuple[StepModel, Point]  # what is known, and what is asked
Outcome = tuple[Prediction, Point]


def points_of(folder: Path, model: str, cluster: str) -> list[Point]:
    """The runs with as many devices on every node."""
    seconds = {}
    for kind in "scalability", "placements":
        with (folder / model / f"{kind}-{cluster}.csv").open() as file:
            for row in csv.DictReader(file):
                if kind == "placements":  # a digit for each node
                    nodes, per_node = len(row["placement"]), int(row["placement"][0])
                    is_uneven = len(set(row["placement"])) > 1
                else:
                    nodes = int(row["num_nodes"])
                    per_node, left_over = divmod(int(row["num_replicas"]), nodes)
                    is_uneven = left_over > 0
                if not is_uneven:
                    topology = Topology(nodes=nodes, per_node=per_node)
                    seconds[topology, int(row["local_bsz"])] = float(row["step_time"])
    return [
        Point(topology, batch, time, time if topology.devices == 1 else None)
        for (topology, batch), time in seconds.items()
    ]


def trials(points: Sequence[Point], split: Split) -> Iterator[Trial]:
    series = [points]
    if split.is_strong:  # the published batches are a factor of about sqrt(2) apart
        totals = [point.batch for point in points if point.topology.devices == 1]
        series = [
            [point for point in points if 0.9 < point.batch * point.topology.devices / total < 1.1]
            for total in totals
        ]
    for own in series:
        model = StepModel([point for point in own if split.is_known(point.topology)])
        yield from ((model, point) for point in own if split.is_asked(point.topology))


def outcomes(found: Sequence[Trial], constants: Constants) -> Iterator[Outcome]:
    for model, point in found:
        try:
            yield model.predict(point.topology, point.batch, constants), point
        except NeedsRun:
            continue


def log_error(outcome: Outcome) -> float:
    prediction, point = outcome
    return abs(math.log(prediction.seconds / point.seconds))


class Fitter:
    """Each cluster counts alike, and so does each of its models in each split."""

    def __init__(self, by_cluster: dict[str, list[list[Trial]]], narrow: list[Trial]) -> None:
        self._narrow = narrow
        self._trials = by_cluster
        self._errors = {
            (cluster, growth): fmean(fmean(map(log_error, outcomes(own, growth))) for own in models)
            for cluster, models in by_cluster.items()
            for growth in GROWTHS
        }

    def fit(self, clusters: Sequence[str]) -> Constants:
        """The least mean error. The spread then holds 80% of the steps that the network rules.

        It stops short where an interval of the narrow trials would be too wide. That looks at the
        runs that those trials know, and not at the times that they ask for.
        """
        best = min(GROWTHS, key=lambda growth: sum(self._errors[c, growth] for c in clusters))
        for hundredths in range(5, 60):
            wider = best._replace(spread=hundredths / 100)
            intervals = (prediction.interval for prediction, _ in outcomes(self._narrow, wider))
            if max(high / low for low, high in intervals) > WIDEST_ON_T4:
                break
            best = wider
            if self._share_inside(clusters, best) >= 0.8:
                break
        return best

    def _share_inside(self, clusters: Sequence[str], constants: Constants) -> float:
        shares = []
        for cluster in clusters:
            found = outcomes(list(itertools.chain(*self._trials[cluster])), constants)
            inside = [
                prediction.interval[0] <= point.seconds <= prediction.interval[1]
                for prediction, point in found
                if point.topology.nodes > 1 and prediction.seconds > 2 * prediction.compute_seconds
            ]
            if len(inside) >= 30:
                shares.append(fmean(inside))
        return fmean(shares)


def show(what: str, found: Sequence[Outcome]) -> None:
    errors = [abs(prediction.seconds / point.seconds - 1) for prediction, point in found]
    ends = [(*prediction.interval, point.seconds) for prediction, point in found]
    widths = [high / low for low, high, _ in ends]
    print(
        f"    {what}: {len(found)} points, median error {median(errors):.1%}, "
        f"{fmean(low <= true <= high for low, high, true in ends):.0%} inside, "
        f"intervals {median(widths):.2f}x wide and at most {max(widths):.2f}x"
    )


def main() -> None:
    folder = Path(os.environ.get("EPOCHBENCH_SIA_TRACES", "."))
    if not (folder / MODELS[0]).is_dir():
        sys.exit("Set EPOCHBENCH_SIA_TRACES. perf/forecast.py says to what.")
    points = {c: [points_of(folder, model, c) for model in MODELS] for c in CLUSTERS}
    by_split = {
        title: {c: [list(trials(own, split)) for own in points[c]] for c in CLUSTERS}
        for title, split in SPLITS.items()
    }
    fitted = [by_split[title] for title in SPLITS if title not in (T4_TARGET, STRONG)]
    by_cluster = {c: [own for split in fitted for own in split[c] if own] for c in CLUSTERS}
    fitter = Fitter(by_cluster, list(itertools.chain(*by_split[T4_TARGET]["aws"])))
    print(f"  fitted on all clusters: {fitter.fit(CLUSTERS)}\n  in use: {Constants()}")
    fits = {c: fitter.fit([other for other in CLUSTERS if other != c]) for c in CLUSTERS}
    for cluster, constants in fits.items():
        print(f"  without {cluster}: {constants}")
    for title, split in by_split.items():
        print(f"  {title}")
        for cluster in ["aws"] if title == T4_TARGET else CLUSTERS:
            own = list(itertools.chain(*split[cluster]))
            found = list(outcomes(own, fits[cluster]))
            if found:
                show(f"{cluster}, left out", found)
            if title in (MAIN, T4_TARGET):
                show(f"{cluster}, with the constants in use", list(outcomes(own, Constants())))
