"""Reading, generating and fetching the built-in models' data."""

import functools
import gzip
import hashlib
import http.server
import json
import struct
import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.machine import reference_data

from epochbench import Context, InputError, locations
from epochbench.datasets import mnist, squad
from epochbench.worker import loading

IMAGES, LABELS = mnist.generate(100)
NAMES = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"
CONTENTS = (
    struct.pack(">4I", 0x803, 100, 28, 28) + IMAGES.numpy().tobytes(),
    struct.pack(">2I", 0x801, 100) + LABELS.byte().numpy().tobytes(),
)


def write_mnist(folder, rename=str, pack=bytes):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in zip(NAMES, CONTENTS, strict=True):
        (folder / rename(name)).write_bytes(pack(content))


def squad_json(context, question="Which?", answer=None, start=None):
    answers = [{"text": answer, "answer_start": start or context.index(answer)}] if answer else []
    entry = {"id": "q1", "question": question, "answers": answers, "is_impossible": not answer}
    return json.dumps({"data": [{"paragraphs": [{"context": context, "qas": [entry]}]}]})


@pytest.mark.parametrize(
    ("folder", "rename", "pack"),
    [
        (".", str, bytes),
        (".", "{}.gz".format, gzip.compress),
        (".", "{}.gz".format, bytes),  # unpacked by a browser
        (".", lambda name: name.replace("-idx", ".idx"), bytes),
        ("MNIST/raw", str, bytes),
        ("FashionMNIST/raw", "{}.gz".format, gzip.compress),
    ],
)
def test_every_layout_gives_the_same_images(tmp_path, folder, rename, pack):
    write_mnist(tmp_path / folder, rename, pack)
    images, labels = mnist.load(tmp_path, None)
    assert images.equal(IMAGES)
    assert labels.equal(LABELS)


@given(cut=st.integers(0, 1000), pack=st.sampled_from([bytes, gzip.compress]))
def test_a_truncated_file_is_named(tmp_path_factory, cut, pack):
    folder = tmp_path_factory.getbasetemp() / "truncated"
    write_mnist(folder, pack=lambda content: pack(content)[: -1 - cut])
    with pytest.raises(InputError, match=r"train-images-idx3-ubyte is truncated.*Delete it"):
        mnist.load(folder, None)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"<html>Not found, sorry</html>", "not in MNIST's IDX format"),
        (struct.pack(">4I", 0x803, 2**31, 28, 28), "limit of 1024 MiB"),
        (struct.pack(">4I", 0x803, 1, 28, 28) + bytes(784), "1 images and 100 labels"),
    ],
)
def test_other_content_is_refused(tmp_path, content, message):
    write_mnist(tmp_path)
    (tmp_path / NAMES[0]).write_bytes(content)
    with pytest.raises(InputError, match=message):
        mnist.load(tmp_path, None)


def test_two_data_sets_in_one_folder_are_not_guessed_between(tmp_path):
    write_mnist(tmp_path / "MNIST/raw")
    write_mnist(tmp_path / "FashionMNIST/raw")
    with pytest.raises(InputError, match="Point --data at one"):
        mnist.load(tmp_path, None)


def test_generated_data_changes_only_with_its_id():
    """Saved runs are taken for the same work by these ids."""
    spans = squad.generate(10, length=64, vocabulary=100)
    digests = [
        hashlib.sha256(t.numpy().tobytes()).hexdigest()[:8] for t in (IMAGES, spans["input_ids"])
    ]
    assert dict(zip([mnist.GENERATED_ID, squad.GENERATED_ID], digests, strict=True)) == {
        "generated-images-v1-seed0": "6b4b120c",
        "generated-spans-v1-seed0": "458bd2c0",
    }


def test_siamese_pairs_are_labelled_by_their_classes(tmp_path):
    write_mnist(tmp_path)
    pairs, same = loading.load(locations.MODELS / "siamese_resnet.py").pairs(tmp_path, 60).tensors
    label_of = {image.numpy().tobytes(): label for image, label in zip(IMAGES, LABELS, strict=True)}
    labels = torch.tensor([[label_of[image.numpy().tobytes()] for image in pair] for pair in pairs])
    assert (labels[:, 0] == labels[:, 1]).equal(same)
    assert same.sum() == 30


