"""What the text around a table says of its figures."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from epochbench.importing import titles

_WORD = r"(?:milli|micro)?seconds|minutes|hours|days|msecs?|ms|mins|secs|hrs|[µμ]s"
_SHORT = rf"{_WORD}|second|minute|min|sec|s|h|us|hh?:mm(?::ss)?|mm:ss"
_PER = r"(?: ?/ ?| per | an? | each )"
_ROUND = r"(?:epoch|step|iteration|iter|it|batch)\b"
_FIGURES = r"(?:tim(?:e|ing)s?|durations?|runtimes?|all|everything|figures|values|numbers|results)"
# As in `Times are in ms`, `Results (ms)`, `Unit: ms` and `ms/step`, but not `GPU(s)` or `3 s/step`.
_STATED_UNIT = re.compile(
    rf"(?:(?:^|\b{_FIGURES}\b[^.;]{{0,40}}[ (])in |units? ?[:=] ?|^|"
    rf"\b{_FIGURES}\b[\w /]{{0,20}} ?[(\[,:] ?)"
    rf"({_SHORT})(?=[)\].,;:/]| per |$)"
    rf"|(?<!\d )\b({_SHORT}){_PER}{_ROUND}"
)
_AMOUNTS = "few", "several", "many", "two", "three", "four", "five", "ten", "first"
# `took 3 hours` names no unit of the table. Any other mention may.
_MENTIONED_UNIT = re.compile(
    r"(?<![\d/])(?<!\d[ -])(?<!gpu[ -])"
    + "".join(f"(?<!{word} )" for word in _AMOUNTS)
    + rf"\b({_WORD}|minut[eio][ns]?|stunden|heures|horas|millisekunden)\b"
)
_OTHER_LANGUAGES = {"minut": "min", "stund": "h", "heure": "h", "horas": "h", "milli": "ms"}
_RATE = re.compile(
    rf"\b([a-z]+){_PER}(?:second|sec|s)\b((?:,? ?\(?{_PER}?|\W+)(?:per )?(?:gpu|device)\b)?"
)
_PER_DEVICE = re.compile(
    r"(?:throughputs?|figures|numbers|values|rates?)\W+(?:(?:is|are|given|reported) )*"
    r"per.(?:gpu|device)"
    r"|per.(?:gpu|device) (?:throughput|figures|numbers|values)"
)
_SCALE = re.compile(
    r"\b(?:in|of) (?:thousands|millions)|thousands of|[x\N{MULTIPLICATION SIGN}] ?1[,.]?000\b"
    r"|(?:per|for|/) ?\d[\d,]*k? (?:steps|iterations|iters|batches)|\bk ?(?:img|images|samples|tok)"
    r"|(?:samples|images|tokens|steps) ?(?:per |/|an? )(?:min|hour|h\b|day)|gpu.(?:hours|seconds)"
)
_TIME = rf"(?:times?|durations?|\b(?:{_SHORT}))\)?"
_ROLES = {
    "epoch_time": rf"{_TIME}(?: \(\w+\)| are| is)?{_PER}epoch"
    r"|epoch (?:time|duration)|per.epoch time",
    "step_time": rf"{_TIME}(?: \(\w+\)| are| is)?{_PER}(?:step|iter|it\b|batch)"
    r"|(?:step|iteration) time",
    "total_time": r"total (?:\w+ )?time",
}


class Statement(NamedTuple):
    units: frozenset[str]  # with `s` too, where a unit is only mentioned
    roles: frozenset[str]  # of a time or a throughput
    is_per_device: bool
    scale: str | None  # words that would multiply the figures, such as "in thousands"


def read(lines: Iterable[str]) -> Statement:
    units: set[str | None] = set()
    roles: set[str | None] = set()
    mentioned: set[str] = set()
    is_per_device = False
    scale = None
    for line in lines:
        words = line[:1000].lower().replace("_", " ")
        stated = {titles.unit("".join(found)) for found in _STATED_UNIT.findall(words)}
        of_line = {
            titles.unit(word) or _OTHER_LANGUAGES[word[:5]]
            for word in _MENTIONED_UNIT.findall(words)
        }
        mentioned |= of_line
        if stated:
            units |= stated | of_line
        roles |= {role for role, pattern in _ROLES.items() if re.search(pattern, words)}
        for counted, per_device in _RATE.findall(words):
            role = titles.read(f"{counted}/s", {}).role
            roles.add(role)
            is_per_device |= bool(role and per_device)
        is_per_device |= bool(_PER_DEVICE.search(words))
        scaled = _SCALE.search(words)
        scale = scale or (scaled and scaled[0])
    if mentioned and not units:
        units = {*mentioned, "s"}
    return Statement(
        frozenset(filter(None, units)), frozenset(filter(None, roles)), is_per_device, scale
    )
