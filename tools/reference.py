"""Rewrites the docs' tables of options and stored fields from their declarations: `make docs`."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from epochbench.plan.options import groups
from epochbench.results.metrics import METRICS

DOCS = Path(__file__).resolve().parents[1] / "docs"
_TABLE = re.compile(r"(?m)^(<!-- make docs: (.*) -->\n\n)(?:\|.*\n)*")


def rewritten(page: str) -> str:
    return _TABLE.sub(lambda found: found[1] + _table(found[2]), page)


def _table(name: str) -> str:
    if name == "metrics":
        rows = ([f"`{n}`", m.unit, m.better, m.meaning] for n, m in METRICS.items())
        return _markdown(["Field", "Unit", "Better", "Content"], rows)
    return _markdown(["Option", "Meaning", "Default"], _options(name))


def _options(group: str) -> Iterator[list[str]]:
    (options,) = (options for title, options in groups().items() if title.startswith(group))
    for flags, option, default in options:
        usage = ", ".join(f"`{flag} {option.metavar or ''}".strip() + "`" for flag in flags)
        yield [usage, option.help, default or ""]


def _markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    lines.insert(1, "|---" * len(header) + "|")
    return "\n".join([*lines, ""])


if __name__ == "__main__":
    for path in DOCS.glob("*.md"):
        path.write_text(rewritten(path.read_text()))
