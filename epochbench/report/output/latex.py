"""Renders a report as a LaTeX document, whose tables can be copied into another as they are."""

import re
from collections.abc import Iterator, Sequence

from epochbench import text
from epochbench.report.blocks import Answer, Block, Code, Heading, Note, Plots, Points, Table
from epochbench.report.output.formats import Images

_ROWS_ON_A_PAGE = 40
_PREAMBLE = r"""\documentclass{article}
\usepackage[T1]{fontenc}
\usepackage[margin=2cm]{geometry}
\usepackage{graphicx}
\setlength{\parindent}{0pt}
\setlength{\parskip}{1ex}
\begin{document}"""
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
                yield from (r"\begin{itemize}", *items, r"\end{itemize}")
            case Table():
                for start in range(0, len(block.rows), _ROWS_ON_A_PAGE):
                    yield from _table(block, block.rows[start : start + _ROWS_ON_A_PAGE])
            case Code():  # not verbatim, which a line of the code could end
                code = (_escaped(line).replace(" ", "~") + r"\mbox{}\\" for line in block.lines)
                yield from (r"{\ttfamily\footnotesize\mbox{}\\", *code, "}")
            case Plots():
                links = (image.link for image in images.get(position, ()) if image.link)
                yield from (rf"\includegraphics[width=.48\linewidth]{{{link}}}" for link in links)

    parts = ("\n".join(lines(position, block)) for position, block in enumerate(blocks))
    heading = rf"\section*{{{_escaped(title)}}}"
    return "\n\n".join([_PREAMBLE, heading, *filter(None, parts), r"\end{document}"]) + "\n"


def _table(table: Table, rows: Sequence[Sequence[str]]) -> Iterator[str]:
    def row(cells: Sequence[str]) -> str:
        return " & ".join(map(_escaped, cells)) + r" \\"

    sides = ("l" if table.is_text(column) else "r" for column in range(len(table.header)))
    yield r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
    yield rf"\begin{{tabular}}{{{''.join(sides)}}}"
    yield from (r"\hline", row(table.header), r"\hline", *map(row, rows), r"\hline")
    yield "\\end{tabular}}\n"


def _escaped(plain: str) -> str:
    return re.sub("-(?=-)", "-{}", text.plain(plain).translate(_SPECIAL))  # --repeats is no dash
