"""Renders a report as terminal text, Markdown, HTML, CSV or JSON."""

import base64
import csv
import io
import json
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from epochbench import text
from epochbench.analysis.scaling import Cell, Section
from epochbench.report.blocks import Block, Code, Heading, Note, Plots, Points, Table
from epochbench.results.storage import strict_json

TITLE = "epochbench report"
_WIDTH = 100


class Image(NamedTuple):
    title: str
    svg: bytes
    link: str | None  # the PNG's path, from the report's folder


Images = Mapping[int, Sequence[Image]]  # by the position of their `Plots` block


def terminal(blocks: Sequence[Block]) -> str:
    def lines(block: Block) -> Iterator[str]:
        match block:
            case Heading():
                yield from (title := text.plain(block.text), "=" * len(title))
            case Note():
                yield from textwrap.wrap(text.plain(block.text), _WIDTH, break_on_hyphens=False)
            case Points():
                for item in block.items:
                    yield from textwrap.wrap(
                        f"- {text.plain(item)}",
                        _WIDTH,
                        subsequent_indent="  ",
                        break_on_hyphens=False,
                    )
            case Table():
                yield from text.table(block.header, block.rows, text_columns=block.text_columns)
            case Code():
                yield from _indented(block)

    return "\n\n".join(filter(None, ("\n".join(lines(block)) for block in blocks))) + "\n"


def markdown(blocks: Sequence[Block], images: Images) -> str:
    def row(cells: Sequence[str]) -> str:
        return f"| {' | '.join(map(_escaped, cells))} |"

    def lines(position: int, block: Block) -> list[str]:
        match block:
            case Heading():
                return [f"## {_escaped(block.text)}"]
            case Note():
                return [_escaped(block.text)]
            case Points():
                return [f"- {_escaped(item)}" for item in block.items]
            case Table():
                is_text = (
                    i < block.text_columns or not name for i, name in enumerate(block.header)
                )
                rule = "".join("|---" if left else "|--:" for left in is_text) + "|"
                return [row(block.header), rule, *map(row, block.rows)]
            case Code():
                return _indented(block)  # unlike a fence, nothing inside can end it
            case Plots():
                found = images.get(position, ())
                return [f"![{_escaped(i.title)}]({quote(i.link)})" for i in found if i.link]

    parts = ("\n".join(lines(position, block)) for position, block in enumerate(blocks))
    return "\n\n".join([f"# {TITLE}", *filter(None, parts)]) + "\n"


def _indented(code: Code) -> list[str]:
    return [f"    {text.plain(line)}".rstrip() for line in code.lines]


def _escaped(plain: str) -> str:
    """Markdown's own characters, less an underscore within a word, which means nothing."""
    special = r"[\\`*\[\]|~#$!]|(?<![^\W_])_|_(?![^\W_])|^[-+]|:(?=//)"
    escaped = re.sub(special, r"\\\g<0>", text.plain(plain))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def html(blocks: Sequence[Block], images: Images) -> str:
    import jinja2

    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    named = [(type(block).__name__, block, images.get(i, ())) for i, block in enumerate(blocks)]
    return environment.get_template("report.html").render(title=TITLE, blocks=named)


def as_json(sections: Sequence[Section]) -> str:
    return strict_json(_records(sections)).decode() + "\n"


def as_csv(sections: Sequence[Section]) -> str:
    def cell(value: Any) -> Any:
        if isinstance(value, list | tuple | dict):
            return json.dumps(value, ensure_ascii=False)
        return text.spreadsheet_text(value) if isinstance(value, str) else value

    records, output = _records(sections), io.StringIO()
    names = list(dict.fromkeys(name for record in records for name in record))
    writer = csv.writer(output, lineterminator="\n")
    writer.writerows([map(cell, names), *([cell(r.get(name)) for name in names] for r in records)])
    return output.getvalue()


def _records(sections: Sequence[Section]) -> list[dict[str, Any]]:
    records = [_record(cell) for section in sections for cell in section.every_cell]
    blank = dict.fromkeys(name for record in records for name in record)
    return [blank | record for record in records]


def _record(cell: Cell) -> dict[str, Any]:
    row = cell.row
    saved = row.as_saved.get("null_reasons")
    reasons = dict(saved) if isinstance(saved, dict) else {}
    for name in ("speedup", "efficiency"):  # the report's own, against the baseline that it names
        reasons.pop(name, None)
        reasons |= {name: cell.no_speedup} if cell.no_speedup else {}
    return {
        "run": row.run,
        "id": row.id,
        "work": row.work,
        "epoch_seconds": row.epoch_seconds,
        "total_seconds": row.total_seconds,
        **row.as_saved,
        "baseline": cell.baseline and cell.baseline.id,
        "speedup": cell.speedup,
        "speedup_interval": cell.interval,
        "efficiency": cell.efficiency,
        "hardware_speedup": cell.hardware_speedup,
        "marks": cell.marks,
        "null_reasons": reasons,
    }
