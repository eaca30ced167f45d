"""`--script`: reads each command, and finds and names its script."""

import hashlib
import importlib.util
import re
import shlex
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import PathFinder
from itertools import chain
from pathlib import Path

from pydantic import Field

from epochbench import masking
from epochbench.errors import InputError
from epochbench.plan import variants
from epochbench.plan.source import Source
from epochbench.record import Record

_EXAMPLE = 'Write it like --script "train.py --lr 3e-4".'
_PYTHON = re.compile(r"(.*/)?python[\d.]*")
_VARIABLE = re.compile(r"[A-Z_][A-Z\d_]*=")
_NOT_IN_A_NAME = re.compile(r"^[-.]+|[^\w.+-]", re.ASCII)
_LONGEST_LABEL = 16
_LAUNCHERS = "torchrun", "deepspeed", "accelerate", "srun", "mpirun", "fabric"


class Variant(Record):
    """What `--vary` put in a command."""

    script: str  # the name that all of its variants share
    values: tuple[tuple[str, str], ...]  # each name and its value, with the secrets masked


class Command(Record):
    """What would follow torchrun's own options."""

    target: str
    arguments: tuple[str, ...]  # with the secrets masked
    is_module: bool
    variant: Variant | None = None
    # These are never stored or shown. Only the script's own task carries the arguments.
    work: tuple[str, ...] = Field((), exclude=True, repr=False)
    real_arguments: tuple[str, ...] = Field((), exclude=True, repr=False)
    secrets: tuple[str, ...] = Field((), exclude=True, repr=False)

    def __str__(self) -> str:
        start = ["-m", self.target] if self.is_module else [self.target]
        return shlex.join([*start, *self.arguments])


class Script(Source):
    script: Command


def parse(commands: Sequence[str], axes: variants.Axes | None = None) -> list[Script]:
    """Each is named by its file. Those that would share a name get what tells them apart."""
    axes = axes or {}
    split = list(map(_split, commands))
    variants.refuse_unmatched(split, axes)
    scripts = list(dict.fromkeys(script for words in split for script in _variants(words, axes)))
    suffixes: list[Callable[[Script], str]] = [lambda s: s.path.parent.name, _arguments_digest]
    for suffix in suffixes:
        names = Counter(source.name for source in scripts)
        longer = Counter((source.name, suffix(source)) for source in scripts)
        scripts = [
            source.model_copy(update={"name": f"{source.name}_{suffix(source)}"})
            if longer[source.name, suffix(source)] < names[source.name]
            else source
            for source in scripts
        ]
    if len({source.name for source in scripts}) < len(scripts):
        raise InputError(
            "two scripts have the same name, folder name and arguments, apart from their secrets. "
            "Rename one."
        )
    return scripts


def parse_each(commands: Sequence[str]) -> list[Script]:
    """For commands that name no case."""
    return [_parse_one(_split(command)) for command in commands]


def data_id(arguments: Sequence[str]) -> str:
    """A script's arguments choose its data. Give `Masked.work`, as a new token is no new work."""
    return f"arguments={_digest(arguments)}"


def _arguments_digest(source: Script) -> str:
    return _digest(source.script.work)


def _digest(arguments: Sequence[str]) -> str:
    return hashlib.sha256(repr(tuple(arguments)).encode()).hexdigest()[:6]


def _split(command: str) -> list[str]:
    try:
        return shlex.split(command.replace("\\\n", ""))
    except ValueError as error:
        raise InputError(f"cannot split the command: {str(error).lower()}. {_EXAMPLE}") from None


def _variants(words: list[str], axes: variants.Axes) -> Iterator[Script]:
    """Their names end with their values: train_workers_4."""
    family = None
    for choice in variants.choices(words, axes):
        source = _parse_one(variants.filled(words, choice))
        if not choice:
            yield source
            continue
        family = family or source.name
        values = tuple((name, variants.shown(words, axes, name, choice[name])) for name in choice)
        labels = [_NOT_IN_A_NAME.sub("", part)[:_LONGEST_LABEL] for part in chain(*values)]
        variant = Variant(script=family, values=values)
        command = source.script.model_copy(update={"variant": variant})
        yield Script(name="_".join([source.name, *labels]), path=source.path, script=command)


def _parse_one(words: list[str]) -> Script:
    if words and _VARIABLE.match(words[0]):
        raise InputError(f"set {words[0].partition('=')[0]} before pytest, not in the command.")
    if words and _PYTHON.fullmatch(words[0]):
        words = words[2:] if words[1:2] == ["-u"] else words[1:]
    if words and words[0] in _LAUNCHERS:
        raise InputError(f"remove {words[0]} and its options, and use --topology. {_EXAMPLE}")
    is_module = words[:1] == ["-m"]
    if is_module:
        words = words[1:]
    if not words:
        raise InputError(f"name a script or a module. {_EXAMPLE}")
    target, *arguments = words
    if target.startswith("-"):
        raise InputError(f"the command must begin with a script or with -m. {_EXAMPLE}")
    path = _module_file(target) if is_module else _script_file(target)
    masked = masking.mask_arguments(arguments)
    script = Command(
        target=target,
        arguments=tuple(masked.arguments),
        is_module=is_module,
        work=masked.work,
        real_arguments=tuple(arguments),
        secrets=tuple(masked.secrets),
    )
    name = target.rpartition(".")[2] if is_module else Path(target).stem
    return Script(name=name, path=path, script=script)


def _script_file(target: str) -> Path:
    path = Path(target).expanduser().resolve()
    if not path.is_file():
        raise InputError(f"there is no file {path}. Quote a path that has spaces. {_EXAMPLE}")
    if path.suffix in (".sh", ".sbatch", ".ipynb"):
        raise InputError(f"{target} is not a Python script. {_EXAMPLE}")
    return path


def _module_file(target: str) -> Path:
    """Without importing its packages, which may import torch."""
    top, *parts = target.split(".")
    spec = None
    if top.isidentifier():
        spec = PathFinder.find_spec(top, [str(Path.cwd())]) or importlib.util.find_spec(top)
    for part in [*parts, "__main__"]:
        if part != "__main__" or (spec and spec.submodule_search_locations):
            spec = spec and PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
    if not (spec and spec.origin):
        raise InputError(f"there is no module {target} to run, here or installed. Check the name.")
    return Path(spec.origin)
