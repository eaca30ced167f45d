"""Finds and reads SQuAD's questions, in its own layout or in those of Hugging Face's datasets."""

import json
import re
import shlex
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, TypeAdapter, ValidationError, field_validator

from epochbench import files
from epochbench.errors import InputError, InputWarning

TRAINING_FILES = ("train-v1.1.json", "train-v2.0.json", "train.json", "train.jsonl")

_LARGEST_MIB = 256
_MOST_SKIPPED = 0.05  # beyond this, the offsets are likely counted in another way
_NOT_BLANK = re.compile(r"\S")


class Question(NamedTuple):
    text: str
    context: str
    answer: tuple[int, int] | None  # a range of characters; None where v2.0 has no answer


class Answered(NamedTuple):
    question: Question
    answers: list[str]  # every one that counts as right


class _Answer(BaseModel):
    text: str
    answer_start: int


class _Entry(BaseModel):
    id: str | int = "?"
    question: str
    answers: list[_Answer]

    @field_validator("answers", mode="before")
    @classmethod
    def _from_columns(cls, value: Any) -> Any:
        if isinstance(value, dict) and all(isinstance(one, list) for one in value.values()):
            return [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]
        return value


class _Row(_Entry):
    context: str


class _Paragraph(BaseModel):
    context: str
    qas: list[_Entry]


class _Article(BaseModel):
    paragraphs: list[_Paragraph]


def find(data: Path) -> Path | None:
    """`data` itself, or the training file or the only JSON file in it or in its `squad` folder."""
    if data.is_file():
        return data
    folders = data, data / "squad"
    for path in (folder / name for name in TRAINING_FILES for folder in folders):
        if path.is_file():
            return path
    for pattern in ("[!.]*.json", "[!.]*.jsonl"):
        found = sorted(path for folder in folders for path in folder.glob(pattern))
        if len(found) > 1:
            names = f"{found[0].name} and {found[1].name}"
            raise InputError(f"{data} holds {names}. Point --data at one.")
        if found:
            return found[0]
    return None


def read(data: Path) -> list[Answered]:
    if (path := find(data)) is None:
        raise InputError(
            f"{data} has no SQuAD JSON for bert_qa. Run `epochbench fetch bert_qa --data "
            f"{shlex.quote(str(data))}`, or leave bert_qa out with --model."
        )
    questions, skipped = [], []
    for entry, context in _entries(path):
        span = next(filter(None, (_span(answer, context) for answer in entry.answers)), None)
        if span or not entry.answers:
            question = Question(entry.question.strip(), context, span)
            questions.append(Answered(question, [answer.text for answer in entry.answers]))
        else:
            skipped.append(entry)
    if skipped:
        entry, asked = skipped[0], len(questions) + len(skipped)
        count = f"{len(skipped):,} of {asked:,} questions"
        example = (
            f"the answer {entry.answers[0].text!r} to question {entry.id} is not at character "
            f"{entry.answers[0].answer_start} of its context"
        )
        if len(skipped) > _MOST_SKIPPED * asked:
            raise InputError(f"{path}: {example}. Correct the answer_start of {count}.")
        warnings.warn(f"{path}: skipped {count}. For one, {example}.", InputWarning, stacklevel=2)
    if not questions:
        raise InputError(f"{path} holds no questions.")
    return questions


def _entries(path: Path) -> list[tuple[_Entry, str]]:
    if path.suffix in (".parquet", ".arrow"):
        raise InputError(f"{path} is not JSON. Save it with the data set's to_json method.")
    refusal = f"{path} is truncated or not in SQuAD's format"
    try:
        items = list(_items(files.read_text(path, limit_mib=_LARGEST_MIB)))
        if items and isinstance(items[0], dict) and "question" in items[0]:
            return [(row, row.context) for row in TypeAdapter(list[_Row]).validate_python(items)]
        articles = TypeAdapter(list[_Article]).validate_python(items)
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, ["data", *problem["loc"]]))
        raise InputError(f"{refusal} ({where}: {problem['msg']}).") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{refusal} ({error}).") from None
    parts = (part for article in articles for part in article.paragraphs)
    return [(entry, part.context) for part in parts for entry in part.qas]


def _items(text: str) -> Iterator[Any]:
    """The articles or the rows: under `data`, in a list, or one a line."""
    end = 0
    while start := _NOT_BLANK.search(text, end):
        document, end = json.JSONDecoder().raw_decode(text, start.start())
        found = document.get("data", document) if isinstance(document, dict) else document
        yield from found if isinstance(found, list) else [found]


def _span(answer: _Answer, context: str) -> tuple[int, int] | None:
    text, start = answer.text, answer.answer_start
    if start < 0 or not text.strip() or not context.startswith(text, start):
        return None
    return start + len(text) - len(text.lstrip()), start + len(text.rstrip())
