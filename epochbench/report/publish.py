"""`epochbench report` and `forecast`: from saved runs to text in one format, and plots."""

import itertools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from epochbench import files
from epochbench.errors import InputError
from epochbench.plan.topology import Topology
from epochbench.report import document, forecasts
from epochbench.report.analysis import costs, intervals, prices, scaling, seeds
from epochbench.report.analysis import forecast as forecasting
from epochbench.report.analysis.hardware import SharedCase, shared_cases
from epochbench.report.analysis.prices import Prices
from epochbench.report.analysis.scaling import Section
from epochbench.report.blocks import Block, Heading, Histories, Note, Plots, Table, Throughput
from epochbench.report.output import formats, latex
from epochbench.results.storage.saved import SavedRun

FORMATS = ("terminal", "md", "csv", "json", "html", "tex")
MOST_PLOTS = 18
_MOST_HARDWARE_PLOTS = 3
_FIRST_COLUMNS = "run", "id", "work", "epoch_seconds", "total_seconds"


@dataclass(frozen=True, kw_only=True)
class Request:
    form: str
    title: str | None
    prices: Sequence[str]
    topologies: Sequence[Topology]  # to forecast
    plot_folder: Path | None
    report_folder: Path
    warn: Callable[[str], None]


def report(
    runs: Sequence[SavedRun],
    request: Request,
    baseline: scaling.BaselineKind | None,
    against: str | None,
    failure_hours: float = intervals.DEFAULT_FAILURE_HOURS,
) -> str:
    sections = scaling.sections(runs, baseline)
    priced = _prices(sections, request)

    def blocks() -> Iterator[Block]:
        pooled = seeds.pooled(sections)
        predicted = _predicted(runs, pooled, request) if request.topologies else []
        shared = shared_cases(pooled, against)
        return document.blocks(runs, pooled, shared, priced, predicted, failure_hours)

    def records() -> Iterator[dict[str, Any]]:
        if request.topologies:
            raise InputError("CSV and JSON hold measurements alone. Use `epochbench forecast`.")
        shared_cases(sections, against)  # sets each cell's hardware_speedup
        yield from _records(sections, priced)
        for run in runs:
            yield from ({"run": run.name} | record.stored() for record in run.checkpoints)

    return _render(blocks, records, request)


def forecast(runs: Sequence[SavedRun], request: Request) -> str:
    sections = seeds.pooled(scaling.sections(runs, None))
    priced = _prices(sections, request)
    predicted = _predicted(runs, sections, request)
    declined = dict.fromkeys(
        f"no forecast of {series.like.model} for {why}."
        for series in predicted
        for why in series.declined
    )
    if not any(series.forecasts for series in predicted):
        raise InputError("\n".join(declined))

    def records() -> Iterator[dict[str, Any]]:
        for message in declined:
            request.warn(message)
        return forecasts.records(predicted, priced)

    return _render(lambda: forecasts.document(predicted, priced), records, request)


def _predicted(
    runs: Sequence[SavedRun], sections: Sequence[Section], request: Request
) -> list[forecasting.Series]:
    checks = [check for run in runs for check in run.checks]
    predicted = list(forecasting.series(sections, checks, request.topologies))
    if not predicted:
        raise InputError(
            "a forecast needs verified cases, or imported step times with their batch, and these "
            "runs have none."
        )
    models = {section.record.model for section in sections}
    for model in sorted(models - {series.like.model for series in predicted}):
        request.warn(f"no forecast of {model}: it has no verified case with a step time and batch.")
    return predicted


def _prices(sections: Sequence[Section], request: Request) -> Prices:
    hardware = list(dict.fromkeys(section.hardware for section in sections if section.valid))
    priced = prices.parse(request.prices, hardware)
    missing = [name for name in hardware if name not in priced]
    if priced and missing:
        request.warn(f"--price names no price for {'; '.join(missing)}.")
    return priced


def _records(sections: Sequence[Section], priced: Prices) -> Iterator[dict[str, Any]]:
    for section in sections:
        price = priced.get(section.hardware)
        for cell in section.every_cell:
            record = cell.record
            training = costs.Training.of(record) if record.rounds else None
            hours = training and training.device_hours(cell)
            yield (
                {name: getattr(record, name) for name in _FIRST_COLUMNS}
                | record.stored()
                | {
                    "hardware_speedup": cell.hardware_speedup,
                    "marks": cell.marks,
                    "serial_fraction": cell.serial_fraction,
                    "cost_of": training and training.name,
                    "device_hours": hours,
                    "cost": price.per_device_hour * hours if price and hours else None,
                }
            )


def _render(
    make_blocks: Callable[[], Iterator[Block]],
    make_records: Callable[[], Iterator[dict[str, Any]]],
    request: Request,
) -> str:
    form = request.form
    is_data = form in ("csv", "json")
    records = list(make_records()) if is_data else []
    blocks = list(_numbered(make_blocks())) if request.plot_folder or not is_data else []
    images = _draw(blocks, request) if request.plot_folder or form == "html" else {}
    if is_data:
        return formats.as_csv(records) if form == "csv" else formats.as_json(records)
    if form == "terminal":
        return formats.terminal([Heading(request.title), *blocks] if request.title else blocks)
    render = {"md": formats.markdown, "html": formats.html, "tex": latex.render}[form]
    return render(blocks, images, request.title or "epochbench report")


def _numbered(blocks: Iterator[Block]) -> Iterator[Block]:
    numbers = itertools.count(1)
    for block in blocks:
        yield block._replace(number=next(numbers)) if isinstance(block, Table) else block


def _draw(blocks: list[Block], request: Request) -> formats.Images:
    """Draws the `Plots` blocks. Where there would be too many, the main plots go first."""
    from epochbench.report.output import figure, plots  # matplotlib takes a second to import

    subjects = {
        position: block.subject for position, block in enumerate(blocks) if isinstance(block, Plots)
    }
    chosen: list[tuple[int, figure.Plot]] = []
    for kind in (SharedCase, Throughput, Histories, Section):
        wanted = [
            (position, plot)
            for position, subject in subjects.items()
            if isinstance(subject, kind)
            for plot in plots.of(subject)
        ]
        chosen += wanted[:_MOST_HARDWARE_PLOTS] if kind is SharedCase else wanted
    if len(chosen) > MOST_PLOTS:
        blocks.append(Note(f"A report has at most {MOST_PLOTS} plots. For more, name fewer runs."))
    chosen = sorted(chosen[:MOST_PLOTS], key=lambda pair: pair[0])

    images: dict[int, list[formats.Image]] = {}
    folder = request.plot_folder
    suffixes = ["svg", "png"] if folder else ["svg"]
    drawings = figure.render_all([plot for _, plot in chosen], suffixes)
    for number, ((position, plot), drawn) in enumerate(zip(chosen, drawings, strict=True), start=1):
        link = None
        if folder:
            stem = f"{number:02}-" + re.sub(r"[^a-z0-9]+", "-", plot.title.lower())
            for suffix, content in drawn.items():
                files.write_atomically(folder / f"{stem}.{suffix}", content)
            link = os.path.relpath(folder / f"{stem}.png", request.report_folder)
        image = formats.Image(plot.title, plot.caption, number, drawn["svg"], link)
        images.setdefault(position, []).append(image)
    return images
