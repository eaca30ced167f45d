"""--data for a language model: which files and columns are read, and the sequences they make."""

import csv
import gzip
import io
import json
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from epochbench import InputError
from epochbench.datasets import corpus
from epochbench.datasets.corpus import documents, finding

TEXTS = ["NA", "007", 'a "quoted", café;\nsecond line', "2020-01-01"]
ROWS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
CHAT = [{"role": "user", "content": "a b"}, {"role": "assistant", "content": "c d"}]
WORDS = ["?", "<end>", "<user>", "<assistant>", "a", "b", "c", "d", "2025"]
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)


def json_lines(rows):
    return "".join(f"{json.dumps(row, ensure_ascii=False)}\n" for row in rows)


def table(rows, delimiter=","):
    out = io.StringIO()
    writer = csv.DictWriter(out, rows[0], delimiter=delimiter)
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue()


def parquet(rows):
    out = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), out)
    return out.getvalue()


def written(folder, contents):
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def word_tokenizer(template=TEMPLATE):
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="<end>", chat_template=template
    )


def words_of(tokens):
    return " ".join("-" if token == corpus.IGNORED else WORDS[token] for token in tokens.tolist())


FORMATS = {
    "a.jsonl": json_lines(ROWS),
    "mixed types.ndjson": json_lines([ROWS[0] | {"id": [{}]}, *ROWS[1:]]),
    "utf16.JSONL": json_lines(ROWS).replace("}\n", "}\r\n\r\n").encode("utf-16"),
    "a[1]*::b.jsonl.gz": gzip.compress(json_lines(ROWS).encode("utf-8-sig")),
    "unpacked.jsonl.gz": json_lines(ROWS),
    "packed.jsonl": gzip.compress(json_lines(ROWS).encode()),
    "list.json": "\n" + json.dumps(ROWS, indent=2),
    "list16.json.gz": gzip.compress(json.dumps(ROWS, ensure_ascii=False).encode("utf-16")),
    "a.csv": table(ROWS),
    "typed.csv": table(ROWS).replace("id,text", "ID, Text") + ",\n",
    "one column.csv": table([{"text": text} for text in TEXTS]).encode("utf-8-sig"),
    "excel.csv.gz": gzip.compress(table(ROWS, ";").encode("utf-8-sig")),
    "a.tsv": table(ROWS, "\t").encode("utf-16"),
    "a.parquet": parquet(ROWS),
}


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_documents(tmp_path, name):
    found = corpus.read(
        written(tmp_path, {name: FORMATS[name]}), None, length=40, rows=9, padded=True
    )
    ids, mask = found.columns["input_ids"], found.columns["attention_mask"]
    texts = [bytes(row[real == 1].tolist()).decode() for row, real in zip(ids, mask, strict=True)]
    assert texts == [f"{text}\n" for text in TEXTS]
    assert found.columns["labels"].equal(ids.where(mask == 1, corpus.IGNORED))
    assert found.origin == f"the text of {name}"


