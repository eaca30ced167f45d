"""pp and fsdp_pp, on real decoders and real ranks."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.decoders import (
    NO_DROPOUT,
    OWN_LOSS,
    assert_trains_as_one_process,
    write_decoder,
    write_mistake,
)

from epochbench.engines.layouts.pipeline import schedule
from epochbench.engines.layouts.stage import stage_of_each_block
from epochbench.errors import CaseFailure
from epochbench.results import metrics

slow = pytest.mark.slow

FROZEN_FIRST_STAGE = """
def network():
    model = decoder()
    for frozen in (model.model.embed_tokens, model.model.layers[0]):
        frozen.requires_grad_(False)
    return model
"""


def test_tied_embeddings_and_batches_of_unequal_length(rig, tmp_path):
    split = assert_trains_as_one_process(rig, write_decoder(tmp_path), "pp", grad_accum=4)
    values, _ = metrics.read_all(split)
    assert values["ideal_pipeline_bubble"] == 1 / 5
    assert 0 < values["pipeline_bubble"] < 1
    assert {"gradient audit", "replicas", "same batch", "updates"} <= set(split.verification.checks)


@slow
@pytest.mark.parametrize(
    ("strategy", "topology", "model", "settings"),
    [
        ("pp", "1x4", {"kind": "qwen3", "batches": "packed", "num_hidden_layers": 5}, {}),
        ("fsdp_pp", "1x4", {"kind": "mistral", "sliding_window": 4, "num_hidden_layers": 4}, {}),
        ("pp", "1x2", {"kind": "gpt2", "extra": OWN_LOSS, **NO_DROPOUT}, {}),
        ("pp", "1x2", {"kind": "bloom"}, {}),  # its blocks return tuples
        (
            "fsdp_pp",
            "1x2",
            {"kind": "granite", "embedding_multiplier": 3.0, "tie_word_embeddings": False},
            {"activation_checkpointing": True},
        ),
        ("pp", "1x2", {"kind": "gemma3_text", "extra": FROZEN_FIRST_STAGE}, {}),
    ],
)
def test_a_family_trains_as_one_process(rig, tmp_path, strategy, topology, model, settings):
    path = write_decoder(tmp_path, **model)
    assert_trains_as_one_process(rig, path, strategy, topology, grad_accum=4, **settings)


@slow
@pytest.mark.parametrize(("strategy", "precision"), [("pp", "bf16"), ("fsdp_pp", "bf16-native")])
def test_sixteen_bits(rig, tmp_path, strategy, precision):
    result = rig.train(write_decoder(tmp_path), strategy, precision=precision, grad_accum=2)
    assert result.verification.verdict == "verified"


@slow
def test_a_replay_with_fewer_blocks_fills_every_stage(rig, tmp_path):
    model = write_decoder(tmp_path, "gpt2", num_hidden_layers=5)  # with dropout
    verification = rig.runner(model, "pp", "1x3", grad_accum=4, is_too_large=True).verify()
    assert verification.verdict == "verified"
    assert "replay in eval mode" in verification.checks


MISTAKE = """
from epochbench.engines.layouts.pipeline import Pipeline
from epochbench.engines.layouts.stage import Stage

class strategy(Pipeline):
    {}
"""
MISTAKES = {
    "tied gradients not summed": "def sum_shared_gradients(self): pass",
    "tied weight clipped twice": "def counts_towards_norm(self, name): return True",
    "clipped by each stage's norm": """def clip(self, norm):
        torch.nn.utils.clip_grad_norm_(self.objective.trainable(), norm)""",
    "divided by the micro-batches twice": """def backward(self, loss):
        super().backward(loss)
        for weight in self.objective.trainable():
            if weight.grad is not None:
                weight.grad /= self.case.grad_accum""",
    "a mean of micro-batches' means": """def forward(self, batch):
        self.objective.tokens_per_pass = None
        return super().forward(batch)""",
    "no mask after the first stage": """def forward(self, batch):
        return super().forward(batch | {"attention_mask": None} if self.rank else batch)""",
    "activations scaled as embeddings": """class stage_class(Stage):
        def enter(self, *inputs):
            (hidden, *others), keywords = super().enter(*inputs)
            return (hidden * 1.1 if self.index else hidden, *others), keywords""",
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if "summed" in name else [slow]) for name in MISTAKES]
)
def test_a_mistake_is_wrong(rig, tmp_path, name):
    strategy = write_mistake(tmp_path, MISTAKE.format(MISTAKES[name]))
    with pytest.raises(CaseFailure, match=r"wrong: .*gradient.* differs"):
        rig.runner(write_decoder(tmp_path), strategy, grad_accum=2).verify()


@slow
def test_a_loss_that_calls_the_model_twice_is_refused(rig, tmp_path):
    extra = "def loss(model, batch): return model(**batch).loss + model(**batch).loss"
    with pytest.raises(CaseFailure, match="the workload calls them again"):
        rig.train(write_decoder(tmp_path, extra=extra), "pp", grad_accum=2)


@slow
def test_an_evaluation_that_fails_on_the_last_stage_leaves_no_rank_waiting(rig, tmp_path):
    extra = "def evaluate(model, batch): return {'loss': model(**batch).los}"
    result = rig.train(write_decoder(tmp_path, extra=extra), "pp", grad_accum=2)
    assert result.verification.verdict == "verified"
    assert "has no attribute 'los'" in result.runs[0].evaluation.reason


@pytest.mark.parametrize(
    ("topology", "settings", "reason"),
    [
        ("1x2", {}, "2 stages need at least 2 micro-batches, and a step has 1"),
        ("1x4", {"grad_accum": 4}, "2 blocks do not fill 4 stages"),
        ("1x1", {}, "and there is one"),
    ],
)
def test_a_pipeline_that_cannot_work_is_skipped(rig, tmp_path, topology, settings, reason):
    with pytest.raises(pytest.skip.Exception, match=reason):
        rig.runner(write_decoder(tmp_path), "pp", topology, **settings)


@given(stages=st.integers(1, 16), more=st.integers(0, 40))
def test_stages_are_even_and_each_keeps_few_micro_batches(stages, more):
    of_blocks = stage_of_each_block(stages + more, stages)
    sizes = [of_blocks.count(stage) for stage in range(stages)]
    assert of_blocks == sorted(of_blocks)
    assert sizes[-1] == min(sizes) >= max(1, max(sizes) - 1)
    for stage in range(stages):
        actions = schedule(stage, stages, stages + more)
        kept = [2 * actions[:n].count("forward") - n for n in range(len(actions) + 1)]
        assert (min(kept), max(kept), kept[-1]) == (0, stages - stage, 0)
        assert len(actions) == 2 * (stages + more)
