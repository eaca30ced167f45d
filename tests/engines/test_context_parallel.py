"""cp and fsdp_cp, on real decoders and real ranks."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from support.decoders import (
    NO_DROPOUT,
    OWN_LOSS,
    READS_LOGITS,
    assert_trains_as_one_process,
    write_decoder,
    write_mistake,
)
from torch import nn

from epochbench.accelerator import host_random
from epochbench.engines.building import blocks
from epochbench.engines.layouts import context, randomness
from epochbench.engines.layouts.logits import SplitLogits
from epochbench.errors import CaseFailure
from epochbench.plan.layout import Axes

slow = pytest.mark.slow


def test_left_padding_of_unequal_length_with_accumulation(rig, tmp_path):
    split = assert_trains_as_one_process(rig, write_decoder(tmp_path), "cp", grad_accum=2)
    assert (split.case.cp_size, split.case.micro_batch) == (2, 4)


@slow
@pytest.mark.parametrize(
    ("strategy", "topology", "model", "settings"),
    [
        ("cp", "1x4", {"kind": "qwen3", "batches": "packed"}, {}),  # two key heads for four ranks
        ("fsdp_cp", "1x4", {"kind": "mistral", "sliding_window": 4}, {"grad_accum": 2}),
        ("cp", "1x2", {"kind": "gpt2", "extra": OWN_LOSS, **NO_DROPOUT}, {}),
        ("cp", "1x2", {"kind": "granite", "logits_scaling": 4.0, "extra": READS_LOGITS}, {}),
        (
            "fsdp_cp",
            "1x2",
            {"kind": "gemma3_text", "batches": "right_padded", "final_logit_softcapping": 3.0},
            {"activation_checkpointing": True},
        ),
        ("cp", "1x2", {"kind": "mixtral", "num_local_experts": 4}, {}),
    ],
)
def test_a_family_trains_as_one_process(rig, tmp_path, strategy, topology, model, settings):
    path = write_decoder(tmp_path, **model)
    assert_trains_as_one_process(rig, path, strategy, topology, **settings)


@slow
@pytest.mark.parametrize(("strategy", "precision"), [("cp", "bf16"), ("fsdp_cp", "bf16-native")])
def test_sixteen_bits(rig, tmp_path, strategy, precision):
    result = rig.train(write_decoder(tmp_path), strategy, precision=precision)
    assert result.verification.verdict == "verified"


@slow
def test_a_model_with_dropout_is_replayed_without_it(rig, tmp_path):
    verification = rig.train(write_decoder(tmp_path, "gpt2"), "cp").verification
    assert verification.verdict == "verified"
    assert "replay in eval mode" in verification.checks


MISTAKE = """
from epochbench.engines.layouts.context import ContextParallel
from epochbench.engines.layouts.sequences import SequenceSplit
from torch.nn.functional import cross_entropy, pad
from epochbench.engines.layouts.exchange import all_gather

class Split(SequenceSplit):
    {}

class strategy(ContextParallel):
    split_class = Split
"""
NO_OFFSET = """def positions(self, given):
        own = super().positions(given)
        return given if own is given else given[:, : own.size(1)]"""
NO_MASK = """def attention(self, module, query, key, value, mask, **options):
        return super().attention(module, query, key, value, None, **options)"""
SHIFTS_AFTER_SPLITTING = """def loss(self, logits, labels, vocab_size, **_):
        own = self.part(labels, filler=-100)[:, 1:].flatten()
        total = cross_entropy(logits.part[:, :-1].flatten(0, 1), own, reduction="sum")
        return all_gather(total, self.group).sum() / (labels[:, 1:] != -100).sum()"""
MEAN_ON_EACH_RANK = """def loss(self, logits, labels, vocab_size, **_):
        own = self.part(pad(labels[:, 1:], (0, 1), value=-100), filler=-100)
        mean = cross_entropy(logits.part.flatten(0, 1), own.flatten())
        return all_gather(mean, self.group).mean()"""


@pytest.mark.parametrize(
    ("mistake", "model"),
    [
        pytest.param(NO_OFFSET, {"initializer_range": 0.02}, id="no position offset"),
        pytest.param(NO_MASK, {}, id="no mask for left padding", marks=slow),
        pytest.param(NO_MASK, {"batches": "packed"}, id="no mask for documents", marks=slow),
        pytest.param(
            NO_MASK,
            {"kind": "mistral", "sliding_window": 4, "batches": "right_padded"},
            id="no mask for a window",
            marks=slow,
        ),
        pytest.param(SHIFTS_AFTER_SPLITTING, {}, id="labels shifted late", marks=slow),
        pytest.param(MEAN_ON_EACH_RANK, {}, id="a mean on each rank", marks=slow),
    ],
)
def test_a_mistake_is_wrong(rig, tmp_path, mistake, model):
    strategy = write_mistake(tmp_path, MISTAKE.format(mistake))
    with pytest.raises(CaseFailure, match=r"wrong: .*differs from one process's"):
        rig.runner(write_decoder(tmp_path, **model), strategy).verify()


UNSEEDED = """
import numpy
def noisy(rows):
    return right_padded([row.roll(numpy.random.default_rng().integers(99).item()) for row in rows])
