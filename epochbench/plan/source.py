"""Finds the file behind a model's or a strategy's name."""

import os
import re
from pathlib import Path

from epochbench import locations
from epochbench.errors import InputError, unknown
from epochbench.record import Record


class Source(Record):
    name: str
    path: Path
    hf_model: str | None = None  # a name on the Hugging Face hub, or a folder's absolute path


AUTO = Source(name="auto", path=locations.STRATEGIES)  # a search among those, with no file


def find_model(text: str) -> Source:
    if text.lower().startswith("hf:"):
        return _from_transformers(text[len("hf:") :].strip())
    return _find("model", text, locations.MODELS)


def find_strategy(text: str) -> Source:
    if text.lower() == AUTO.name:
        return AUTO
    name = "dataparallel" if text.lower() == "dp" else text
    return _find("strategy", name, locations.STRATEGIES, AUTO.name)


def names_in(folder: Path) -> list[str]:
    return sorted(path.stem for path in folder.glob("[!_.]*.py"))


def _from_transformers(text: str) -> Source:
    if text and (given := Path(text).expanduser()).is_dir():
        name, text = Path(os.path.normpath(given.absolute())).name, str(given.resolve())
    elif re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", text, re.ASCII):
        name = text.rpartition("/")[2]
    else:
        raise InputError(
            f"hf:{text} is neither a folder nor a model's name, such as hf:distilbert/distilgpt2."
        )
    if name in names_in(locations.MODELS):
        raise InputError(f"hf:{text} has the name of a built-in model. Rename its folder.")
    return Source(name=name, path=locations.MODELS / "causal_lm.py", hf_model=text)


def _find(what: str, text: str, folder: Path, *other_names: str) -> Source:
    names = [*other_names, *names_in(folder)]
    if not (text.lower().endswith(".py") or "/" in text):
        name = text.lower().replace("-", "_")
        if name not in names_in(folder):
            raise unknown(what, text, names, ", or the path of a Python file")
        return Source(name=name, path=folder / f"{name}.py")

    given = Path(text).expanduser()
    path = given.resolve()
    if not path.is_file():
        raise InputError(f"there is no {what} file {given.absolute()}. Check the path.")
    if given.stem in names and path.parent != folder:
        raise InputError(
            f"{given} has the name of a built-in {what}, so their results could be confused. "
            "Rename the file."
        )
    return Source(name=given.stem, path=path)
