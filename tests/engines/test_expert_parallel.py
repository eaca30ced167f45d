"""ep, on real mixtures of experts and real ranks."""

import pytest
from support.decoders import assert_trains_as_one_process, write_decoder, write_mistake
from support.rig import losses

from epochbench.engines.versions import is_older
from epochbench.errors import CaseFailure

slow = pytest.mark.slow
pytestmark = pytest.mark.skipif(is_older("transformers", "5"), reason="its experts are not stacked")

MIXTRAL = {"kind": "mixtral", "num_local_experts": 4}
SMALL = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}
# The first two experts get every token.
FAVOURS_TWO = """
def network():
    model = decoder()
    for block in model.model.layers:
        block.mlp.gate.register_forward_hook(
            lambda _, __, out: (*out[:2], torch.arange(2).expand_as(out[2]))
        )
    return model
"""


def test_a_rank_whose_experts_get_no_tokens(rig, tmp_path):
    model = write_decoder(tmp_path, extra=FAVOURS_TWO, **MIXTRAL)
    split = assert_trains_as_one_process(rig, model, "ep", grad_accum=2)
    assert split.reading("expert_imbalance", max) == 2


@slow
@pytest.mark.parametrize(
    ("topology", "model", "settings"),
    [
        ("1x4", {"kind": "qwen3_moe", "num_experts": 8, "batches": "packed", **SMALL}, {}),
        (
            "1x2",
            {"kind": "qwen2_moe", "num_experts": 4, "shared_expert_intermediate_size": 16, **SMALL},
            {"activation_checkpointing": True},
        ),
        ("1x2", {"kind": "olmoe", "num_experts": 4, "num_experts_per_tok": 2}, {}),
        ("1x2", {"kind": "gpt_oss", "num_local_experts": 4, "num_experts_per_tok": 2}, {}),
        ("1x2", {**MIXTRAL, "fields": "find_unused_parameters=True"}, {}),
    ],
)
def test_a_family_trains_as_one_process(rig, tmp_path, topology, model, settings):
    path = write_decoder(tmp_path, **model)
    split = assert_trains_as_one_process(rig, path, "ep", topology, **settings)
    assert 1 < split.reading("expert_imbalance", max) < split.case.ep_size


@slow
def test_the_auxiliary_loss_is_each_ranks_as_under_ddp(rig, tmp_path):
    model = write_decoder(tmp_path, output_router_logits=True, router_aux_loss_coef=0.5, **MIXTRAL)
    split = rig.train(model, "ep")
    assert split.verification.verdict == "verified"
    assert losses(split) == pytest.approx(losses(rig.train(model, "ddp")), abs=1e-4)


@slow
@pytest.mark.parametrize("precision", ["bf16", "bf16-native"])
def test_sixteen_bits(rig, tmp_path, precision):
    result = rig.train(write_decoder(tmp_path, **MIXTRAL), "ep", precision=precision)
    assert result.verification.verdict == "verified"


MISTAKE = """
from epochbench.engines.layouts.experts import Dispatcher, ExpertParallel

class strategy(ExpertParallel):
    {}
"""
MISTAKES = {
    "experts' gradients not divided": """class dispatcher_class(Dispatcher):
        def own_part(self, weight): return weight.to_local()""",
    "experts' gradients all-reduced": """def step(self):
        for weight in self.not_sharded():
            torch.distributed.all_reduce(weight.grad.to_local())
        super().step()""",
    "tokens given to other experts": """class dispatcher_class(Dispatcher):
        def compute(self, tokens, experts):
            return super().compute(tokens, experts.sort().values)""",
}


@slow
@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_wrong(rig, tmp_path, name):
    strategy = write_mistake(tmp_path, MISTAKE.format(MISTAKES[name]))
    with pytest.raises(CaseFailure, match=r"wrong: .*gradient.* differs"):
        rig.runner(write_decoder(tmp_path, **MIXTRAL), strategy).verify()


@pytest.mark.parametrize(
    ("model", "reason"), [({}, "has no experts"), (MIXTRAL, "4 experts do not divide among 3")]
)
def test_a_model_that_cannot_be_split_is_skipped(rig, tmp_path, model, reason):
    with pytest.raises(pytest.skip.Exception, match=reason):
        rig.runner(write_decoder(tmp_path, **model), "ep", "1x3")