def test_the_full_recipes():
    found = {}
    for name in ("mnist_rnn", "siamese_resnet", "bert_qa"):
        workload = loading.load_workload(locations.MODELS / f"{name}.py", Context(preset="full"))
        with torch.device("meta"):
            weights = list(workload.model().parameters())
        optimizer = workload.optimizer(weights)
        found[name] = (
            sum(weight.numel() for weight in weights),
            len(workload.dataset()) // workload.batch_size,
            workload.epochs,
            type(optimizer).__name__,
            optimizer.defaults["lr"],
        )
    assert found == {
        "mnist_rnn": (26_602, 937, 14, "Adadelta", 0.1),
        "siamese_resnet": (11_432_897, 937, 15, "Adadelta", 1.0),
        "bert_qa": (108_893_186, 1268, 5, "AdamW", 3e-5),
    }


@pytest.fixture(scope="module")
def word_tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{n}" for n in range(200))]
    (folder / "vocab.txt").write_text("\n".join(words))
    bert = loading.load(locations.MODELS / "bert_qa.py")
    return bert.tokenizer(Context(preset="quick", tokenizer=folder))


@given(size=st.integers(1, 200), draw=st.data())
def test_a_window_points_at_the_answer_exactly_when_it_holds_it(word_tokenizer, size, draw):
    first = draw.draw(st.integers(0, size - 1))
    words = [f"w{n}" for n in range(size)]
    answer = " ".join(words[first : first + draw.draw(st.integers(1, 8))])
    start = len(" ".join([*words[:first], ""]))
    question = squad.Question("what " * 50, " ".join(words), (start, start + len(answer)))
    windows = squad.windows([question], word_tokenizer, length=48, stride=8)
    seen, labelled = set(), 0
    for ids, types, _, left, right in zip(*windows.values(), strict=True):
        shown = word_tokenizer.decode(ids[types == 1], skip_special_tokens=True)
        seen |= set(shown.split())
        expected = answer if f" {answer} " in f" {shown} " else "[CLS]"
        assert word_tokenizer.decode(ids[left : right + 1]) == expected
        labelled += expected == answer
    assert seen == set(words)
    assert labelled >= 1


def test_a_question_with_no_answer_points_at_cls(tmp_path, word_tokenizer):
    (tmp_path / "train-v2.0.json").write_text(squad_json("w1 w2"), encoding="utf-16")
    windows = squad.windows(squad.read(tmp_path), word_tokenizer, length=16, stride=2)
    assert (windows["start_positions"].item(), windows["end_positions"].item()) == (0, 0)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (squad_json("w1 w2", answer="w2")[:-9], "truncated or not in SQuAD's format"),
        ('{"data": [{"title": "x"}]}', r"data\.0\.paragraphs"),
        (squad_json("w1 w2", answer="w2", start=1), "question q1 is not at character 1"),
    ],
)
def test_bad_squad_json(tmp_path, text, message):
    (tmp_path / "own.json").write_text(text)
    with pytest.raises(InputError, match=message):
        squad.read(tmp_path)


