"""The report's plots. Each is drawn only where its figures were measured."""

import io
import math
import multiprocessing
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from epochbench import text
from epochbench.report.analysis import scaling
from epochbench.report.analysis.scaling import Cell, Race, Section

_STYLE = {
    "text.parse_math": False,  # names are the user's text
    "svg.hashsalt": "epochbench",
    "font.size": 9,
    "ytick.labelsize": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "legend.frameon": False,
    "legend.fontsize": 8,
}
# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#000000")
_MARKERS = "osD^vP*X"
_MOST_BARS = 20
_MOST_WORKERS = 6  # a login node is shared
_LONGEST_LABEL = 30


@dataclass(frozen=True)
class Plot:
    title: str
    draw: Callable[[Axes], None]
    bars: int = 0

    def render(self, formats: Sequence[str]) -> dict[str, bytes]:
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
            warnings.filterwarnings("ignore", "Glyph .* missing")
            figure = Figure()
            axes = figure.add_subplot()
            axes.set_title(self.title, y=1)
            self.draw(axes)
            handles = axes.get_legend_handles_labels()[0]
            if handles:
                figure.legend(handles=handles, loc="lower center", ncols=3, columnspacing=1)
            # In inches. Having matplotlib work the margins out takes as long as the drawing.
            left = 1.9 if self.bars else 0.65
            below = 0.55 + 0.17 * math.ceil(len(handles) / 3)
            height = below + max(2.0, 0.22 * self.bars) + 0.35
            figure.set_size_inches(5, height)
            figure.subplots_adjust(left / 5, below / height, 0.96, 1 - 0.35 / height)
            images = {}
            for name in formats:
                figure.savefig(image := io.BytesIO(), format=name, dpi=150)
                images[name] = image.getvalue()
            return images


def render_all(plots: Sequence[Plot], formats: Sequence[str]) -> list[dict[str, bytes]]:
    """On several cores, as each takes a few tenths of a second."""
    workers = max(1, min(len(plots), len(os.sched_getaffinity(0)), _MOST_WORKERS))
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork")) as pool:
        return list(pool.map(partial(Plot.render, formats=formats), plots))


def of(subject: Section | Race) -> Iterator[Plot]:
    if isinstance(subject, Race):
        times = {cell.record.hardware or "?": cell.record.epoch_seconds for cell in subject.cells}
        yield from _bars("Average epoch time by hardware", "seconds", times)
        return
    cells = subject.ranked
    if len({cell.devices for cell in cells}) > 1:
        yield Plot("Average epoch time", partial(_by_devices, cells, "seconds"))
        if any(cell.record.speedup for cell in cells):
            yield Plot("Speedup", partial(_by_devices, cells, "speedup"))
            yield Plot("Efficiency", partial(_by_devices, cells, "efficiency, %"))
    if profiled := [cell for cell in cells if cell.record.breakdown][:_MOST_BARS]:
        yield Plot("Compute against communication", partial(_shares, profiled), len(profiled))
    yield from _bars("Energy", "Wh", {cell.name: cell.record.energy_wh for cell in cells})
    if curves := [cell for cell in cells if cell.record.epoch_losses]:
        yield Plot("Loss", partial(_losses, curves))


def _label(name: str) -> str:
    # The space keeps matplotlib from hiding a name like `_net`.
    return " " + text.plain(name)[:_LONGEST_LABEL]


def _style(index: int) -> dict[str, str]:
    return {"color": _COLOURS[index % len(_COLOURS)], "marker": _MARKERS[index % len(_MARKERS)]}


def _by_devices(cells: Sequence[Cell], measure: str, axes: Axes) -> None:
    """Lines run from the baseline through each best topology. Hollow marks are the others."""
    value: Callable[[Cell], float | None] = {
        "seconds": lambda cell: cell.record.epoch_seconds,
        "speedup": lambda cell: cell.record.speedup,
        "efficiency, %": lambda cell: cell.record.efficiency and 100 * cell.record.efficiency,
    }[measure]
    for index, (strategy, ladder) in enumerate(scaling.best_at_each_size(cells).items()):
        others = [cell for cell in cells if cell.strategy == strategy and cell not in ladder]
        origin = [cell for cell in cells if cell is ladder[0].baseline and cell not in ladder]
        for shown, look in (
            (origin + ladder, {"label": _label(strategy), "markevery": slice(len(origin), None)}),
            (others, {"ls": "", "mfc": "none"}),
        ):
            axes.plot([c.devices for c in shown], list(map(value, shown)), **_style(index), **look)  # type: ignore[arg-type]

    if len({(cell.strategy, cell.devices) for cell in cells}) < len(cells):
        axes.plot([], [], "o", color="#888888", mfc="none", label=_label("slower topology"))

    sizes = sorted({cell.devices for cell in cells})
    start = min(
        (c for c in cells if c.devices == sizes[0]), key=lambda c: c.record.epoch_seconds or 0
    )
    ideal = {
        "seconds": [(start.record.epoch_seconds or 0) * sizes[0] / size for size in sizes],
        "speedup": [size / sizes[0] for size in sizes],
        "efficiency, %": [100.0] * len(sizes),
    }[measure]
    axes.plot(sizes, ideal, "--", color="#888888", label=_label("ideal"), zorder=1)
    axes.set_xscale("log", base=2)
    axes.set_xticks(sizes, list(map(str, sizes)))
    axes.minorticks_off()
    axes.set(xlabel="devices", ylabel=measure, ylim=(0, None))


def _bars(title: str, unit: str, values: dict[str, float | None]) -> Iterator[Plot]:
    known = sorted((value, name) for name, value in values.items() if value is not None)
    del known[_MOST_BARS:]
    if known:
        yield Plot(title, partial(_draw_bars, unit, known), len(known))


def _draw_bars(unit: str, known: Sequence[tuple[float, str]], axes: Axes) -> None:
    bars = axes.barh(range(len(known)), [value for value, _ in known], color=_COLOURS[0])
    axes.bar_label(bars, [text.figure(value) for value, _ in known], padding=3)
    axes.set_yticks(range(len(known)), [_label(name) for _, name in known])
    axes.set(xlabel=unit, xmargin=0.15)
    axes.invert_yaxis()


def _shares(cells: Sequence[Cell], axes: Axes) -> None:
    parts = [part for cell in cells if (part := cell.record.breakdown)]
    layers = {
        "compute": "compute_us",
        "exposed communication": "exposed_communication_us",
        "idle": "idle_us",
    }
    left = [0.0] * len(parts)
    for (name, field), colour in zip(layers.items(), (*_COLOURS[:2], "#cccccc"), strict=True):
        shares = [100 * getattr(part, field) / part.span_us for part in parts]
        axes.barh(range(len(parts)), shares, left=left, color=colour, label=_label(name))
        left = [start + share for start, share in zip(left, shares, strict=True)]
    axes.set_yticks(range(len(cells)), [_label(cell.name) for cell in cells])
    axes.set(xlabel="% of the profiled steps", xlim=(0, 100))
    axes.invert_yaxis()


def _losses(cells: Sequence[Cell], axes: Axes) -> None:
    """Each strategy's largest run."""
    for index, ladder in enumerate(scaling.best_at_each_size(cells).values()):
        losses = ladder[-1].record.epoch_losses or []
        axes.plot(range(1, len(losses) + 1), losses, label=_label(ladder[-1].name), **_style(index))  # type: ignore[arg-type]
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    axes.set(xlabel="epoch", ylabel="mean loss")
