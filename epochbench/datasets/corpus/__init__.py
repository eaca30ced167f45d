"""Token sequences for a language model: packed or padded from a user's files, or generated."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from epochbench import text
from epochbench.datasets.corpus.documents import Document, Documents
from epochbench.datasets.corpus.finding import find
from epochbench.errors import InputError

GENERATED_ID = "generated-tokens-v1"
IGNORED = -100  # as a label
MOST_TOKENS = 2**28  # they take 16 bytes each

_GENERATED_VOCABULARY = 256
_TRIES_PER_SEQUENCE = 100  # so that a file of nothing but long prompts is refused quickly

Columns = dict[str, Tensor]
_Sequence = tuple[list[int], list[int]]  # its tokens, and their labels


@dataclass(frozen=True)
class Corpus:
    columns: Columns
    origin: str  # the files and the columns that it came from


def read(data: Path, tokenizer: Any, *, length: int, rows: int, padded: bool = False) -> Corpus:
    """Up to `rows` sequences from the start of the data. With no tokenizer, a token is a byte."""
    _refuse_too_many(rows, length)
    paths = find(data)
    documents = Documents(paths, tokenizer, by_line=padded)
    sequences = _one_each(documents, length) if padded else _packed(documents, length, data)
    tried = itertools.islice(sequences, _TRIES_PER_SEQUENCE * rows)
    kept = itertools.islice(filter(_has_target, tried), rows)
    found = [_as_tensors(sequence, length) for sequence in kept]
    if not found:
        raise InputError(
            f"{data} has nothing to train on in sequences of {length:,} tokens. If its prompts "
            "are longer than that, raise --seq-len."
        )
    ids, labels, mask = map(torch.stack, zip(*found, strict=True))
    columns = {"input_ids": ids, "labels": labels}
    if padded:
        columns["attention_mask"] = mask
    return Corpus(columns, _origin(documents, data, len(paths)))


def describe_use(columns: Columns) -> str:
    """What share of the positions is not trained on, and why."""
    labels, mask = columns["labels"], columns.get("attention_mask")
    padding = 0 if mask is None else int((mask == 0).sum())
    prompts = int((labels == IGNORED).sum()) - padding
    shares = f"{padding / labels.numel():.0%} padding"
    if prompts:
        shares += f" and {prompts / labels.numel():.0%} prompts"
    if padding or prompts:
        shares += ", which tokens/s leaves out"
    sequences = text.count(len(labels), "packed sequence" if mask is None else "padded sequence")
    return f"{sequences} of {labels.shape[1]:,} tokens, with {shares}"


def generate(rows: int, *, length: int, vocabulary: int, is_ragged: bool) -> Columns:
    """Each sequence counts upwards from a random token, by a stride of its own."""
    _refuse_too_many(rows, length)
    random = np.random.RandomState(0)
    starts, strides = random.randint(0, 2**16, (rows, 1)), random.randint(1, 4, (rows, 1))
    tokens = (starts + strides * np.arange(length)) % min(vocabulary, _GENERATED_VOCABULARY)
    shortest = max(2, length // 4)
    lengths = random.randint(shortest, length + 1, (rows, 1)) if is_ragged else length
    # The padding comes last, so causal attention needs no mask for it.
    is_real = torch.from_numpy(np.arange(length) < lengths)
    ids = torch.from_numpy(tokens) * is_real
    return {"input_ids": ids, "labels": ids.where(is_real, IGNORED)}


def _refuse_too_many(rows: int, length: int) -> None:
    if rows * length > MOST_TOKENS:
        raise InputError(
            f"{rows:,} sequences of {length:,} tokens are over the limit of {MOST_TOKENS:,} "
            "tokens. Use a smaller --preset or --seq-len."
        )


def _labels(document: Document) -> list[int]:
    return [IGNORED] * document.prompt_length + document.tokens[document.prompt_length :]


def _packed(documents: Iterable[Document], length: int, data: Path) -> Iterator[_Sequence]:
    tokens: list[int] = []
    labels: list[int] = []
    total = 0
    for document in documents:
        tokens += document.tokens
        labels += _labels(document)
        total += len(document.tokens)
        whole = len(tokens) // length * length
        for start in range(0, whole, length):
            yield tokens[start : start + length], labels[start : start + length]
        del tokens[:whole], labels[:whole]
    if total < length:
        raise InputError(f"{data} has {total:,} tokens, and one sequence needs {length:,}.")


def _one_each(documents: Iterable[Document], length: int) -> Iterator[_Sequence]:
    for document in documents:
        yield document.tokens[:length], _labels(document)[:length]


def _has_target(sequence: _Sequence) -> bool:
    _, labels = sequence
    return any(label != IGNORED for label in labels[1:])  # nothing predicts the first token


def _as_tensors(sequence: _Sequence, length: int) -> tuple[Tensor, Tensor, Tensor]:
    """Its tokens, labels and attention mask, padded on the right."""
    tokens, labels = sequence
    padding = length - len(tokens)
    return (
        torch.tensor(tokens + [0] * padding),
        torch.tensor(labels + [IGNORED] * padding),
        (torch.arange(length) < len(tokens)).long(),
    )


def _origin(documents: Documents, data: Path, shards: int) -> str:
    first, *others = documents.files_read
    origin = text.plain(str(first.relative_to(data)) if data.is_dir() else first.name)
    if others:
        origin += f" to {text.plain(others[-1].name)}"
    if shards > 1:
        origin += f" ({1 + len(others):,} of {shards:,} shards)"
    if documents.columns:
        origin = f"the {' and '.join(documents.columns)} of {origin}"
    if documents.has_chat and documents.has_template:
        origin += ", through the tokenizer's chat template"
    elif documents.has_chat:
        origin += ', as lines of "role: content" for want of a chat template'
    return origin