"""


@slow
def test_a_group_whose_ranks_augment_their_batch_differently_is_wrong(rig, tmp_path):
    with pytest.raises(CaseFailure, match=r"wrong: ranks 0 and 1 .* loaded different ones"):
        rig.train(write_decoder(tmp_path, batches="noisy", extra=UNSEEDED), "cp")


def test_a_replay_with_fewer_blocks_keeps_one_with_other_settings():
    config = transformers.AutoConfig.for_model("gemma3_text", num_hidden_layers=12)
    with torch.device("meta"):
        network = transformers.AutoModelForCausalLM.from_config(config)
    kept = blocks.shorten(network, list(network.model.layers), {}, Axes(cp_size=2))
    assert [block.layer_idx for block in kept] == [0, 1, 5]  # every sixth has no window


@slow
def test_a_loss_that_reads_each_blocks_output_is_refused(rig, tmp_path):
    extra = "def loss(model, batch): return model(**batch, output_hidden_states=True).loss"
    with pytest.raises(CaseFailure, match="output_hidden_states needs every block's whole output"):
        rig.train(write_decoder(tmp_path, extra=extra), "cp")


@pytest.mark.parametrize(
    ("kind", "config", "reason"),
    [
        ("llama", {"num_attention_heads": 2}, "2 heads do not divide among 4 ranks"),
        ("llama", {"attn_implementation": "eager"}, "attention is eager"),
        ("mixtral", {"output_router_logits": True}, "output_router_logits needs"),
        ("mamba", {}, "mixes tokens by other means"),
        ("bloom", {}, "does not use transformers' attention interface"),
        ("opt", {"layerdrop": 0.1}, "ranks would skip different blocks"),
    ],
)
def test_a_model_that_cannot_be_split_says_why(kind, config, reason):
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=2, **config)
    with torch.device("meta"):
        network = transformers.AutoModelForCausalLM.from_config(config)
    assert reason in next(context.problems(network, 4))


def test_a_model_that_is_no_decoder_says_why():
    assert "the model holds 0" in next(context.problems(nn.Linear(2, 2), 2))


def test_logits_are_gathered_only_when_more_than_scaling_needs_them():
    joins = []
    split = SplitLogits.of(
        torch.ones(1, 2, 3), lambda part: joins.append(1) or part.repeat(1, 2, 1)
    )
    capped = (torch.tanh(split / 2) * 2).float()
    assert (capped.part.shape, joins) == ((1, 2, 3), [])
    assert capped.shape == (1, 4, 3)
    assert capped.sum().item() == pytest.approx(24 * math.tanh(0.5))
    assert joins == [1]


def test_ranks_draw_their_own_dropout_and_stay_in_step():
    def draws(rank):
        host_random.seed(0)
        accelerator = SimpleNamespace(
            rank_info=SimpleNamespace(rank=rank), generators=lambda: [torch.default_generator]
        )
        within = []
        for _ in range(2):
            with randomness.of_this_rank(accelerator):
                within.append(torch.rand(1 + rank)[0].item())
                np.random.rand(1 + rank)
        return within, (torch.rand(()).item(), np.random.rand())

    (first, after_first), (second, after_second) = draws(0), draws(1)
    assert len({*first, *second}) == 4
    assert after_first == after_second
