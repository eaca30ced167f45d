"""Keeps several tables apart, by a column that holds each one's heading or file."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from epochbench.errors import InputError
from epochbench.importing import captions, cells, names, sizes, titles
from epochbench.importing.markdown import Record
from epochbench.importing.sheet import Sheet

HEADING = "heading"
FILE = "file"


def with_headings(
    sheets: Sequence[Sheet], overrides: titles.Overrides, stated: set[str]
) -> tuple[list[Sheet], titles.Overrides]:
    """For one file's tables. `stated` are the roles that the options fill."""
    if len(sheets) < 2 or any(HEADING in map(str.lower, sheet.header) for sheet in sheets):
        return list(sheets), overrides
    if HEADING not in overrides and _told_apart(sheets, overrides):
        return list(sheets), overrides
    labels = _labels(sheets)
    taken = stated.union(*(_roles(sheet, overrides) for sheet in sheets))
    rests = {sizes.find(label).rest for label in labels}
    role = "topology" if rests == {""} else names.role_of(rests) or "model"
    if role in taken or (role == "topology" and taken & {"devices", "nodes"}):
        role = "setting"
    default = titles.parse_overrides([f"{HEADING}={role}"])
    labelled = [_with(sheet, HEADING, label) for sheet, label in zip(sheets, labels, strict=True)]
    return labelled, default | overrides


def with_files(
    sheets: Sequence[Sheet], overrides: titles.Overrides, stated: set[str]
) -> list[Sheet]:
    """Several files are one piece of work only where something says so."""
    paths = list(dict.fromkeys(sheet.path for sheet in sheets))
    if len(paths) < 2 or any(FILE in map(str.lower, sheet.header) for sheet in sheets):
        return list(sheets)
    if FILE in overrides:
        have_own_stems = len({path.stem for path in paths}) == len(paths)
        return [_with(s, FILE, s.path.stem if have_own_stems else str(s.path)) for s in sheets]
    roles = [_roles(sheet, overrides) | stated for sheet in sheets]
    for role, found_in in ("model", names.models_in), ("hardware", names.hardware_in):
        if all(role in own for own in roles):
            continue
        mentions = {found_in(" ".join([str(s.path), *s.headings, *s.above])) for s in sheets}
        # itwinai writes a file of epochs for each run, and names no model.
        lacks_model = role == "model" and not all("epoch_id" in own for own in roles)
        if (lacks_model and not _named_by_case(paths)) or len(mentions) > 1:
            raise InputError(
                f"nothing says that {paths[0]} and {paths[1]} are of the same {role}. If they are, "
                f"name it with --{role}. If each file's name is its {role}, give --column "
                f"{FILE}={role}."
            )
    return list(sheets)


def _named_by_case(paths: Sequence[Path]) -> bool:
    """Whether the names differ only in a strategy or a size, as ddp_4gpu.csv and fsdp.csv do."""
    rests = set()
    for path in paths:
        words = re.split(r"[-_ ]+", sizes.find(path.stem).rest)
        rests.add((path.parent, *(word for word in words if word and not names.is_strategy(word))))
    return len(rests) == 1


def _roles(sheet: Sheet, overrides: titles.Overrides) -> set[str]:
    return {titles.read(title, overrides).role or "" for title in sheet.header}


def _told_apart(sheets: Sequence[Sheet], overrides: titles.Overrides) -> bool:
    """Whether each table's own columns give it other models or hardware than the others have."""
    earlier: set[tuple[str, ...]] = set()
    for sheet in sheets:
        roles = [titles.read(title, overrides).role for title in sheet.header]
        indices = [roles.index(role) for role in ("model", "hardware") if role in roles]
        own = {tuple(row[index].casefold() for index in indices) for _, row in sheet.rows}
        if not indices or own & earlier:
            return False
        earlier |= own
    return True


def _labels(sheets: Sequence[Sheet]) -> list[str]:
    """The headings that differ between the tables, or else the last line above each."""
    shared = set.intersection(*(set(sheet.headings) for sheet in sheets))
    headings = [", ".join(h for h in sheet.headings if h not in shared) for sheet in sheets]
    labels = []
    for heading, sheet in zip(headings, sheets, strict=True):
        if not heading or headings.count(heading) > 1:
            lines = [line for line in sheet.above if not captions.read([line]).units] or sheet.above
            heading = ", ".join(filter(None, [heading, *lines[-1:]]))
        label = re.sub(r"(?i)^(?:model|hardware|gpu|strategy) ?[:,] ?", "", heading)
        labels.append(cells.without_marks(label)[:80].rstrip(":. "))
    return [
        label if label and labels.count(label) == 1 else f"{label} table {number}".strip()
        for number, label in enumerate(labels, start=1)
    ]


def _with(sheet: Sheet, title: str, value: str) -> Sheet:
    rows = [Record(line, [*row, value]) for line, row in sheet.rows]
    return replace(sheet, header=[*sheet.header, title], rows=rows)
