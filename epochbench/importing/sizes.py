"""Finds the counts of nodes and devices in text such as `4 GPUs`, `2x4` or `DDP on 8x A100`."""

import re
from functools import lru_cache
from typing import NamedTuple

from epochbench.importing import names

_DEVICES = r"(?:gpu|device|card|rank|proc|processe|tpu|chip)s?(?![a-z])"
_NODES = r"(?:node|machine|host|server)s?(?![a-z])"
_COUNT = r"(?<![^\W_])(?<![.,])([1-9]\d{0,5})"
_TIMES = r" ?[x\N{MULTIPLICATION SIGN}*] ?"
_JOIN = rf"(?:{_TIMES}|[-_ ]?)"
# Each with the roles of its counts. Earlier patterns take their text from the later ones.
_PATTERNS = [
    (re.compile(pattern, re.IGNORECASE), roles.split())
    for pattern, roles in {
        rf"{_COUNT}{_JOIN}{_NODES}(?:{_TIMES}| of )(\d{{1,4}})(?:{_JOIN}{_DEVICES}|(?!\w))"
        rf"(?: each| per node|/node)?": "nodes devices_per_node",
        rf"{_COUNT}{_JOIN}{_DEVICES}(?: each| per node| a node| ?/ ?node)": "devices_per_node",
        rf"{_COUNT}{_JOIN}{_DEVICES}{_TIMES}(\d{{1,6}}){_JOIN}{_NODES}": "devices_per_node nodes",
        rf"{_COUNT}{_TIMES}(\d{{1,4}})(?:{_JOIN}{_DEVICES}|(?![^\W_]))": "nodes devices_per_node",
        rf"{_COUNT}n[-_ ]?(\d{{1,4}})g(?![^\W_])": "nodes devices_per_node",
        rf"{_COUNT}{_JOIN}{_NODES}": "nodes",
        rf"{_COUNT}{_JOIN}{_DEVICES}": "devices",
        rf"(?<![^\W_]){_NODES} ?[=:] ?(\d{{1,6}})": "nodes",
        rf"(?<![^\W_])n?(?:{_DEVICES}|world.size) ?[=:] ?(\d{{1,6}})": "devices",
    }.items()
]
# As in `8x A100` and `A100 x8`.
_OF_A_CARD = re.compile(
    rf"(?:^|(?<=[(,] )|(?<=\()){_COUNT}(?:{_TIMES}| (?=[a-z]))|{_TIMES}(\d{{1,3}})$", re.IGNORECASE
)


class Size(NamedTuple):
    counts: dict[str, int]  # by role
    rest: str  # the text without them


@lru_cache(maxsize=4096)
def find(text: str) -> Size:
    counts: dict[str, int] = {}
    rest = text
    for pattern, roles in _PATTERNS:
        match = pattern.search(rest[:200])
        if match and counts.keys().isdisjoint(roles) and not names.hardware_in(match[0]):
            counts |= dict(zip(roles, map(int, match.groups()), strict=True))
            rest = f"{rest[: match.start()]} {rest[match.end() :]}"
    of_card = _OF_A_CARD.search(rest.strip()[:200])
    card = _OF_A_CARD.sub("", rest.strip(), count=1)
    if of_card and names.hardware_in(card) and counts.keys() <= {"nodes"}:
        counts["devices_per_node" if counts else "devices"] = int(of_card[1] or of_card[2])
        rest = card
    return Size(counts, _trimmed(rest) if counts else text)


def _trimmed(rest: str) -> str:
    """Without what only joined the counts to the rest."""
    rest = re.sub(r"\([\s,]*\)|\[\s*\]", " ", rest)
    rest = re.sub(r"^[\s,_@/:-]+|(?:[\s,_@/:-]|\b(?:on|with|at|across)\b)+$", "", rest[:200])
    return " ".join(rest.split())