@settings(max_examples=8, deadline=None)
@given(texts=st.lists(st.text(min_size=1), min_size=4), length=st.integers(2, 8))
def test_packing_loses_nothing_but_the_last_part_of_a_row(tmp_path_factory, texts, length):
    path = tmp_path_factory.getbasetemp() / "documents.jsonl"
    path.write_text(json_lines({"text": text} for text in texts))
    whole = "".join(f"{text}\n" for text in texts).encode()
    packed = corpus.read(path, None, length=length, rows=10**6).columns["input_ids"]
    assert bytes(packed.flatten().tolist()) == whole[: len(whole) // length * length]


@given(lines=st.lists(st.integers(0, 30)), is_ended=st.booleans())
def test_plain_text_is_cut_where_format_1_runs_cut_it(lines, is_ended):
    whole = "\n".join("x" * length for length in lines) + "\n" * is_ended
    file, expected = io.StringIO(whole), []
    while piece := file.read(8):
        expected.append(piece + file.readline(8))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(documents, "_PIECE_CHARACTERS", 8)
        assert list(documents._pieces(io.StringIO(whole))) == expected


@pytest.mark.parametrize(
    ("row", "tokens", "labels"),
    [
        ({"messages": CHAT}, "<user> a b <end> <assistant> c d <end>", None),
        ({"prompt": "a", "messages": CHAT}, "<user> a b <end> <assistant> c d <end>", None),
        ({"prompt": "a b", "completion": " c d"}, "a b c d <end>", "- - c d <end>"),
        (
            {"prompt": CHAT[:1], "completion": CHAT[1:]},
            "<user> a b <end> <assistant> c d <end>",
            "- - - - - c d <end>",
        ),
    ],
)
@pytest.mark.parametrize("save", [json_lines, parquet])
def test_chats_and_completions(tmp_path, save, row, tokens, labels):
    written(tmp_path, {"a.jsonl" if save is json_lines else "a.parquet": save([row])})
    found = corpus.read(tmp_path, word_tokenizer(), length=len(tokens.split()), rows=9)
    assert words_of(found.columns["input_ids"][0]) == tokens
    assert words_of(found.columns["labels"][0]) == (labels or tokens)
    assert ("chat template" in found.origin) == ("<user>" in tokens)


def test_a_chat_without_a_template_is_written_plainly_and_says_so(tmp_path):
    written(tmp_path, {"a.csv": table([{"messages": json.dumps(CHAT)}])})
    found = corpus.read(tmp_path, None, length=26, rows=9)
    assert bytes(found.columns["input_ids"][0].tolist()) == b"user: a b\nassistant: c d\n\n"
    assert "for want of a chat template" in found.origin


def test_a_template_that_writes_the_date_gives_the_same_data_every_day(tmp_path):
    written(tmp_path, {"a.jsonl": json_lines([{"messages": CHAT}])})
    found = corpus.read(tmp_path, word_tokenizer("{{ strftime_now('%Y') }}"), length=3, rows=1)
    assert words_of(found.columns["input_ids"][0]) == "? ? 2025"


def test_the_shares_of_padding_and_of_prompts_are_stated(tmp_path):
    rows = [{"prompt": "a " * size, "completion": "b c"} for size in (1, 3, 10)]
    written(tmp_path, {"a.jsonl": json_lines(rows)})
    found = corpus.read(tmp_path, word_tokenizer(), length=10, rows=9, padded=True)
    assert corpus.describe_use(found.columns) == (
        "2 padded sequences of 10 tokens, with 50% padding and 20% prompts, which tokens/s "
        "leaves out"
    )


@pytest.mark.parametrize(
    ("present", "used"),
    [
        ("LICENSE.txt train.json", "train.json"),
        ("README.txt Licence-MIT.txt CC-BY-4.0.txt book.txt .notes.txt", "book.txt"),
        ("train_README.txt LICENSES/bsd.txt dataset_info.json a.csv", "a.csv"),
        ("data/test-0.parquet data/train-0.parquet notes.txt", "data/train-0.parquet"),
        ("train/part10.txt train/part2.txt valid/part1.txt", "train/part2.txt train/part10.txt"),
        ("dev.jsonl latest.jsonl", "latest.jsonl"),
        ("test.txt", "test.txt"),
        ("a-0-2a1df75c6b.json.gz a-1-ffe0c2a911.json.gz", None),
    ],
)
def test_a_folder_gives_its_training_shards(tmp_path, present, used):
    written(tmp_path, dict.fromkeys(present.split(), ""))
    assert finding.find(tmp_path) == [tmp_path / name for name in (used or present).split()]


def test_only_the_shards_that_are_needed_are_read(tmp_path):
    written(tmp_path, {"s1.txt": "abc", "s2.txt": "defg", "s3.txt": b"\xff broken"})
    found = corpus.read(tmp_path, None, length=3, rows=2)
    assert bytes(found.columns["input_ids"].flatten().tolist()) == b"abcdef"
    assert found.origin == "s1.txt to s2.txt (2 of 3 shards)"


@pytest.mark.parametrize("save", [json_lines, json.dumps, table])
def test_memory_does_not_grow_with_the_file(tmp_path, save):
    path = tmp_path / ("a.csv" if save is table else "a.json")

    def peak(rows):
        path.write_text(save([{"text": "word " * 200}] * rows))
        tracemalloc.start()
        corpus.read(path, None, length=64, rows=160)
        bytes_used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return bytes_used

    assert peak(3_000) > peak(30_000) / 1.5


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"a.txt": "short"}, "has 5 tokens, and one sequence needs 64"),
        ({"a.csv": ""}, "has 0 tokens"),
        ({"a.txt": "caf\xe9 ".encode("cp1252") * 99}, "a.txt is not UTF-8"),
        ({"a.csv": "text\ncaf\xe9".encode("cp1252")}, "a.csv is not UTF-8"),
        ({"a.jsonl": '{"text": "a"}\n\n{"prompt": "b"}'}, "line 3, has a bad text: Field required"),
        ({"a.jsonl": '{"text": "a'}, "line 1, is not JSON"),
        ({"a.json": '[{"text": "a"}, {"te'}, "a.json is damaged or cut short"),
        ({"a.json": '["a"]'}, "row 1, is not an object"),
        ({"a.csv": "instruction,output\na,b"}, "row 1, has instruction, output. It needs text"),
        ({"a.csv": "text\nhello, world"}, "a.csv is damaged"),
        ({"a.jsonl": '{"messages": [{"from": "me"}]}'}, "line 1, has a bad messages.role"),
        ({"a.jsonl": json_lines([{"prompt": "a" * 99, "completion": ""}])}, "raise --seq-len"),
        ({"a.parquet": parquet(ROWS)[:-9]}, "a.parquet is damaged or cut short"),
        ({"a.txt.gz": gzip.compress(b"a" * 999)[:-9]}, "a.txt.gz is damaged or cut short"),
        ({"a.txt": "version https://git-lfs.github.com/spec/v1\n" * 3}, "git lfs pull"),
        ({"LICENSE.txt": "a" * 99, "README.md": ""}, "holds no .* apart from any licence"),
        ({"about.txt": "", "book.txt": ""}, "about.txt and book.txt, which are not numbered"),
    ],
)
def test_bad_data_is_refused(tmp_path, contents, message):
    with pytest.raises(InputError, match=message):
        corpus.read(written(tmp_path, contents), None, length=64, rows=9)


def test_a_chat_that_the_template_refuses_is_named(tmp_path):
    written(tmp_path, {"a.jsonl": json_lines([{"messages": CHAT}])})
    strict = word_tokenizer("{{ raise_exception('roles must alternate') }}")
    with pytest.raises(InputError, match="line 1, cannot be tokenised: roles must alternate"):
        corpus.read(tmp_path, strict, length=4, rows=1)
