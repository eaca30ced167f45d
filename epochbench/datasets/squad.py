"""Extractive question answering: SQuAD JSON cut into token windows, or generated windows."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from epochbench.datasets import squad_files
from epochbench.datasets.download import download
from epochbench.datasets.squad_files import Answered, Question, find
from epochbench.errors import InputError

GENERATED_ID = "generated-spans-v1-seed0"

_URL = "https://rajpurkar.github.io/SQuAD-explorer/dataset"
_LONGEST_QUESTION = 64  # tokens, as in BERT's own recipe


class Windows(NamedTuple):
    columns: dict[str, Tensor]
    questions: Tensor  # each window's, by its number
    characters: Tensor  # each token's range in the context, or (0, 0)


def fetch(data: Path) -> None:
    if path := find(data):
        read(path)
    else:
        named = data.suffix == ".json"
        download(_URL, data if named else data / "squad" / squad_files.TRAINING_FILES[0], read)


def read(data: Path) -> list[Question]:
    return [question for question, _ in squad_files.read(data)]


def held_out(data: Path, trained: int) -> list[Answered]:
    """The dev file's questions, or those on other paragraphs than the first `trained`."""
    path = find(data) or data
    for dev in (path.with_name(path.name.replace("train", name)) for name in ("dev", "validation")):
        if dev != path and dev.is_file():
            return squad_files.read(dev)
    questions = squad_files.read(data)
    seen = {question.context for question, _ in questions[:trained]}
    if not (unseen := [one for one in questions if one.question.context not in seen]):
        raise InputError(
            f"every paragraph of {path} is trained on. Name it train-v1.1.json, and put "
            "dev-v1.1.json beside it."
        )
    return unseen


def windows(
    questions: Sequence[Question], tokenizer: Any, *, length: int, stride: int
) -> dict[str, Tensor]:
    return cut(questions, tokenizer, length=length, stride=stride).columns


def cut(questions: Sequence[Question], tokenizer: Any, *, length: int, stride: int) -> Windows:
    """[CLS] question [SEP] part of the context [SEP], with parts that overlap by `stride` tokens.

    A window without the whole answer points at [CLS].
    """
    options = {"add_special_tokens": False, "verbose": False}
    asked = tokenizer([question.text for question in questions], **options)["input_ids"]
    texts = list(dict.fromkeys(question.context for question in questions))
    encoded = tokenizer(texts, return_offsets_mapping=True, **options)
    contexts = dict(
        zip(texts, zip(encoded["input_ids"], encoded["offset_mapping"], strict=True), strict=True)
    )

    rows, origins = [], []
    for number, (question, question_ids) in enumerate(zip(questions, asked, strict=True)):
        kept = question_ids[: min(_LONGEST_QUESTION, (length - stride) // 2)]
        head = [tokenizer.cls_token_id, *kept, tokenizer.sep_token_id]
        ids, offsets = contexts[question.context]
        answer = _tokens_of(question.answer, offsets)
        for part in _parts(len(ids), length - len(head) - 1, stride):
            inside = bool(answer) and answer[0] in part and answer[-1] in part
            shift = len(head) - part.start
            span = (answer[0] + shift, answer[-1] + shift) if inside else (0, 0)
            rows.append((head, [*ids[part.start : part.stop], tokenizer.sep_token_id], span))
            origins.append((number, offsets[part.start : part.stop]))

    tokens = np.full((len(rows), length), tokenizer.pad_token_id)
    types, mask = np.zeros_like(tokens), np.zeros_like(tokens)
    characters = np.zeros((*tokens.shape, 2), dtype=np.int32)
    for row, (head, tail, _) in enumerate(rows):
        end = len(head) + len(tail)
        tokens[row, :end], types[row, len(head) : end], mask[row, :end] = head + tail, 1, 1
        characters[row, len(head) : end - 1] = np.reshape(origins[row][1], (-1, 2))
    columns = _columns(tokens, types, mask, *np.array([span for _, _, span in rows]).T)
    return Windows(columns, torch.tensor([n for n, _ in origins]), torch.from_numpy(characters))


def _tokens_of(answer: tuple[int, int] | None, offsets: Sequence[tuple[int, int]]) -> list[int]:
    start, end = answer or (0, 0)
    return [token for token, (left, right) in enumerate(offsets) if left < end and right > start]


def _parts(tokens: int, room: int, overlap: int) -> Iterator[range]:
    for start in range(0, max(1, tokens - overlap), room - overlap):
        yield range(start, min(tokens, start + room))


def generate(samples: int, *, length: int, vocabulary: int, seed: int = 0) -> dict[str, Tensor]:
    """Random tokens, in which token 1 opens the answer and token 2 closes it."""
    random = np.random.RandomState(seed)
    tokens = random.randint(3, vocabulary, (samples, length))
    question = length // 8
    starts = random.randint(question, length - 8, samples)
    ends = starts + random.randint(1, 8, samples)
    tokens[np.arange(samples), starts], tokens[np.arange(samples), ends] = 1, 2
    types = np.tile(np.arange(length) >= question, (samples, 1))
    return _columns(tokens, types, np.ones_like(tokens), starts, ends)


def _columns(*arrays: Any) -> dict[str, Tensor]:
    names = "input_ids", "token_type_ids", "attention_mask", "start_positions", "end_positions"
    return {name: torch.tensor(array).long() for name, array in zip(names, arrays, strict=True)}
