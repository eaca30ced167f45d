"""The report's plots. Each is drawn only where its figures were measured."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from matplotlib.axes import Axes

from epochbench import text
from epochbench.report import split, tables
from epochbench.report.analysis import scaling
from epochbench.report.analysis.forecast import Series
from epochbench.report.analysis.hardware import SharedCase
from epochbench.report.analysis.history import History
from epochbench.report.analysis.scaling import Cell, Section
from epochbench.report.blocks import Histories, Throughput
from epochbench.report.output.figure import Plot
from epochbench.results.split import StepSplit

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#000000")
_MARKERS = "osD^vP*X"
_MOST_BARS = 20
_MOST_SPLIT_BARS = 40
_MOST_RANKS = 8  # of one case
_MOST_TICKS = 8
_MOST_RUN_LABELS = 5
_LONGEST_LABEL = 30
_GREY = "#888888"


def of(subject: Throughput | Histories | Section | SharedCase) -> Iterator[Plot]:
    match subject:
        case SharedCase():
            times = {
                cell.record.hardware or "?": cell.record.epoch_seconds for cell in subject.cells
            }
            record = subject.reference.record
            title = f"Average {record.round_name} time by hardware"
            caption = f"{title}, for {record.model} as {subject.name}. Shorter is faster."
            yield from _bars(title, caption, "seconds", times)
        case Throughput() if subject.section.ranked:
            forecasts = [series for series in subject.forecasts if series.forecasts]
            yield from _main(subject.section.ranked, forecasts)
        case Histories():
            changed_first = sorted(subject.cases, key=lambda case: not case.changes)
            record = subject.cases[0].cells[0].record
            caption = f"The {record.round_name} time of {tables.subject(record)} in each saved run."
            yield Plot("History", caption, partial(_history, changed_first[: len(_COLOURS)]))
        case Section() if subject.ranked:
            yield from _step_split(subject.ranked)
            yield from _others(subject.ranked)


def _main(cells: Sequence[Cell], forecasts: Sequence[Series]) -> Iterator[Plot]:
    has_samples = all(cell.record.samples_per_second for cell in cells)
    caption = f"Throughput of {tables.subject(cells[0].record)}"
    if forecasts or len({cell.devices for cell in cells}) > 1:
        measure = "samples a second" if has_samples else "epochs an hour"
        if cells[0].record.times_tokens:
            measure = "tokens a second"
        caption += f", in {measure}, by the number of devices. The dashed line is ideal scaling."
        if forecasts:
            caption += " Crosses are forecasts, within their 80% interval."
        yield Plot("Throughput", caption, partial(_by_devices, cells, measure, forecasts=forecasts))
    elif len(cells) > 1 and has_samples:
        speeds = {cell.name: cell.record.samples_per_second for cell in cells}
        yield from _bars("Throughput", f"{caption}. Longer is faster.", "samples a second", speeds)


def _others(cells: Sequence[Cell]) -> Iterator[Plot]:
    model = cells[0].record.model
    if len({cell.devices for cell in cells}) > 1:
        title = f"Average {cells[0].record.round_name} time"
        caption = f"{title} of {model}, by the number of devices. Lower is faster."
        yield Plot(title, caption, partial(_by_devices, cells, "seconds"))
        if any(cell.record.speedup for cell in cells):
            caption = f"Speedup of {model}: its throughput over the baseline's."
            yield Plot("Speedup", caption, partial(_by_devices, cells, "speedup"))
            caption = f"Efficiency of {model}: its speedup as a share of the ideal speedup."
            yield Plot("Efficiency", caption, partial(_by_devices, cells, "efficiency, %"))
    peaks = {cell.name: cell.record.peak_memory_bytes for cell in cells}
    peaks_mib = {name: peak and peak / 2**20 for name, peak in peaks.items()}
    caption = f"Peak memory of {model}, on the device that needed most."
    yield from _bars("Peak memory", caption, "MiB a device", peaks_mib)
    profiled = [cell for cell in cells if cell.record.breakdown][:_MOST_BARS]
    if profiled:
        caption = (
            f"Where the profiled steps of {model} spent their time. Exposed communication is the "
            "part that no computation hid."
        )
        title = "Compute against communication"
        yield Plot(title, caption, partial(_shares, profiled), len(profiled))
    energies = {cell.name: cell.record.energy_wh for cell in cells}
    yield from _bars("Energy", f"The energy of the timed epochs of {model}.", "Wh", energies)
    curves = [cell for cell in cells if cell.record.epoch_losses]
    if curves:
        caption = (
            f"The mean training loss of {model} in each epoch, in each strategy's largest run."
        )
        yield Plot("Loss", caption, partial(_losses, curves))


def _step_split(cells: Sequence[Cell]) -> Iterator[Plot]:
    """A bar for each rank. Of many ranks, those that wait least and most stand for the rest."""
    bars: dict[str, StepSplit] = {}
    for cell in sorted(cells, key=lambda cell: (cell.devices > 1, -cell.devices)):
        splits = cell.record.step_split or ()
        ranks = sorted(range(len(splits)), key=lambda rank: splits[rank].waiting)
        del ranks[_MOST_RANKS // 2 : max(_MOST_RANKS, len(ranks)) - _MOST_RANKS // 2]
        if len(bars) + len(ranks) <= _MOST_SPLIT_BARS:
            bars |= {f"{cell.name[:20]}, rank {rank}": splits[rank] for rank in sorted(ranks)}
    caption = f"Where the mean step of {cells[0].record.model} goes, on each rank."
    if len(bars) < sum(len(cell.record.step_split or ()) for cell in cells):
        caption += " Only the largest runs are shown, with the ranks that wait least and most."
    if bars:
        yield Plot("Parts of a step", caption, partial(_draw_split, bars), len(bars))


def _draw_split(bars: dict[str, StepSplit], axes: Axes) -> None:
    left = [0.0] * len(bars)
    for (name, title), colour in zip(split.TITLES.items(), _COLOURS, strict=True):
        widths = [1e3 * getattr(parts, name) for parts in bars.values()]
        axes.barh(range(len(bars)), widths, left=left, color=colour, label=_label(title))
        left = [start + width for start, width in zip(left, widths, strict=True)]
    axes.set_yticks(range(len(bars)), [_label(name) for name in bars])
    axes.set(xlabel="milliseconds", xlim=(0, 1.02 * max(left)))
    axes.invert_yaxis()


def _label(name: str) -> str:
    # The space keeps matplotlib from hiding a name like `_net`.
    return " " + text.plain(name)[:_LONGEST_LABEL]


def _style(index: int) -> dict[str, Any]:
    return {"color": _COLOURS[index % len(_COLOURS)], "marker": _MARKERS[index % len(_MARKERS)]}


def _by_devices(
    cells: Sequence[Cell], measure: str, axes: Axes, forecasts: Sequence[Series] = ()
) -> None:
    """Lines run from the baseline through each best topology. Hollow marks are the others."""
    value: Callable[[Cell], Any] = {
        "samples a second": lambda cell: cell.record.samples_per_second,
        "tokens a second": lambda cell: cell.record.tokens_per_second,
        "epochs an hour": lambda cell: 3600 / cell.record.epoch_seconds,
        "seconds": lambda cell: cell.record.epoch_seconds,
        "speedup": lambda cell: cell.record.speedup,
        "efficiency, %": lambda cell: cell.record.efficiency and 100 * cell.record.efficiency,
    }[measure]

    def points(cells: Sequence[Cell]) -> tuple[list[int], list[Any]]:
        return [cell.devices for cell in cells], [value(cell) for cell in cells]

    for index, (strategy, ladder) in enumerate(scaling.best_at_each_size(cells).items()):
        others = [cell for cell in cells if cell.strategy == strategy and cell not in ladder]
        origin = [cell for cell in cells if cell is ladder[0].baseline and cell not in ladder]
        style = _style(index)
        marked = slice(len(origin), None)  # the baseline has a mark of its own
        axes.plot(*points(origin + ladder), label=_label(strategy), markevery=marked, **style)
        axes.plot(*points(others), ls="", mfc="none", **style)
        for series in forecasts:
            if series.strategy == strategy:
                _forecast(series, style["color"], axes)

    if len({(cell.strategy, cell.devices) for cell in cells}) < len(cells):
        axes.plot([], [], "o", color=_GREY, mfc="none", label=_label("slower topology"))
    if forecasts:
        axes.plot([], [], "x:", color=_GREY, label=_label("forecast"))
        axes.fill_between([], [], color=_GREY, alpha=0.2, lw=0, label=_label("its 80% interval"))

    predicted = {forecast.topology.devices for series in forecasts for forecast in series.forecasts}
    sizes = sorted({cell.devices for cell in cells} | predicted)
    start = min(cells, key=lambda cell: (cell.devices, cell.record.epoch_seconds))
    # ideal = first * (devices / first devices) ** power
    powers = {"efficiency, %": 0, "seconds": 0 if _time_stays(start) else -1}
    first = {"efficiency, %": 100, "speedup": 1}.get(measure) or value(start)
    ideal = [first * (size / start.devices) ** powers.get(measure, 1) for size in sizes]
    highest = axes.get_ylim()[1]
    axes.plot(sizes, ideal, "--", color=_GREY, label=_label("ideal"), zorder=1)
    axes.set_xscale("log", base=2)
    ticks = sizes if len(sizes) <= _MOST_TICKS else [2**n for n in range(sizes[-1].bit_length())]
    axes.set_xticks(ticks, list(map(str, ticks)))
    axes.minorticks_off()
    # The ideal must not flatten what was measured.
    top = min(1.05 * axes.get_ylim()[1], 1.5 * highest)
    axes.set(xlabel="devices", ylabel=measure, ylim=(0, top))


def _time_stays(cell: Cell) -> bool:
    """Whether more devices ideally take as long, as their step has more samples."""
    record = cell.record
    return bool(record.times_steps or record.script) and record.batch_mode != "global"


def _forecast(series: Series, colour: str, axes: Axes) -> None:
    ordered = sorted(series.forecasts, key=lambda forecast: forecast.topology.devices)
    sizes = [forecast.topology.devices for forecast in ordered]
    speeds = [forecast.samples_per_second for forecast in ordered]
    low, high = zip(*(forecast.speed_interval for forecast in ordered), strict=True)
    axes.plot(sizes, speeds, "x:", color=colour)
    axes.fill_between(sizes, low, high, color=colour, alpha=0.2, lw=0)
    axes.vlines(sizes, low, high, color=colour, alpha=0.4)  # one size makes no band


def _history(cases: Sequence[History], axes: Axes) -> None:
    """Runs are evenly spaced, as several often fall within minutes and the next a month later."""
    longest_first = sorted(cases, key=lambda case: -len(case.cells))
    all_cells = [cell for case in longest_first for cell in case.cells]
    runs = list({id(cell.run): cell.run for cell in all_cells if cell.run}.values())
    if all(run.time for run in runs):
        runs.sort(key=lambda run: run.time or 0)
    place = {id(run): index for index, run in enumerate(runs)}

    def points(cells: Sequence[Cell]) -> tuple[list[int], list[Any]]:
        places = [place[id(cell.run)] for cell in cells]
        return places, [cell.record.epoch_seconds for cell in cells]

    for index, case in enumerate(cases):
        axes.plot(*points(case.cells), label=_label(case.name), markersize=4, **_style(index))
    changed = [change.cell for case in cases for change in case.changes]
    if changed:
        ring: dict[str, Any] = {"color": "#D00000", "mfc": "none", "markersize": 12}
        axes.plot(*points(changed), "o", label=_label("changed beyond the noise"), **ring)
    ticks = range(0, len(runs), math.ceil(len(runs) / _MOST_RUN_LABELS))
    names = [f"{run.time:%Y-%m-%d}" if run.time else _label(run.name)[:12] for run in runs]
    axes.set_xticks(ticks, [names[tick] for tick in ticks], fontsize=8)
    seconds = f"seconds, average {cases[0].cells[0].record.round_name}"
    axes.set(xlabel="runs, in order", ylabel=seconds, ylim=(0, 1.1 * axes.get_ylim()[1]))


def _bars(title: str, caption: str, unit: str, values: dict[str, float | None]) -> Iterator[Plot]:
    known = sorted((value, name) for name, value in values.items() if value is not None)
    if len(known) > _MOST_BARS:
        caption += f" Only the {_MOST_BARS} smallest of {len(known)} are shown."
    del known[_MOST_BARS:]
    if known:
        yield Plot(title, caption, partial(_draw_bars, unit, known), len(known))


def _draw_bars(unit: str, known: Sequence[tuple[float, str]], axes: Axes) -> None:
    bars = axes.barh(range(len(known)), [value for value, _ in known], color=_COLOURS[0])
    axes.bar_label(bars, [text.figure(value) for value, _ in known], padding=3)
    axes.set_yticks(range(len(known)), [_label(name) for _, name in known])
    axes.set(xlabel=unit, xmargin=0.15)
    axes.invert_yaxis()


def _shares(cells: Sequence[Cell], axes: Axes) -> None:
    breakdowns = [cell.record.breakdown for cell in cells if cell.record.breakdown]
    layers = {
        "compute": "compute_us",
        "exposed communication": "exposed_communication_us",
        "idle": "idle_us",
    }
    left = [0.0] * len(breakdowns)
    for (name, field), colour in zip(layers.items(), (*_COLOURS[:2], "#cccccc"), strict=True):
        shares = [100 * getattr(breakdown, field) / breakdown.span_us for breakdown in breakdowns]
        axes.barh(range(len(breakdowns)), shares, left=left, color=colour, label=_label(name))
        left = [start + share for start, share in zip(left, shares, strict=True)]
    axes.set_yticks(range(len(cells)), [_label(cell.name) for cell in cells])
    axes.set(xlabel="% of the profiled steps", xlim=(0, 100))
    axes.invert_yaxis()


def _losses(cells: Sequence[Cell], axes: Axes) -> None:
    """Each strategy's largest run."""
    for index, ladder in enumerate(scaling.best_at_each_size(cells).values()):
        losses = ladder[-1].record.epoch_losses or []
        epochs = range(1, len(losses) + 1)
        axes.plot(epochs, losses, label=_label(ladder[-1].name), **_style(index))  # type: ignore[arg-type]
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    axes.set(xlabel="epoch", ylabel="mean loss")
