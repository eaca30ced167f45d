"""A cell's text, without what only decorates it."""

import re
import unicodedata

MISSING = {"", "-", "--", "---", "\N{EN DASH}", "\N{EM DASH}", "?"}
MISSING |= {"n/a", "#n/a", "n.a.", "na", "nan", "null", "none"}

_SUPERSCRIPTS = "⁰¹²³⁴⁵⁶⁷⁸⁹"
_SYMBOLS = rf"[*†‡§]+|[{_SUPERSCRIPTS}ᵃᵇᶜᵈᵉ]+|\[\^[^\]]{{1,20}}\]|\[(?:\d{{1,2}}|[a-c])\]"
# A mark ends a word. The star in `2*4` is none.
_MARK = re.compile(rf"(?:{_SYMBOLS})(?![^\W{_SUPERSCRIPTS}])")
_FOOTNOTE = re.compile(rf"\(?({_SYMBOLS})\)?:? ?(.+)")
_TO_DIGITS = str.maketrans(f"{_SUPERSCRIPTS}ᵃᵇᶜᵈᵉ", "0123456789abcde", "[^]")


def clean(cell: str) -> str:
    """Removes colour codes and invisible characters, and narrows full-width characters.

    Line breaks stay, so that they never join two numbers.
    """
    if cell.isascii() and cell.isalnum():
        return cell
    visible = re.sub(r"\x1b\[[\d;]*m|[\0\u200b\u200e\u200f\u2060\ufeff\ufe0f\xad]", "", cell)
    narrow = re.sub("[\uff01-\uff5e]", lambda wide: unicodedata.normalize("NFKC", wide[0]), visible)
    lines = (" ".join(line.split()) for line in unicodedata.normalize("NFC", narrow).split("\n"))
    return "\n".join(filter(None, lines))


def is_missing(cell: str) -> bool:
    return cell.lower() in MISSING


def is_figure(cell: str) -> bool:
    """Whether it begins as a number does."""
    return bool(re.match(r"[-+~≈<>$€£ ]{0,3}[.,]?\d", cell))


def without_marks(cell: str) -> str:
    """`120¹`, `120*` and `120[^1]` are all `120`."""
    unbolded = re.sub(r"^\*\*(.+)\*\*$", r"\1", cell)
    return re.sub(" +", " ", _MARK.sub(" ", unbolded)).strip()


def marks(cell: str) -> list[str]:
    return [mark.translate(_TO_DIGITS) for mark in _MARK.findall(cell)]


def footnote(line: str) -> tuple[str, str] | None:
    """The mark and the text of a line such as `¹ With a cold cache`."""
    match = _FOOTNOTE.fullmatch(line)
    return (match[1].translate(_TO_DIGITS), match[2]) if match else None
