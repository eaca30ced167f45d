"""Held-out questions, and SQuAD's exact match and F1 for a model's answers to them."""

import json
import re
import string
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from epochbench.datasets import squad

Sample = dict[str, Any]

_INPUTS = "input_ids", "token_type_ids", "attention_mask"
_LONGEST_ANSWER = 30  # tokens, as in BERT's own recipe


def samples(
    questions: Sequence[squad.Answered], tokenizer: Any, *, length: int, stride: int
) -> list[Sample]:
    """One for each question, with all of its windows, and empty ones up to the longest's."""
    cut = squad.cut([one.question for one in questions], tokenizer, length=length, stride=stride)
    counts = torch.bincount(cut.questions).tolist()
    columns = {name: cut.columns[name] for name in _INPUTS} | {"characters": cut.characters}
    padded = {
        name: torch.nn.utils.rnn.pad_sequence(list(column.split(counts)), batch_first=True)
        for name, column in columns.items()
    }
    return [
        {name: column[number] for name, column in padded.items()}
        | {"context": question.context, "answers": json.dumps(answers)}
        for number, (question, answers) in enumerate(questions)
    ]


def generated(columns: dict[str, Tensor]) -> list[Sample]:
    """From `squad.generate`. Each token is a word of seven digits."""
    starts = torch.arange(columns["input_ids"].size(1)) * 8
    characters, found = torch.stack([starts, starts + 7], dim=1)[None], []
    for row, ids in enumerate(columns["input_ids"].tolist()):
        words = [f"{token:07}" for token in ids]
        answer = words[columns["start_positions"][row] : columns["end_positions"][row] + 1]
        texts = {"context": " ".join(words), "answers": json.dumps([" ".join(answer)])}
        inputs = {name: columns[name][row, None] for name in _INPUTS}
        found.append({**inputs, "characters": characters, **texts})
    return found


def evaluate(model: Any, batch: Sample) -> dict[str, float]:
    used = batch["attention_mask"].any(dim=-1)
    output = model(**{name: batch[name][used] for name in _INPUTS})
    counts = used.sum(dim=1).tolist()
    parts = output.start_logits, output.end_logits, batch["characters"][used]
    by_question = zip(*(part.cpu().split(counts) for part in parts), strict=True)
    matches, f1s = [], []
    for windows, context, answers in zip(
        by_question, batch["context"], batch["answers"], strict=True
    ):
        match, f1 = score(context[best_span(*windows)], json.loads(answers))
        matches.append(match)
        f1s.append(f1)
    return {"exact_match": fmean(matches), "f1": fmean(f1s)}


def best_span(starts: Tensor, ends: Tensor, characters: Tensor) -> slice:
    """Over all of a question's windows. It is empty if every one of them prefers [CLS]."""
    length, in_context = starts.size(1), characters[..., 1] > 0
    scores = starts.float()[:, :, None] + ends.float()[:, None, :]
    is_short = torch.ones(length, length, dtype=torch.bool).triu().tril(_LONGEST_ANSWER - 1)
    spans = scores.where(is_short & in_context[:, :, None] & in_context[:, None, :], -torch.inf)
    if spans.max() < scores[:, 0, 0].min():
        return slice(0)
    window, first, last = torch.unravel_index(spans.argmax(), spans.shape)
    return slice(int(characters[window, first, 0]), int(characters[window, last, 1]))


def score(prediction: str, answers: Sequence[str]) -> tuple[float, float]:
    """Exact match and F1, against the nearest of the answers. With none, the right one is empty."""
    said, right = _words(prediction), [_words(answer) for answer in answers or [""]]

    def f1(words: list[str]) -> float:
        shared = (Counter(said) & Counter(words)).total()
        return 2 * shared / (len(said) + len(words)) if said or words else 1

    return float(said in right), max(map(f1, right))


def _words(answer: str) -> list[str]:
    plain = answer.lower().translate(dict.fromkeys(map(ord, string.punctuation)))
    return re.sub(r"\b(a|an|the)\b", " ", plain).split()
