"""Sizes a plot, and renders it as SVG or PNG."""

import io
import math
import multiprocessing
import os
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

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
_MOST_WORKERS = 6  # a login node is shared


@dataclass(frozen=True)
class Plot:
    title: str
    caption: str  # what it shows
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
                image = io.BytesIO()
                figure.savefig(image, format=name, dpi=150)
                images[name] = image.getvalue()
            return images


def render_all(plots: Sequence[Plot], formats: Sequence[str]) -> list[dict[str, bytes]]:
    """On several cores, as each plot takes a few tenths of a second."""
    workers = max(1, min(len(plots), len(os.sched_getaffinity(0)), _MOST_WORKERS))
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork")) as pool:
        return list(pool.map(partial(Plot.render, formats=formats), plots))
