"""Reads the values of options, as people type them."""

import json
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

import hjson

from epochbench import files
from epochbench.errors import InputError, unknown
from epochbench.plan.source import Source

T = TypeVar("T")

LARGEST_COUNT = 10**9
MOST_THREADS = 4_096
MOST_TOKENS = 10**18
LONGEST_SEQUENCE = 2**24
HIGHEST_LORA_RANK = 4_096


@dataclass(frozen=True)
class Option:
    """Annotates a field of a record, and so declares the option that sets it."""

    metavar: str | None  # None: a switch
    parse: Callable[[Any], object]
    help: str
    default: str | None = None  # in words, where the field's own default does not say it
    flags: tuple[str, ...] = ()  # by default, the field's name
    repeats: bool = False  # `parse` then gets a list

    def flags_for(self, field: str) -> tuple[str, ...]:
        return self.flags or (f"--{field.replace('_', '-')}",)


def list_of(parse: Callable[[str], T]) -> Callable[[str], list[T]]:
    def parse_list(text: str) -> list[T]:
        if re.search(r"(^|,)\s*\d{1,3},0\d\d\b", text):
            raise InputError(f"in {text!r} the comma separates values. Write 1000, not 1,000.")
        values = [parse(item.strip()) for item in text.split(",") if item.strip()]
        if not values:
            raise InputError("give at least one value.")
        return list(dict.fromkeys(values))

    return parse_list


def sources(find: Callable[[str], Source]) -> Callable[[str], list[Source]]:
    def parse(text: str) -> list[Source]:
        is_one_path = "," in text and text.endswith(".py") and Path(text).is_file()
        found = [find(text)] if is_one_path else list_of(find)(text)
        places: dict[str, object] = {}
        for source in found:
            place = source.hf_model or source.path
            if (other := places.setdefault(source.name, place)) != place:
                raise InputError(f"{other} and {place} have the same name. Rename one.")
        return found

    return parse


def one_of(names: Sequence[str]) -> Callable[[str], str]:
    def parse(text: str) -> str:
        name = text.strip().lower().replace("_", "-")
        if name not in names:
            raise unknown("value", text, names)
        return name

    return parse


def count(text: str, least: int = 1, most: int = LARGEST_COUNT) -> int:
    if not re.fullmatch(r"\s*\d{1,10}\s*", text) or not least <= int(text) <= most:
        raise InputError(f"{text!r} is not a whole number from {least} to {most:,}.")
    return int(text)


def threads(text: str) -> int:
    return count(text, most=MOST_THREADS)


def sequence_length(text: str) -> int:
    return count(text, least=2, most=LONGEST_SEQUENCE)  # one token has nothing to predict


def lora_rank(text: str) -> int:
    return count(text, most=HIGHEST_LORA_RANK)


def index(text: str) -> int:
    return count(text, least=0)


def batch(text: str) -> int | Literal["max"]:
    return "max" if text.lower() == "max" else count(text)


def memory(text: str) -> int:
    """In whole MiB. G and GiB are powers of two, as in Slurm, and GB is a power of ten."""
    match = re.fullmatch(r"\s*(\d{1,9}(?:\.\d{1,9})?)\s*([mgt])(ib|i|b)?\s*", text.lower())
    if not match:
        raise InputError(f"{text!r} is not an amount of memory. Write it like 500MiB or 7.5GiB.")
    unit: int = (1000 if match[3] == "b" else 1024) ** (2 + "mgt".index(match[2]))
    if not (mib := int(float(match[1]) * unit) // files.MIB):
        raise InputError("give 1 MiB or more.")
    return mib * files.MIB


def tokens(text: str) -> int:
    match = re.fullmatch(r"\s*(\d{1,16}(?:\.\d{1,9})?(?:e\d{1,2})?)\s*([kmbgt]?)\s*", text.lower())
    powers = {"": 0, "k": 3, "m": 6, "b": 9, "g": 9, "t": 12}
    number = round(float(match[1]) * 10 ** powers[match[2]]) if match else 0
    if not 1 <= number <= MOST_TOKENS:
        raise InputError(f"{text!r} is not a number of tokens. Write it like 500M, 1.5B or 2e9.")
    return int(number)


def amount(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise InputError(f"{text!r} is not a number of 0 or more. Write it like 1.5, with no unit.")
    return value


def percent(text: str) -> float:
    return amount(text.strip().removesuffix("%"))


def positive(text: str) -> float:
    if (value := amount(text)) == 0:
        raise InputError("give a number above 0.")
    return value


def any_path(text: str) -> Path:
    if not text.strip():
        raise InputError("the path is empty.")
    return Path(text).expanduser().resolve()


def existing_path(text: str) -> Path:
    if not (path := any_path(text)).exists():
        raise InputError(f"{path} does not exist. Check the path.")
    return path


def existing_paths(texts: Sequence[str]) -> list[Path]:
    return [existing_path(text) for text in texts]


class _Float(float):
    """hjson makes an int of a whole float that it finds small, which would change a case's id."""

    def __abs__(self) -> float:
        return math.inf


def json_object(text: str) -> str:
    """The file at this path, as JSON that does not depend on how it was saved.

    It is read as Hjson, as DeepSpeed does, so it may have comments and trailing commas.
    """
    content = files.read_text(path := any_path(text), limit_mib=1)

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        keys = [key for key, _ in pairs]
        if len(set(keys)) < len(keys):
            raise InputError(f"{path} sets {max(keys, key=keys.count)!r} twice. Keep one.")
        return dict(pairs)

    try:
        value = hjson.loads(content, object_pairs_hook=without_repeats, parse_float=_Float)
    except (ValueError, RecursionError, IndexError, OverflowError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from error
    if not (isinstance(value, dict) and (value or "{" in content)):
        raise InputError(f"{path} must hold a JSON object, in braces.")
    return json.dumps(value, sort_keys=True)
