"""Takes a Markdown file apart into headings, lines of text and tables."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from markdown_it import MarkdownIt
from markdown_it.token import Token

from epochbench.importing import cells


class Record(NamedTuple):
    line: int
    cells: list[str]


class Heading(NamedTuple):
    level: int
    text: str


def parts(text: str) -> Iterator[Heading | str | list[Record]]:
    parser = MarkdownIt().enable(["table", "strikethrough"])
    parser.disable(["code", "reference", "html_block", "list"])  # they would swallow footnotes
    lines = text.split("\n")
    records: list[Record] | None = None
    level = 0
    for token in parser.parse(text):
        if token.type == "table_open":
            records = []
        elif token.type == "table_close" and records:
            yield records
            records = None
        elif token.type in ("heading_open", "heading_close"):
            level = int(token.tag[1]) if token.nesting > 0 else 0
        elif token.type == "tr_open" and token.map and records is not None:
            records.append(Record(token.map[1], []))
        elif token.type == "inline" and records:
            records[-1].cells.append(_text(token))
        elif token.type == "tr_close" and records:
            records[-1].cells.extend(_dropped(lines[records[-1].line - 1], len(records[-1].cells)))
        elif token.type == "inline" and level:
            yield Heading(level, _text(token))
        elif token.type == "inline":
            yield from _text(token).splitlines()


def _dropped(line: str, width: int) -> list[str]:
    """The cells beyond the header's, which Markdown leaves out without a word."""
    return list(map(cells.clean, re.split(r"(?<!\\)\|", line.strip("> \t").strip("|"))[width:]))


def _text(inline: Token) -> str:
    """A superscript becomes a footnote's mark, and what is struck out is left out."""
    pieces = []
    is_struck = False
    for part in inline.children or ():
        tag = ""
        if part.type == "html_inline":
            tag = re.split(r"(?<=\w)\W", part.content.lower())[0].lstrip("<")
        if part.type in ("s_open", "s_close") or tag.lstrip("/") in ("s", "del", "strike"):
            is_struck = part.type == "s_open" or tag[:1] in ("s", "d")
        elif part.type.endswith("break") or tag == "br":
            pieces.append("\n")
        elif part.type == "html_inline":
            pieces.append({"sup": "[^", "/sup": "]", "sub": "[^", "/sub": "]"}.get(tag, ""))
        elif not is_struck:
            pieces.append(part.content)
    return cells.clean("".join(pieces))
