"""Renders a report as a LaTeX document, whose tables can be copied into another."""

import re
from collections.abc import Iterator, Sequence

from epochbench import text
from epochbench.report.blocks import Answer, Block, Code, Heading, Note, Plots, Points, Table, Terms
from epochbench.report.output.formats import Image, Images

_ROWS_ON_A_PAGE = 40
_CHARACTERS_ON_A_LINE = 118  # of \footnotesize, with each gap between columns as two
# \captionof is as in the caption package. Nothing floats, so each table stays beside its remarks.
_PREAMBLE = r"""\documentclass{article}
\usepackage[T1]{fontenc}
\IfFileExists{lmodern.sty}{\usepackage{lmodern}}{}
\usepackage[margin=2cm]{geometry}
\usepackage{array}
\usepackage{graphicx}
\makeatletter
\providecommand{\captionof}[1]{\def\@captype{#1}\caption}
\makeatother
\setlength{\parindent}{0pt}
\setlength{\parskip}{1ex}
\setlength{\tabcolsep}{4pt}
\setlength{\abovecaptionskip}{4pt}
\setlength{\belowcaptionskip}{4pt}
\setlength{\emergencystretch}{3em}
\raggedbottom"""
_SPECIAL = str.maketrans(
    {char: rf"\{char}" for char in "&%$#_{}"}
    | {char: f"{{{char}}}" for char in "[]*"}  # after \\ or \item, they would be options
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$"}
)


def render(blocks: Sequence[Block], images: Images, title: str) -> str:
    def lines(position: int, block: Block) -> Iterator[str]:
        match block:
            case Heading():
                yield rf"\subsection*{{{_escaped(block.text)}}}"
            case Answer():
                yield rf"\textbf{{{_escaped(block.text)}}}"
            case Note():
                yield _escaped(block.text)
            case Points() if block.items:
                items = (rf"\item {_escaped(item)}" for item in block.items)
                yield from (r"\begin{itemize}\setlength{\itemsep}{0pt}", *items, r"\end{itemize}")
            case Terms():
                for term, meaning in block.meanings.items():
                    yield rf"\textbf{{{_escaped(term)}.}} {_escaped(meaning)}\par"
            case Table():
                yield from _table(block)
            case Code():  # not verbatim, which a line of the code could end
                spaced = (_escaped(line).replace(" ", "~") for line in block.lines)
                code = (rf"\mbox{{}}{line}\\" for line in spaced)  # the box keeps the indent
                yield from (r"{\ttfamily\footnotesize\noindent", *code, r"\par}")
            case Plots():
                yield from _figures([image for image in images.get(position, ()) if image.link])

    parts = ("\n".join(lines(position, block)) for position, block in enumerate(blocks))
    heading = rf"\section*{{{_escaped(title)}}}"
    body = "\n\n".join([r"\begin{document}", heading, *filter(None, parts), r"\end{document}"])
    return "\n".join([_PREAMBLE, *_stand_ins(body), body]) + "\n"


def _stand_ins(body: str) -> Iterator[str]:
    """pdflatex stops at a character that it has no glyph for, so it gets the code point."""
    for char in sorted(set(re.findall(r"[^\0-\x7f]", body))):
        declare = rf"\DeclareUnicodeCharacter{{{ord(char):04X}}}{{[U+{ord(char):04X}]}}"
        is_known = rf"\ifcsname u8:\detokenize{{{char}}}\endcsname"
        yield rf"\ifdefined\DeclareUnicodeCharacter{is_known}\else{declare}\fi\fi"


def _figures(images: Sequence[Image]) -> Iterator[str]:
    """Two to a line."""
    for start in range(0, len(images), 2):
        yield r"\begin{center}"
        for index, image in enumerate(images[start : start + 2]):
            width = ".62" if len(images) == 1 else ".48"
            yield (
                r"\hfill" * index
                + rf"\begin{{minipage}}[t]{{{width}\linewidth}}\small\vspace{{0pt}}"
            )
            yield rf"\includegraphics[width=\linewidth]{{{image.link}}}"
            yield rf"\captionof{{figure}}{{{_escaped(image.caption)}}}"
            yield r"\end{minipage}%"
        yield r"\end{center}"


