"""The table of operators that a profiled rank ran, as text and as CSV."""

import csv
import io
from collections import Counter, defaultdict
from typing import Any

from epochbench import text

# Each column, and the attribute of torch's FunctionEventAvg that it sums.
_COLUMNS = {
    "self_device_time_us": "self_device_time_total",
    "device_time_us": "device_time_total",
    "self_cpu_time_us": "self_cpu_time_total",
    "cpu_time_us": "cpu_time_total",
    "self_device_memory_bytes": "self_device_memory_usage",
    "device_memory_bytes": "device_memory_usage",
    "self_cpu_memory_bytes": "self_cpu_memory_usage",
    "cpu_memory_bytes": "cpu_memory_usage",
    "flops": "flops",
    "calls": "count",
}
_NAME_WIDTH = 60


class Operators:
    def __init__(self, *, on_gpu: bool, memory: bool, flops: bool) -> None:
        absent = {"device": not on_gpu, "memory": not memory, "flops": not flops}
        left_out = [word for word, is_absent in absent.items() if is_absent]
        self._columns = [name for name in _COLUMNS if not any(word in name for word in left_out)]
        self._sums: defaultdict[str, Counter[str]] = defaultdict(Counter)

    def add(self, averages: Any) -> None:
        for row in averages:
            for column in self._columns:
                self._sums[row.key][column] += getattr(row, _COLUMNS[column]) or 0

    def as_csv(self) -> str:
        output = io.StringIO()
        rows = [[text.spreadsheet_text(name), *values] for name, values in self._rows()]
        csv.writer(output).writerows([["name", *self._columns], *rows])
        return output.getvalue()

    def as_text(self) -> str:
        rows = [
            [text.plain(name)[:_NAME_WIDTH], *(f"{value:,}" for value in values)]
            for name, values in self._rows()
        ]
        lines = text.table(["name", *self._columns], rows, text_columns=1)
        return "\n".join([f"Operators, sorted by {self._columns[0]}", "", *lines])

    def _rows(self) -> list[tuple[str, list[int]]]:
        rows = [
            (name, [round(sums[column]) for column in self._columns])
            for name, sums in self._sums.items()
        ]
        return sorted(rows, key=lambda row: -row[1][0])
