"""Token sequences for a language model: packed from plain text or JSON lines, or generated."""

import io
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel, ValidationError
from torch import Tensor

from epochbench import files
from epochbench.errors import InputError

GENERATED_ID = "generated-tokens-v1"
IGNORED = -100  # as a label

_JSON_LINES = ".jsonl", ".ndjson", ".json"
_LARGEST_MIB = 512
_PIECE_CHARACTERS = 2**16  # of plain text, for the tokenizer to take at once
_GENERATED_VOCABULARY = 256


class _Document(BaseModel):
    text: str


def pack(data: Path, tokenizer: Any, *, length: int, rows: int) -> Tensor:
    """Up to `rows` sequences from the start of the text. With no tokenizer, a token is a byte."""
    path = find(data)
    tokens = itertools.chain.from_iterable(_tokenised(path, tokenizer))
    flat = torch.from_numpy(np.fromiter(itertools.islice(tokens, rows * length), dtype=np.int64))
    if len(flat) < length:
        raise InputError(f"{path} has {len(flat):,} tokens, and one sequence needs {length:,}.")
    return flat[: len(flat) // length * length].view(-1, length)


def find(data: Path) -> Path:
    """`data` itself, or the only text or JSON lines file in it."""
    if not data.is_dir():
        return data
    found = sorted(p for p in data.glob("[!.]*") if p.suffix.lower() in (".txt", ".jsonl"))
    if len(found) != 1:
        held = f"{found[0].name} and {found[1].name}" if found else "no .txt or .jsonl file"
        raise InputError(f"{data} holds {held}. Point --data at one text file.")
    return found[0]


def _tokenised(path: Path, tokenizer: Any) -> Iterator[list[int]]:
    def encode(text: str) -> list[int]:
        if tokenizer is None:
            return list(text.encode())
        return list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    # Not splitlines, which also splits at separators that a JSON string may hold.
    lines = io.StringIO(files.read_text(path, limit_mib=_LARGEST_MIB))
    if path.suffix.lower() not in _JSON_LINES:
        while piece := lines.read(_PIECE_CHARACTERS):
            yield encode(piece + lines.readline(_PIECE_CHARACTERS))
        return
    end = getattr(tokenizer, "eos_token_id", None)
    for number, line in enumerate(lines, start=1):
        if line.strip():
            yield encode(_text_of(line, path, number)) + (encode("\n") if end is None else [end])


def _text_of(line: str, path: Path, number: int) -> str:
    try:
        return _Document.model_validate_json(line).text
    except ValidationError as error:
        raise InputError(
            f'{path}, line {number}, is not an object like {{"text": "..."}} '
            f"({error.errors()[0]['msg']}). Put each document on one line, under that key."
        ) from None


def generate(rows: int, *, length: int, vocabulary: int, is_ragged: bool) -> dict[str, Tensor]:
    """Each sequence counts upwards from a random token, by a stride of its own."""
    random = np.random.RandomState(0)
    starts, strides = random.randint(0, 2**16, (rows, 1)), random.randint(1, 4, (rows, 1))
    tokens = (starts + strides * np.arange(length)) % min(vocabulary, _GENERATED_VOCABULARY)
    lengths = random.randint(length // 4, length + 1, (rows, 1)) if is_ragged else length
    # The padding comes last, so causal attention needs no mask for it.
    is_real = torch.from_numpy(np.arange(length) < lengths)
    ids = torch.from_numpy(tokens) * is_real
    return {"input_ids": ids, "labels": ids.where(is_real, IGNORED)}