ROW = {"id": "a", "question": "Which?", "context": "w1 w2"}
ROW |= {"answers": {"text": ["w9", "w2"], "answer_start": [0, 3]}}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("own.json", json.dumps({"data": [ROW, ROW]})),
        ("own.json", json.dumps([ROW, ROW], indent=1)),
        ("own.jsonl", f"{json.dumps(ROW)}\r\n\r\n{json.dumps(ROW)}"),
    ],
)
def test_squad_in_hugging_faces_layouts(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert squad.read(tmp_path) == [("Which?", "w1 w2", (3, 5))] * 2


def test_a_few_bad_answers_are_skipped_and_counted_in_the_summary(project):
    bad = ROW | {"answers": {"text": ["w2"], "answer_start": [1]}}
    (project.path / "own.json").write_text(json.dumps([*[ROW] * 40, bad]))
    reads = """
def dataset(build=dataset):
    from epochbench.datasets import squad
    assert len(squad.read(Path("own.json"))) == 40
    return build()
"""
    run = project.bench("--model", project.model("net", reads), "--strategy=single")
    assert run.returncode == 0
    assert "WARNING: own.json: skipped 1 of 41 questions" in run.stdout


@pytest.fixture(scope="module")
def xquad(shared_project):
    file = reference_data("squad/xquad.en.json")
    assert shared_project.run("epochbench", "fetch", "bert_qa", "--data", file).returncode == 0
    return file


@pytest.mark.slow
def test_xquads_spans_decode_to_their_answers(xquad):
    bert = loading.load(locations.MODELS / "bert_qa.py")
    tokenizer = bert.tokenizer(Context(preset="full", data=xquad))
    questions, inexact = squad.read(xquad), []
    for question in questions:
        windows = squad.windows([question], tokenizer, length=384, stride=128)
        spans = zip(
            *(windows[k] for k in ("input_ids", "start_positions", "end_positions")), strict=True
        )
        decoded = {tokenizer.decode(ids[left : right + 1]) for ids, left, right in spans if left}
        (found,) = ("".join(text.replace("##", "").split()) for text in decoded)
        ids = tokenizer(question.context[slice(*question.answer)], add_special_tokens=False)
        answer = "".join(tokenizer.decode(ids["input_ids"]).split())
        assert answer in found
        inexact += [answer] * (answer != found)  # the answer ends inside a token
    assert len(questions) == 1190
    assert len(inexact) <= 3


def test_bert_trains_on_xquad(rig, xquad):
    result = rig.train("bert_qa", data=xquad, epochs=1)
    assert result.verification.verdict == "verified"
    assert result.final_loss < result.starting_loss


def test_outside_quick_bert_starts_from_the_pretrained_weights(xquad):
    from safetensors.torch import load_file

    bert, context = (
        loading.load(locations.MODELS / "bert_qa.py"),
        Context(preset="standard", data=xquad),
    )
    stored = load_file(bert.folder_with(context, "model.safetensors") / "model.safetensors")
    ours = bert.network(context).bert.embeddings.word_embeddings.weight
    assert ours.equal(stored["bert.embeddings.word_embeddings.weight"])


def test_a_benchmark_says_what_to_fetch(cold_project):
    (cold_project.path / "own.json").write_text(squad_json("w1 w2", answer="w2"))
    options = "--model", "bert_qa", "--strategy", "single", "--data", "own.json"
    run = cold_project.bench(*options, HF_HUB_CACHE=str(cold_project.path / "empty"))
    assert run.returncode == pytest.ExitCode.USAGE_ERROR
    assert "`epochbench fetch bert_qa --data" in run.stdout


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    folder = tmp_path / "mirror"
    write_mnist(folder, "{}.gz".format, gzip.compress)
    (folder / "train-v1.1.json").write_text(squad_json("w1 w2", answer="w2"))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("EPOCHBENCH_MIRROR", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield folder
        server.shutdown()


def test_one_folder_holds_every_models_data_and_only_the_missing_is_fetched(tmp_path, mirror):
    data = tmp_path / "data"
    mnist.fetch(data)
    squad.fetch(data)
    (mirror / f"{NAMES[0]}.gz").unlink()
    (data / f"MNIST/raw/{NAMES[1]}.gz").unlink()
    mnist.fetch(data)
    assert mnist.load(data, None)[1].equal(LABELS)
    assert squad.read(data) == [("Which?", "w1 w2", (3, 5))]


def test_a_bad_download_leaves_nothing(tmp_path, mirror):
    (mirror / f"{NAMES[0]}.gz").write_text("<html>Log in to the guest network</html>")
    with pytest.raises(InputError, match="did not give the expected file"):
        mnist.fetch(tmp_path / "data")
    assert not [path for path in (tmp_path / "data").rglob("*") if path.is_file()]
