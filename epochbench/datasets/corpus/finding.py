"""Which files of a folder hold the text to train on."""

import itertools
import re
from collections import defaultdict
from pathlib import Path

from epochbench import files, text
from epochbench.errors import InputError

FORMATS = {
    ".txt": "text", ".json": "json", ".jsonl": "json", ".ndjson": "json",
    ".csv": "csv", ".tsv": "csv", ".parquet": "parquet",
}  # fmt: skip
MOST_ENTRIES = 100_000

_ABOUT_THE_DATA = re.compile(
    r"(?<![a-z])(read_?me|(un)?licen[cs]es?|copying|copyright|notices?|terms|eula|citation|authors"
    r"|changelog|requirements|manifest|dataset_(infos?|dict|card)|data_?(card|sheet))(?![a-z])"
    r"|^(state|config|metadata|tokenizer\w*|vocab)\.json$|^(cc[-_]?(by|0)|l?gpl|apache-2|mit\.)"
)
_TRAINING = re.compile(r"(?<![a-z])train(ing)?(?![a-z])")
_HELD_OUT = re.compile(r"(?<![a-z])(test(ing)?|val(id(ation)?)?|dev|eval(uation)?)(?![a-z])")
_SHARD_NUMBER = re.compile(r"[0-9a-f]{8,}|\d+")  # the hub adds a hash to some


def format_of(path: Path) -> str | None:
    return FORMATS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def find(data: Path) -> list[Path]:
    """`data` itself, or the shards of the one training set in it, in order."""
    if not data.is_dir():
        return [data]
    names = _data_files(data)
    if not names:
        raise InputError(
            f"{data} holds no {', '.join(FORMATS)} file, apart from any licence or README. "
            "Point --data at a file of text."
        )
    for_training = [name for name in names if _TRAINING.search(name.lower())] or names
    chosen = [name for name in for_training if not _HELD_OUT.search(name.lower())] or for_training
    sets = defaultdict(list)
    for name in sorted(chosen, key=_in_numeric_order):
        sets[_SHARD_NUMBER.sub("0", name)].append(name)
    shards, *others = sets.values()
    if others:
        raise InputError(
            f"{data} holds {text.plain(shards[0])} and {text.plain(others[0][0])}, which are not "
            "numbered shards of one set. Point --data at one file, or at a folder of its shards."
        )
    return [data / name for name in shards]


def _data_files(folder: Path) -> list[str]:
    """Relative to the folder."""
    entries = list(itertools.islice(files.walk(folder, follow_links=True), MOST_ENTRIES + 1))
    if len(entries) > MOST_ENTRIES:
        raise InputError(f"{folder} holds over {MOST_ENTRIES:,} files. Name a folder within it.")
    paths = (Path(entry).relative_to(folder) for entry in entries if not entry.is_dir())
    return [str(path) for path in paths if format_of(path) and not _is_about_the_data(path)]


def _is_about_the_data(path: Path) -> bool:
    parts = [part.lower() for part in path.parts]
    return any(part.startswith((".", "~$")) or _ABOUT_THE_DATA.search(part) for part in parts)


def _in_numeric_order(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(20), name)
