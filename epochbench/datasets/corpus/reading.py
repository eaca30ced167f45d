"""A file's lines or rows, streamed by Hugging Face's `datasets`."""

import codecs
import csv
import itertools
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO, cast

import ijson

from epochbench import files, text
from epochbench.datasets.corpus.finding import format_of
from epochbench.errors import InputError

_HEAD_BYTES = 2**16
_CHUNK_CHARACTERS = 2**20
_BATCH_ROWS = 256
_LFS_POINTER = "version https://git-lfs"


@dataclass(frozen=True)
class Row:
    place: str  # for a message: "train.jsonl, line 7"
    columns: Any


class DataFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.format = format_of(path) or "text"
        with self._refusing(), files.unpacked(path) as file:
            head = file.read(_HEAD_BYTES)
            self._is_gzipped = files.is_gzipped(file)
        self._encoding = json.detect_encoding(head)
        self._head = head.decode(self._encoding, "ignore").lstrip("\r\n ")
        if self._head.startswith(_LFS_POINTER):
            raise InputError(f"{path} is a git-lfs pointer, and not the data. Run `git lfs pull`.")

    def lines(self) -> Iterator[str]:
        options = {"encoding": self._encoding, "chunksize": _CHUNK_CHARACTERS}
        for number, row in enumerate(self._stream("txt", keep_linebreaks=True, **options)):
            yield row["text"] if number else row["text"].removeprefix("\ufeff")  # left under gzip

    def rows(self) -> Iterator[Row]:
        if self.format == "text":
            yield from self._rows_of_lines()
        elif self.format == "json" and not self._head.lstrip().startswith("["):
            yield from self._rows_of_json_lines()
        else:
            for number, columns in enumerate(self._records(), start=1):
                yield Row(f"{self.path}, row {number}", columns)

    def _rows_of_lines(self) -> Iterator[Row]:
        for number, line in enumerate(self.lines(), start=1):
            if line.strip():
                yield Row(f"{self.path}, line {number}", {"text": line.removesuffix("\n")})

    def _rows_of_json_lines(self) -> Iterator[Row]:
        """Line by line, since `from_json` needs one schema for all rows, and names no line."""
        for row in self._rows_of_lines():
            try:
                yield Row(row.place, json.loads(row.columns["text"]))
            except (ValueError, RecursionError) as error:
                raise InputError(
                    f"{row.place}, is not JSON ({error}). Put one object on each line, or all of "
                    "them in one list."
                ) from None

    def _records(self) -> Iterator[Any]:
        if self.format == "parquet":
            return self._stream("parquet", batch_size=_BATCH_ROWS)
        if self.format == "json":
            return self._items_of_json_list()
        return self._rows_of_csv()

    def _items_of_json_list(self) -> Iterator[Any]:
        """`from_json` would read a list whole."""
        with self._refusing(), files.unpacked(self.path) as file:
            in_utf8 = codecs.EncodedFile(cast(BinaryIO, file), "utf-8", self._encoding)
            # ijson would prefer `readinto`, which does not recode.
            yield from ijson.items(SimpleNamespace(read=in_utf8.read), "item", use_float=True)

    def _rows_of_csv(self) -> Iterator[Any]:
        header = next(iter(self._head.splitlines()), "")
        delimiter = max(",;\t", key=header.count)  # a spreadsheet's choice follows its locale
        titles = next(csv.reader([header], delimiter=delimiter), [])
        numbers = [str(number) for number in range(len(titles))]
        rows = self._stream(
            "csv",
            delimiter=delimiter,
            encoding=self._encoding,
            # Read as a row, the header makes a longer row an error. pandas would drop its cells.
            header=None,
            names=numbers,
            converters=dict.fromkeys(numbers, str),  # "007" and "NA" are text too
            na_filter=False,
            chunksize=_BATCH_ROWS,
        )
        names = [title.strip().lower() for title in titles]
        for row in itertools.islice(rows, 1, None):
            if any(row.values()):
                yield dict(zip(names, row.values(), strict=True))

    def _stream(self, suffix: str, **options: Any) -> Iterator[dict[str, Any]]:
        from datasets import IterableDataset  # slow to import, and only one process needs it

        # Not `load_dataset`, which reports each call to the hub.
        readers = {
            "txt": IterableDataset.from_text,
            "csv": IterableDataset.from_csv,
            "parquet": IterableDataset.from_parquet,
        }
        if not self._head:
            return
        with tempfile.TemporaryDirectory() as scratch, self._refusing():
            # It takes a name as a pattern or a URL, and tells gzip by the suffix.
            link = Path(scratch, f"data.{suffix}{'.gz' if self._is_gzipped else ''}")
            link.symlink_to(self.path.absolute())
            dataset = readers[suffix](str(link), cache_dir=scratch, **options)
            for batch in dataset.iter(_BATCH_ROWS):
                for values in zip(*batch.values(), strict=True):
                    yield dict(zip(batch, values, strict=True))

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except UnicodeError as error:
            raise InputError(
                f"{self.path} is not UTF-8 text. Save it as UTF-8, and pack it only with gzip."
            ) from error
        except (ValueError, EOFError, OSError, ijson.JSONError) as error:
            cause = text.plain(str(error).strip().partition("\n")[0].rstrip("."))
            raise InputError(f"{self.path} is damaged or cut short: {cause}.") from error
