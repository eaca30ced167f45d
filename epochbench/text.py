"""Figures and names as people read them."""

import math
from collections.abc import Sequence

from rich.cells import cell_len


def duration(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.0f} us"
    if seconds < 1:
        return f"{seconds * 1e3:.0f} ms" if seconds >= 0.01 else f"{seconds * 1e3:.1f} ms"
    if seconds < 100:
        return f"{seconds:.2f} s" if seconds < 10 else f"{seconds:.1f} s"
    minutes, second = divmod(round(seconds), 60)
    return f"{minutes // 60}h{minutes % 60:02}m" if minutes >= 60 else f"{minutes}m{second:02}s"


def estimate(seconds: float, interval: Sequence[float] | None) -> str:
    within = " to ".join(map(duration, interval)) if interval else "spread unknown"
    return f"{duration(seconds)} ({within})"


def clock_time(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    return f"{hours}:{minute:02}:{second:02}" if hours else f"{minute}:{second:02}"


def size(size_bytes: float) -> str:
    mib = size_bytes / 2**20
    return f"{mib:.0f} MiB" if mib < 10_000 else f"{mib / 1024:.1f} GiB"


def file_size(size_bytes: float) -> str:
    return size(size_bytes) if size_bytes >= 10 * 2**20 else f"{size_bytes / 1024:,.0f} KiB"


def device_time(hours: float) -> str:
    return f"{figure(hours)} device-hours"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def rate(gb_per_second: float) -> str:
    return (
        f"{figure(gb_per_second)} GB/s" if gb_per_second >= 1 else f"{gb_per_second * 1e3:.3g} MB/s"
    )


def plain(text: str) -> str:
    """One line that cannot steer a terminal."""
    return "".join(char if char.isprintable() else "?" for char in text.partition("\n")[0])


def encodable(text: str) -> str:
    """Paths that are not UTF-8 reach Python as lone surrogates, which JSON cannot carry."""
    return text.encode(errors="backslashreplace").decode()


def figure(value: float) -> str:
    if 0 < value < 1e-4:  # without an exponent
        return f"{value:.{1 - math.floor(math.log10(value))}f}"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def speedup(value: float | None, interval: Sequence[float] | None = None) -> str | None:
    if value is None:
        return None
    digits = 2 if value >= 0.1 else 3
    within = f" ({interval[0]:.{digits}f} to {interval[1]:.{digits}f})" if interval else ""
    return f"{value:.{digits}f}{within}"


def spreadsheet_text(text: str) -> str:
    """Keeps a spreadsheet from taking a name for a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def table(header: Sequence[str], rows: Sequence[Sequence[str]], *, text_columns: int) -> list[str]:
    """Text to the left and figures to the right, never cut to fit. A nameless column is text."""
    cells = [[plain(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]

    def line(row: Sequence[str]) -> str:
        padded = []
        for index, (cell, width) in enumerate(zip(row, widths, strict=True)):
            room = " " * (width - cell_len(cell))
            padded.append(cell + room if index < text_columns or not header[index] else room + cell)
        return "  ".join(padded).rstrip()

    return [line(cells[0]), "-" * cell_len(line(cells[0])), *map(line, cells[1:])]
