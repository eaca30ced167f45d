"""The tokens of each row: its `text`, its `messages`, or its `prompt` and `completion`."""

import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from jinja2 import TemplateError
from pydantic import BaseModel, ConfigDict, Field, Json, ValidationError

from epochbench import text
from epochbench.datasets.corpus.reading import DataFile, Row
from epochbench.errors import InputError

_PIECE_CHARACTERS = 2**16  # of plain text, for the tokenizer to take at once
# Some chat templates write the date, which would give each day's run other data.
_FIXED_DATE = "{% macro strftime_now(format) %}01 Jan 2025{% endmacro %}"


class _Message(BaseModel):
    model_config = ConfigDict(extra="allow")  # such as tool calls, which a template may write

    role: str
    content: str | list[dict[str, Any]] | None = None


_Tools = list[dict[str, Any]] | None
_Chat = Annotated[list[_Message], Field(min_length=1)]


class _Text(BaseModel):
    text: str


class _Messages(BaseModel):
    messages: Json[_Chat] | _Chat  # a cell of a CSV holds them as JSON
    tools: Json[_Tools] | _Tools | Literal[""] = None


class _Completion(BaseModel):
    prompt: str | _Chat
    completion: str | _Chat


_KINDS: dict[tuple[str, ...], type[_Text | _Messages | _Completion]] = {
    ("text",): _Text,
    ("messages",): _Messages,
    ("prompt", "completion"): _Completion,
}


@dataclass(frozen=True)
class Document:
    tokens: list[int]
    prompt_length: int = 0  # these first tokens are not trained on


class Documents:
    """Reads only as far as it is iterated. With no tokenizer, a token is a byte."""

    def __init__(self, paths: Sequence[Path], tokenizer: Any, *, by_line: bool) -> None:
        """Plain text is one long document, or with `by_line` one for each line."""
        self.files_read: list[Path] = []
        self.columns: tuple[str, ...] = ()
        self.has_chat = False
        self.has_template = bool(getattr(tokenizer, "chat_template", None))
        self._paths = paths
        self._tokenizer = tokenizer
        self._by_line = by_line
        end = getattr(tokenizer, "eos_token_id", None)
        self._end = self._encode("\n") if end is None else [end]

    def __iter__(self) -> Iterator[Document]:
        for path in self._paths:
            file = DataFile(path)
            self.files_read.append(path)
            if file.format == "text" and not self._by_line:
                yield from (Document(self._encode(piece)) for piece in _pieces(file.lines()))
                continue
            for row in file.rows():
                yield self._document(row)

    def _document(self, row: Row) -> Document:
        if not isinstance(row.columns, dict):
            raise InputError(f'{row.place}, is not an object like {{"text": "..."}}.')
        self.columns = self.columns or _usable_columns(row)
        try:
            return self._tokenised(_KINDS[self.columns].model_validate(row.columns))
        except ValidationError as error:
            problem = error.errors()[-1]  # of a union's, the one for a list of messages
            names = [part for part in problem["loc"] if str(part).isidentifier()]
            where = ".".join(map(str, names))
            raise InputError(f"{row.place}, has a bad {where}: {problem['msg']}.") from None
        except (TemplateError, TypeError, ValueError) as error:
            cause = text.plain(str(error))
            raise InputError(f"{row.place}, cannot be tokenised: {cause}") from None

    def _tokenised(self, row: _Text | _Messages | _Completion) -> Document:
        if isinstance(row, _Text):
            return Document(self._encode(row.text) + self._end)
        if isinstance(row, _Messages):
            return Document(self._encode_chat(row.messages, tools=row.tools or None))
        if isinstance(row.prompt, str) and isinstance(row.completion, str):
            prompt = self._encode(row.prompt)
            whole = self._encode(row.prompt + row.completion) + self._end
        else:
            asked = _as_chat(row.prompt, "user")
            prompt = self._encode_chat(asked, is_prompt=True)
            whole = self._encode_chat(asked + _as_chat(row.completion, "assistant"))
        # A token may span the prompt's end. It then counts as the completion's.
        shared = itertools.takewhile(bool, map(operator.eq, prompt, whole))
        return Document(whole, prompt_length=sum(shared))

    def _encode_chat(
        self, chat: list[_Message], *, tools: _Tools = None, is_prompt: bool = False
    ) -> list[int]:
        self.has_chat = True
        if not self.has_template:
            lines = "".join(f"{message.role}: {_content(message)}\n" for message in chat)
            if is_prompt:
                return self._encode(f"{lines}assistant:")
            return self._encode(lines) + self._end
        # Parquet gives each message the keys of all others, as None.
        messages = [{"content": ""} | message.model_dump(exclude_none=True) for message in chat]
        written = self._tokenizer.apply_chat_template(
            messages,
            tools=tools,
            chat_template=_FIXED_DATE + self._tokenizer.get_chat_template(tools=tools),
            add_generation_prompt=is_prompt,
            tokenize=False,
        )
        return self._encode(written)

    def _encode(self, characters: str) -> list[int]:
        if self._tokenizer is None:
            return list(characters.encode())
        encoded = self._tokenizer(characters, add_special_tokens=False, verbose=False)
        return list(encoded["input_ids"])


def _usable_columns(row: Row) -> tuple[str, ...]:
    present = [name for name, value in row.columns.items() if value is not None]
    for columns in _KINDS:
        if set(columns) <= set(present):
            return columns
    found = text.plain(", ".join(present[:10])) or "no values"
    raise InputError(
        f"{row.place}, has {found}. It needs text, or messages, or prompt and completion. "
        "Rename the columns to train on."
    )


def _as_chat(value: str | list[_Message], role: str) -> list[_Message]:
    return [_Message(role=role, content=value)] if isinstance(value, str) else value


def _content(message: _Message) -> str:
    if isinstance(message.content, list):
        return "".join(part.get("text") or "" for part in message.content)
    return message.content or ""


def _pieces(lines: Iterable[str]) -> Iterator[str]:
    """They end with a line, unless that is very long. Saved runs' data ids rest on these cuts."""
    rest = ""
    for line in lines:
        rest += line
        while len(rest) > _PIECE_CHARACTERS:
            yield rest[: 2 * _PIECE_CHARACTERS]
            rest = rest[2 * _PIECE_CHARACTERS :]
    if rest:
        yield rest
