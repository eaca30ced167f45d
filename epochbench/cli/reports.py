"""`epochbench report` and `epochbench forecast`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from epochbench.cli.runs import RUN, STORAGE, Storage, warn
from epochbench.errors import InputError
from epochbench.report.analysis.intervals import DEFAULT_FAILURE_HOURS

if TYPE_CHECKING:
    from epochbench.report.publish import Request
    from epochbench.results.storage.saved import SavedRun

Runs = Annotated[list[str] | None, Argument(help=f"{RUN} Default: all.")]
Form = Annotated[
    str | None,
    Option("--format", help="terminal, md, csv, json, html or tex. Default: --output's suffix."),
]
Output = Annotated[Path | None, Option(help="Default: standard output.")]
PlotFolder = Annotated[Path | None, Option(help="Save the plots here, as PNG and SVG.")]
Price = Annotated[
    list[str] | None, Option(help="Of a device-hour: 2.50, or by hardware: a100=2.50,t4=0.35.")
]
Title = Annotated[str | None, Option(help="The heading of the whole.")]
_SUFFIXES = {"htm": "html", "markdown": "md", "latex": "tex", "txt": "terminal", "": "terminal"}


def report(
    runs: Runs = None,
    form: Form = None,
    output: Output = None,
    plots: PlotFolder = None,
    title: Title = None,
    price: Price = None,
    forecast: Annotated[
        str | None, Option(metavar="LIST", help="Add a forecast for these topologies.")
    ] = None,
    baseline: Annotated[
        str | None, Option(help="one-device, or smallest: each strategy's smallest run.")
    ] = None,
    against: Annotated[
        str | None, Option(help="The hardware to compare others with. Default: the slowest.")
    ] = None,
    failure_hours: Annotated[
        str, Option(metavar="HOURS", help="The mean time between failures, for checkpoints.")
    ] = f"{DEFAULT_FAILURE_HOURS:g}",
    storage: Storage = STORAGE,
) -> None:
    """Make scaling tables, findings and plots from saved runs."""
    from epochbench.plan.parsers import one_of, positive
    from epochbench.report import publish

    request = _request(form, output, plots, title, price, forecast)
    kind: Any = baseline and one_of(["one-device", "smallest"])(baseline)
    try:
        hours = positive(failure_hours)
    except InputError as error:
        raise InputError(f"--failure-hours: {error}") from None
    _write(publish.report(_load(runs, storage, output), request, kind, against, hours), output)


def forecast(
    topology: Annotated[str, Option(metavar="LIST", help="The sizes to predict, as in 4x4,8x4.")],
    runs: Runs = None,
    form: Form = None,
    output: Output = None,
    plots: PlotFolder = None,
    title: Title = None,
    price: Price = None,
    storage: Storage = STORAGE,
) -> None:
    """Predict the time and cost of topologies that were not run."""
    from epochbench.report import publish

    request = _request(form, output, plots, title, price, topology)
    _write(publish.forecast(_load(runs, storage, output), request), output)


def _request(
    form: str | None,
    output: Path | None,
    plots: Path | None,
    title: str | None,
    prices: list[str] | None,
    topologies: str | None,
) -> "Request":
    from epochbench.plan.parsers import list_of, one_of
    from epochbench.plan.topology import Topology
    from epochbench.report.publish import FORMATS, Request

    if not form:
        suffix = output.suffix.lower().lstrip(".") if output else ""
        if (form := _SUFFIXES.get(suffix, suffix)) not in FORMATS:
            warn(f".{suffix} is no format, so {output} gets terminal text. See --format.")
            form = "terminal"
    return Request(
        form=one_of(FORMATS)(_SUFFIXES.get(form.lower(), form)),
        title=title,
        prices=prices or [],
        topologies=[] if topologies is None else list_of(Topology.parse)(topologies),
        plot_folder=plots,
        report_folder=output.parent if output else Path(),
        warn=warn,
    )


def _load(runs: list[str] | None, storage: Path, output: Path | None) -> list["SavedRun"]:
    from epochbench.results.storage import saved

    loaded = saved.load(runs or [], storage, warn)
    stored = [*saved.stored(storage), *(run.path for run in loaded)]
    if output and output.resolve() in {path.resolve() for path in stored}:
        raise InputError(f"--output {output} is a saved run. Choose another name.")
    return loaded


def _write(content: str, output: Path | None) -> None:
    from epochbench import files

    if output:
        files.write_anywhere(output, content.encode(errors="replace"))
    else:
        sys.stdout.buffer.write(content.encode(errors="replace"))
