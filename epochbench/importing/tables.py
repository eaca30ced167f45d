"""From files to tables whose columns have their roles."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from epochbench.errors import InputError
from epochbench.importing import columns, origins, sheet, titles, wide
from epochbench.importing.columns import Table
from epochbench.importing.sheet import Sheet


def read(paths: Sequence[Path], options: Sequence[str], stated: set[str]) -> list[Table]:
    """`options` are those of --column, and `stated` the roles that other options fill."""
    overrides = titles.parse_overrides(options)
    sheets: list[Sheet] = []
    overrides_by_path = {}
    header: list[str] = []
    for path in dict.fromkeys(paths):
        found = sheet.read(path, overrides)
        header += [title for source in found for title in source.header]
        long = [_long(source, overrides) for source in found]
        labelled, overrides_by_path[path] = origins.with_headings(long, overrides, stated)
        sheets += labelled
    sheets = origins.with_files(sheets, overrides, stated)
    header = list(dict.fromkeys(header + [title for source in sheets for title in source.header]))
    for title in titles.not_among(overrides, header):
        raise InputError(f"--column: there is no column {title!r}, only {', '.join(header)}.")
    tables = []
    for source in sheets:
        try:
            tables.append(columns.read(source, overrides_by_path[source.path], stated))
        except InputError as error:
            raise InputError(f"{source.path}: {error}") from None
    return tables


def _long(source: Sheet, overrides: titles.Overrides) -> Sheet:
    """Also gives each column a title, so that --column can name it."""
    try:
        header, rows = wide.as_long(source.header, source.rows, overrides)
    except InputError as error:
        raise InputError(f"{source.path}: {error}") from None
    header = [title or f"column {number}" for number, title in enumerate(header, start=1)]
    return replace(source, header=header, rows=rows)
