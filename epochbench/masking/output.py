"""Masks known secrets in what a script prints or writes."""

import json
import mmap
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import quote, unquote

from epochbench.masking.names import is_secret

MASK = "***"
# It may hold an unescaped / or @. Digits and a slash are a port.
URL_PASSWORD = r"://[^/\s:]*:(?!\d+/)(?P<secret>[^\s@\"]+(?:@[^\s@/\"]*)*)@"
# A shorter secret could be part of an ordinary word, so it is masked only where it stands alone.
_DISTINCTIVE_LENGTH = 8
_LARGEST_TEXT_BYTES = 64 * 2**20


class Masker:
    def __init__(self, secrets: Iterable[str]) -> None:
        spellings = {spelling for secret in secrets for spelling in _spellings(secret) if spelling}
        patterns = [_pattern(spelling) for spelling in sorted(spellings, key=len, reverse=True)]
        self._pattern = re.compile("|".join(patterns)) if patterns else None
        # A few bytes would also match in a tensor by chance.
        long_enough = (spelling for spelling in spellings if len(spelling.strip("*")) >= 6)
        self._in_binary_files = [os.fsencode(spelling) for spelling in long_enough]

    def text(self, text: str) -> str:
        return self._pattern.sub(MASK, text) if self._pattern else text

    def content(self, content: bytes) -> bytes:
        return self.text(content.decode(errors="surrogateescape")).encode(errors="surrogateescape")

    def file(self, path: Path) -> None:
        """In place. A binary file, such as a checkpoint with its arguments, keeps its length."""
        size = path.stat().st_size
        if not (self._pattern and size):
            return
        with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as content:
            if size <= _LARGEST_TEXT_BYTES and content.find(b"\0") < 0:
                masked = self.content(content[:])
                file.write(masked)
                file.truncate()
                return
            for secret in self._in_binary_files:
                start = content.find(secret, 0)
                while start >= 0:
                    content[start : start + len(secret)] = b"*" * len(secret)
                    start = content.find(secret, start + 1)


def secrets_in_environment() -> list[str]:
    """The values of variables such as HF_TOKEN, and the password in one such as DATABASE_URL."""
    secrets = []
    for name, value in os.environ.items():
        is_path = value.startswith("/")  # PWD, and GOOGLE_APPLICATION_CREDENTIALS
        if is_secret(name, value) and not is_path:
            secrets.append(value)
        secrets += [url["secret"] for url in re.finditer(URL_PASSWORD, value)]
    return [secret for secret in secrets if len(secret) >= _DISTINCTIVE_LENGTH]


def _spellings(secret: str) -> Iterator[str]:
    """As Python, JSON, YAML, a shell and a URL write it. A key of several lines, line by line."""
    yield secret
    yield repr(secret)[1:-1]
    yield json.dumps(secret)[1:-1]
    yield _in_double_quoted_yaml(secret)
    yield secret.replace("'", "''")
    yield secret.replace("'", "'\"'\"'")
    yield quote(secret, safe="", errors="surrogateescape")
    yield unquote(secret)
    yield from (line for line in secret.splitlines() if len(line) >= _DISTINCTIVE_LENGTH)


def _in_double_quoted_yaml(secret: str) -> str:
    escaped = secret.encode("unicode_escape").decode().replace('"', '\\"')
    code = r"\\(\\|x\w{2}|u\w{4}|U\w{8})"
    return re.sub(code, lambda match: match[0][:2] + match[0][2:].upper(), escaped)


def _pattern(spelling: str) -> str:
    if len(spelling) >= _DISTINCTIVE_LENGTH:
        return re.escape(spelling)
    return rf"(?<![A-Za-z\d]){re.escape(spelling)}(?![A-Za-z\d])"
