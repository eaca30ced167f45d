"""The evaluation after training: each held-out sample once, under every engine."""

import json
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.machine import FASHION_MNIST, needs_images, reference_data
from support.user_files import write_model

from epochbench.datasets import answers, squad

NUMBERED = """
def held_out(): return {}
def evaluate(model, batch):
    model(batch[0])
    odd = batch[1][batch[1] % 2 == 1].double()
    return dict(mean=batch[1].double().mean(), odd=(odd.mean(), len(odd)), trains=model.training,
                perplexity=(batch[1].double().mean() / 10).exp())
"""
FIELDS = "eval_dataset=held_out, evaluate=evaluate"


@pytest.mark.parametrize(
    ("strategy", "topology", "held_out", "size"),
    [
        ("single", "1x1", "TensorDataset(inputs[:37], torch.arange(37))", 37),
        ("fsdp", "1x2", "TensorDataset(inputs[:37], torch.arange(37))", 37),
        ("deepspeed_zero3", "1x2", "[*zip(inputs, range(49))]", 49),
        ("ddp", "1x4", "[*zip(inputs, range(3))]", 3),
    ],
)
def test_each_sample_counts_once(rig, tmp_path, strategy, topology, held_out, size):
    model = write_model(tmp_path, "net", NUMBERED.format(held_out), FIELDS)
    mean = (size - 1) / 2
    expected = {"mean": mean, "odd": mean, "trains": 0, "perplexity": torch.e ** (mean / 10)}
    assert rig.train(model, strategy, topology).evaluation == pytest.approx(expected)


@pytest.mark.parametrize(
    ("extra", "reason"),
    [
        ("def evaluate(model, batch): 1 / 0", r"line \d+, raised ZeroDivisionError while evalu"),
        ("def evaluate(model, batch): return model(batch[0])", "returned a Tensor with no names"),
        ("def evaluate(model, batch): return {'a': batch[1]}", "no single number for a"),
        ("def held_out(): open('absent')", "FileNotFoundError while building its eval_dataset"),
    ],
)
def test_a_fault_in_it_costs_no_time(rig, tmp_path, extra, reason):
    result = rig.train(write_model(tmp_path, "net", NUMBERED.format("dataset()") + extra, FIELDS))
    assert (result.verification.verdict, result.evaluation) == ("verified", {})
    assert re.search(reason, result.runs[0].evaluation.reason)


def test_it_is_shown_stored_and_held_to_the_expectations(project):
    (project.path / "bench/expectations.toml").write_text("""
        [[expect]]
        hardware = "1 thread"
        min_evaluation = { accuracy = 0.5 }
        [[expect]]
        hardware = "1 thread"
        case = "*-ddp-*"
        max_evaluation.accuracy = 0.6
    """)
    options = "--model=examples/lightning_module.py", "--strategy=ddp", "--threads=1", "--epochs=1"
    run = project.bench(*options, "--benchmark-save=a")
    alone, ddp = (project.saved("a")[f"lightning_module-{name}"] for name in ("single", "ddp"))
    assert ddp["evaluation"] == pytest.approx(alone["evaluation"], abs=0.002)
    assert (alone["status"], ddp["status"]) == ("passed", "failed")
    assert re.match(r"accuracy is 0\.\d+, and must be at most 0.6 \(entry 2", ddp["reason"])
    for output in (run.stdout, project.run("epochbench", "report", "a").stdout):
        assert re.search(r"final loss +accuracy", output)
        assert f"{ddp['evaluation']['accuracy']:#.4g}" in output


@needs_images
@pytest.mark.slow
def test_engines_reach_the_same_accuracy_on_fashion_mnist(rig):
    engines = "single", "ddp", "fsdp", "deepspeed_zero3"
    results = [rig.train("mnist_rnn", name, data=FASHION_MNIST, epochs=1) for name in engines]
    alone, *others = (result.evaluation["accuracy"] for result in results)
    assert alone > 0.3
    assert others == pytest.approx([others[0]] * 3, abs=0.003)  # they draw the same dropout
    assert others[0] == pytest.approx(alone, abs=0.05)


@pytest.mark.parametrize(
    ("said", "right", "scores"),
    [
        ("The  Eiffel Tower!", ["Paris", "eiffel tower"], (1, 1)),
        ("in old Paris", ["Paris", "old old town"], (0, 0.5)),
        ("", ["Paris"], (0, 0)),
        ("", [], (1, 1)),
        ("Paris", [], (0, 0)),
    ],
)
def test_answers_are_scored_as_squad_does(said, right, scores):
    assert answers.score(said, right) == scores


@given(st.text(), st.text())
def test_f1_is_symmetric_and_no_less_than_exact_match(one, other):
    match, f1 = answers.score(one, [other])
    assert match <= f1 == answers.score(other, [one])[1] <= 1


@pytest.mark.slow
def test_a_model_that_was_trained_on_squad_answers_most_questions():
    from transformers import AutoModelForQuestionAnswering, AutoTokenizer

    name = "distilbert/distilbert-base-cased-distilled-squad"
    questions = squad.held_out(reference_data("squad/xquad.en.json"), trained=0)[::40]
    model = AutoModelForQuestionAnswering.from_pretrained(name)
    # Short windows, so that most questions have several.
    samples = answers.samples(questions, AutoTokenizer.from_pretrained(name), length=128, stride=32)
    with torch.no_grad():
        found = answers.evaluate(
            lambda token_type_ids, **inputs: model(**inputs),
            torch.utils.data.default_collate(samples),
        )
    assert 0.5 < found["exact_match"] < found["f1"]


def test_held_out_questions_share_no_paragraph_with_training(tmp_path):
    def write(name, *contexts):
        asked = [{"question": "?", "answers": []}] * 2
        paragraphs = [{"context": context, "qas": asked} for context in contexts]
        (tmp_path / name).write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))

    write("train-v1.1.json", "a", "b", "c")
    assert [one.question.context for one in squad.held_out(tmp_path, trained=3)] == ["c", "c"]
    write("dev-v1.1.json", "d")
    assert [one.question.context for one in squad.held_out(tmp_path, trained=3)] == ["d", "d"]
