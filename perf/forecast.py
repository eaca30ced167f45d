"""The forecast's errors on published step times, with each model left out of the fit in turn.

The table is scaling/t4-step-times.csv in the folder that EPOCHBENCH_REFERENCE_DATA names.
"""

import itertools
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import fmean, median, quantiles
from typing import NamedTuple

from epochbench.plan.topology import Topology
from epochbench.report.analysis.forecast import point_of
from epochbench.report.analysis.step_model import Constants, Point, StepModel
from epochbench.results.storage import saved
from perf.common import BIN, scratch, seconds_of

Models = dict[str, list[Point]]
Split = tuple[Callable[[Topology], bool], str]  # what is known, and what is asked

MAIN = "from 2x2 to 2x4, 4x4 and 8x4"
SPLITS: dict[str, Split] = {
    MAIN: (lambda t: t.nodes <= 2 and t.per_node <= 2, "2x4 4x4 8x4"),
    "from 2x2 to 12x4 and 16x4": (lambda t: t.nodes <= 2 and t.per_node <= 2, "12x4 16x4"),
    "from 2x4 to 4x4, 8x4 and 16x4": (lambda t: t.nodes <= 2, "4x4 8x4 16x4"),
    "from 4x4 to 8x4 and 16x4": (lambda t: t.nodes <= 4, "8x4 16x4"),
    "from 1x2 to 1x4": (lambda t: t.nodes == 1 and t.per_node <= 2, "1x4"),
}


class Miss(NamedTuple):
    error: float  # relative to the true time
    is_inside: bool
    width: float


def misses(points: Sequence[Point], split: Split, constants: Constants) -> Iterator[Miss]:
    is_known, asked = split
    model = StepModel([point for point in points if is_known(point.topology)], None, constants)
    for point in (point for point in points if str(point.topology) in asked.split()):
        seconds, (low, high), *_ = model.predict(point.topology, point.batch)
        yield Miss(abs(seconds / point.seconds - 1), low <= point.seconds <= high, high / low)


def fit(models: Models) -> Constants:
    """The least mean error across nodes, and then the main split's coverage nearest 80%."""

    def mean(figure: Callable[[Miss], float], constants: Constants, *splits: Split) -> float:
        each = (misses(points, s, constants) for points in models.values() for s in splits)
        return fmean(fmean(map(figure, found)) for found in each)

    across = [split for split in SPLITS.values() if split[1] != "1x4"]
    shapes = (Constants(each_node=hundredths / 100) for hundredths in range(6))
    best = min(shapes, key=lambda constants: mean(lambda miss: miss.error, constants, *across))
    spreads = (best._replace(spread=hundredths / 100) for hundredths in range(5, 30))
    return min(spreads, key=lambda c: abs(mean(lambda m: m.is_inside, c, SPLITS[MAIN]) - 0.8))


def show(what: str, found: Sequence[Miss]) -> None:
    errors = [miss.error for miss in found]
    print(
        f"  {what}: {len(found)} points, median error {median(errors):.0%}, 90th percentile "
        f"{quantiles(errors, n=10, method='inclusive')[-1]:.0%}, "
        f"{fmean(miss.is_inside for miss in found):.0%} inside intervals of up to "
        f"{math.ceil(100 * max(miss.width for miss in found)) / 100}x"
    )


def main() -> None:
    table = Path(os.environ.get("EPOCHBENCH_REFERENCE_DATA", "."), "scaling/t4-step-times.csv")
    if not table.is_file():
        sys.exit(f"There is no {table}. Set EPOCHBENCH_REFERENCE_DATA.")
    models: Models = {}
    with scratch() as folder:
        seconds_of(
            BIN / "epochbench", "import", table.resolve(), "--name=t4", f"--storage={folder}"
        )
        for record in saved.read(saved.find("t4", folder)).records:
            models.setdefault(record.model, []).extend(filter(None, [point_of(record)]))
    print(f"  on all models: {fit(models)}")
    fits = {name: fit({n: p for n, p in models.items() if n != name}) for name in models}
    for title, split in SPLITS.items():
        found = {name: list(misses(points, split, fits[name])) for name, points in models.items()}
        show(title, list(itertools.chain(*found.values())))
        for name in found if title == MAIN else ():
            show(f"  {name}", found[name])
