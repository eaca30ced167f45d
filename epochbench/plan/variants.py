"""`--vary NAME=A,B`: fills `{NAME}` in a script's command with each value."""

import csv
import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence

from epochbench import masking
from epochbench.errors import InputError

Axes = Mapping[str, Sequence[str]]  # each name's values

OUT = "{out}"  # the runner fills it with a fresh folder
MOST_VARIANTS = 1_000

_NAME = r"[A-Za-z_][\w-]*"
_PLACEHOLDER = re.compile(rf"\{{({_NAME})\}}")
# Within a longer word, such as "epoch-{epoch}.pt", braces may be the script's own.
_WHOLE_VALUE = re.compile(rf"(?:[\w.+-]+=)?{_PLACEHOLDER.pattern}")


def parse(options: Sequence[str]) -> Axes:
    """Messages quote no value, since one may be a secret."""
    axes: dict[str, list[str]] = {}
    for option in options:
        name, _, listed = (part.strip() for part in (option or "").partition("="))
        if not (re.fullmatch(_NAME, name) and listed):
            raise InputError("write it like --vary workers=0,4.")
        if name in axes:
            raise InputError(f"{name} is given twice. List its values once, with commas.")
        if f"{{{name}}}" == OUT:
            raise InputError(f"{OUT} stands for a fresh folder. Choose another name.")
        try:
            (values,) = csv.reader([listed], skipinitialspace=True, strict=True)
        except csv.Error:
            raise InputError(f"the values of {name} have a stray quote or line break.") from None
        axes[name] = list(dict.fromkeys(value.strip() for value in values))
    variants = math.prod(map(len, axes.values()))
    if variants > MOST_VARIANTS:
        raise InputError(f"the values make {variants:,} commands. The limit is {MOST_VARIANTS:,}.")
    return axes


def refuse_unmatched(commands: Sequence[Sequence[str]], axes: Axes) -> None:
    words = list(itertools.chain(*commands))
    for name in axes:
        if name not in _names_in(words):
            raise InputError(f"--vary {name} has nothing to fill. Put {{{name}}} in the command.")
    for match in filter(None, map(_WHOLE_VALUE.fullmatch, words)):
        name = match[1]
        if name not in axes and f"{{{name}}}" != OUT:
            raise InputError(
                f"{{{name}}} has no values. Add --vary {name}=A,B. If the braces are the script's "
                f"own, add --vary '{name}={{{name}}}'."
            )


def choices(words: Sequence[str], axes: Axes) -> list[dict[str, str]]:
    """Every combination of the values that this command takes."""
    names = [name for name in axes if name in _names_in(words)]
    combinations = itertools.product(*(axes[name] for name in names))
    return [dict(zip(names, values, strict=True)) for values in combinations]


def filled(words: Sequence[str], choice: Mapping[str, str]) -> list[str]:
    """A value stays within its argument. An empty one removes it, which turns a switch off."""

    def fill(word: str) -> str:
        return _PLACEHOLDER.sub(lambda match: choice.get(match[1], match[0]), word)

    return [fill(word) for word in words if fill(word) or not word]


def shown(words: Sequence[str], axes: Axes, name: str, value: str) -> str:
    """If any of a name's values is a secret where it stands, all are shown by their position."""
    others = set(masking.mask_arguments(words).secrets)
    for own in axes[name]:
        if set(masking.mask_arguments(filled(words, {name: own})).secrets) - others:
            return f"{masking.MASK}{axes[name].index(value) + 1}"
    return value


def masked(arguments: Sequence[str], values: Iterable[tuple[str, str]]) -> list[str]:
    """pytest's arguments, without the lists of the names whose `shown` values are masked."""
    secret_names = {name for name, value in values if value.startswith(masking.MASK)}

    def mask(argument: str) -> str:
        name = argument.removeprefix("--vary=").partition("=")[0]
        if name.strip() not in secret_names or "=" not in argument:
            return argument
        return f"{'--vary=' if argument.startswith('--vary=') else ''}{name}={masking.MASK}"

    return list(map(mask, arguments))


def _names_in(words: Sequence[str]) -> set[str]:
    return {name for word in words for name in _PLACEHOLDER.findall(word)}
