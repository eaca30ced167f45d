"""Renders a report as terminal text, Markdown, HTML, CSV or JSON."""

import base64
import csv
import hashlib
import io
import json
import re
import sys
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from epochbench import text
from epochbench.report.blocks import Answer, Block, Code, Heading, Note, Plots, Points, Table, Terms
from epochbench.results.storage.writer import strict_json

_WIDTH = 100


class Image(NamedTuple):
    title: str
    caption: str
    number: int
    svg: bytes
    link: str | None  # the PNG's path, from the report's folder


Images = Mapping[int, Sequence[Image]]  # by the position of their `Plots` block


def terminal(blocks: Sequence[Block], *, wrap: bool = True) -> str:
    """pytest's summary is not wrapped, so that a log can be searched for a remark."""
    width = _WIDTH if wrap else sys.maxsize
    paragraph = textwrap.TextWrapper(width, break_on_hyphens=False)
    point = textwrap.TextWrapper(width, "- ", "  ", break_on_hyphens=False)

    def lines(block: Block) -> Iterator[str]:
        match block:
            case Heading():
                title = text.plain(block.text)
                yield title
                yield "=" * len(title)
            case Answer() | Note():
                yield from paragraph.wrap(text.plain(block.text))
            case Points():
                for item in block.items:
                    yield from point.wrap(text.plain(item))
            case Terms():
                for term, meaning in block.meanings.items():
                    yield from point.wrap(text.plain(f"{term}: {meaning}"))
            case Table():
                if block.number:
                    yield from paragraph.wrap(text.plain(f"Table {block.number}: {block.caption}"))
                    yield ""
                yield from text.table(block.header, block.rows, text_columns=block.text_columns)
            case Code():
                yield from _indented(block)

    return "\n\n".join(filter(None, ("\n".join(lines(block)) for block in blocks))) + "\n"


def markdown(blocks: Sequence[Block], images: Images, title: str) -> str:
    def lines(position: int, block: Block) -> list[str]:
        match block:
            case Heading():
                return [f"## {escaped(block.text)}"]
            case Answer():
                return [f"**{escaped(block.text)}**"]
            case Note():
                return [escaped(block.text)]
            case Points():
                return [f"- {escaped(item)}" for item in block.items]
            case Terms():
                meanings = block.meanings.items()
                return [f"- **{term}.** {escaped(meaning)}" for term, meaning in meanings]
            case Table():
                caption = f"**Table {block.number}:** {escaped(block.caption)}"
                return [caption, "", *markdown_table(block)]
            case Code():
                return _indented(block)  # unlike a fence, nothing inside can end it
            case Plots():
                figures = (
                    f"![{escaped(image.title)}]({quote(image.link)})\n\n"
                    f"**Figure {image.number}:** {escaped(image.caption)}"
                    for image in images.get(position, ())
                    if image.link
                )
                return ["\n\n".join(figures)]

    parts = ("\n".join(lines(position, block)) for position, block in enumerate(blocks))
    return "\n\n".join([f"# {escaped(title)}", *filter(None, parts)]) + "\n"


def markdown_table(table: Table) -> list[str]:
    def row(cells: Sequence[str]) -> str:
        return f"| {' | '.join(map(escaped, cells))} |"

    is_text = map(table.is_text, range(len(table.header)))
    rule = "".join("|---" if left else "|--:" for left in is_text) + "|"
    return [row(table.header), rule, *map(row, table.rows)]


def _indented(code: Code) -> list[str]:
    return [f"    {text.plain(line)}".rstrip() for line in code.lines]


def escaped(plain: str) -> str:
    """Markdown's own characters, less an underscore within a word, which means nothing."""
    special = r"[\\`*\[\]|~#$!]|(?<![^\W_])_|_(?![^\W_])|^[-+]|:(?=//)"
    marked = re.sub(special, r"\\\g<0>", text.plain(plain))
    return marked.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def html(blocks: Sequence[Block], images: Images, title: str) -> str:
    import jinja2

    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    named = [
        (type(block).__name__, block, images.get(position, ()))
        for position, block in enumerate(blocks)
    ]
    script = Path(__file__).with_name("sort.js").read_bytes()
    digest = hashlib.sha256(script).digest()  # the page's policy lets only this script run
    page = environment.get_template("report.html")
    return page.render(title=title, blocks=named, script=script.decode(), digest=digest)


def as_json(records: Sequence[Mapping[str, Any]]) -> str:
    blank = dict.fromkeys(name for record in records for name in record)
    return strict_json([{**blank, **record} for record in records]).decode() + "\n"


def as_csv(records: Sequence[Mapping[str, Any]]) -> str:
    def cell(value: Any) -> Any:
        if isinstance(value, list | tuple | dict):
            return json.dumps(value, ensure_ascii=False)
        return text.spreadsheet_text(value) if isinstance(value, str) else value

    output = io.StringIO()
    names = list(dict.fromkeys(name for record in records for name in record))
    writer = csv.writer(output, lineterminator="\n")
    writer.writerow(map(cell, names))
    for record in records:
        writer.writerow(cell(record.get(name)) for name in names)
    return output.getvalue()