def _table(table: Table) -> Iterator[str]:
    """A table that is too wide or too long for a page is set in parts, under one caption."""
    widths = [
        max(len(title.split(" ")[0]), len(title) // 2, *(len(row[column]) for row in table.rows))
        for column, title in enumerate(table.header)
    ]
    is_prose = table.text_columns == len(table.header)
    groups = [list(range(len(widths)))] if is_prose else _column_groups(table, widths)
    rows_in_a_part = 8 if is_prose else _ROWS_ON_A_PAGE
    caption = [rf"\captionof{{table}}{{{_escaped(table.caption)}}}"]
    for columns in groups:
        sides = ["l" if table.is_text(column) else "r" for column in columns]
        if _width(columns, widths) > _CHARACTERS_ON_A_LINE:
            sides = _wrapped(sides, [widths[column] for column in columns])
        header = " & ".join(_title(table, column) for column in columns)
        for start in range(0, len(table.rows), rows_in_a_part):
            yield from (r"\begin{center}\begin{minipage}{\linewidth}\centering\small", *caption)
            caption = []
            yield r"\footnotesize\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
            yield from (rf"\begin{{tabular}}{{{''.join(sides)}}}", r"\hline", rf"{header} \\\hline")
            for row in table.rows[start : start + rows_in_a_part]:
                yield " & ".join(_breakable(row[column]) for column in columns) + r" \\"
            yield from (r"\hline", r"\end{tabular}}", r"\end{minipage}\end{center}")


def _width(columns: Sequence[int], widths: Sequence[int]) -> int:
    return sum(widths[column] + 2 for column in columns)


def _column_groups(table: Table, widths: Sequence[int]) -> list[list[int]]:
    """Each group begins with the columns that name a row. The first also has the verdicts."""
    names = list(range(max(1, table.text_columns)))
    verdicts = [] if table.header[-1] else [len(widths) - 1]
    groups: list[list[int]] = [[]]
    for column in range(len(names), len(widths) - len(verdicts)):
        fixed = names + verdicts if len(groups) == 1 else names
        if groups[-1] and _width([*fixed, *groups[-1], column], widths) > _CHARACTERS_ON_A_LINE:
            groups.append([])
        groups[-1].append(column)
    return [names + groups[0] + verdicts, *(names + group for group in groups[1:])]


def _wrapped(sides: Sequence[str], widths: Sequence[int]) -> list[str]:
    """The long columns of text share the room that the others leave."""
    is_long = [side == "l" and width > 26 for side, width in zip(sides, widths, strict=True)]
    used = sum(2 if long else width + 2 for long, width in zip(is_long, widths, strict=True))
    share = max(0.15, (1 - used / _CHARACTERS_ON_A_LINE) / max(1, sum(is_long)))
    paragraph = rf">{{\raggedright\arraybackslash}}p{{{share:.2f}\linewidth}}"
    return [paragraph if long else side for long, side in zip(is_long, sides, strict=True)]


def _title(table: Table, column: int) -> str:
    """On two lines, where it is much wider than its figures."""
    title = table.header[column]
    widest = max(len(row[column]) for row in table.rows)
    if " " not in title or len(title) <= widest + 2 or table.is_text(column):
        return _escaped(title)
    gaps = [index for index, char in enumerate(title) if char == " "]
    gap = min(gaps, key=lambda index: abs(index - len(title) / 2))
    return rf"\shortstack[r]{{\strut {_escaped(title[:gap])}\\{_escaped(title[gap + 1 :])}}}"


def _breakable(cell: str) -> str:
    """A long path or list may break after a slash or a comma."""
    escaped = _escaped(cell)
    return re.sub(r"[/,](?=\S)", r"\g<0>\\allowbreak{}", escaped) if len(cell) > 26 else escaped


def _escaped(plain: str) -> str:
    return re.sub("-(?=-)", "-{}", text.plain(plain).translate(_SPECIAL))  # --repeats is no dash
