"""Models that are built on the meta device, and never whole on a rank that shards them."""

import pytest
import torch
import transformers
from support.rig import losses
from support.user_files import write_model, write_strategy
from support.written import make_case
from torch import nn

from epochbench import Context, InputError, Workload, models
from epochbench.engines.building import blocks, meta
from epochbench.engines.objective import Objective
from epochbench.engines.versions import is_older

ON_META = "def network(made=network):\n    with torch.device('meta'): return made()"
TINY = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}


def built(model, **options):
    workload = Workload(model=model, dataset=list, loss=None, batch_size=1)
    return Objective(workload, make_case(), **options)


@pytest.fixture(scope="module")
def on_the_cpu(rig, tmp_path_factory):
    return rig.train(write_model(tmp_path_factory.mktemp("cpu"), "net"), "single")


@pytest.mark.parametrize("strategy", ["hsdp", "deepspeed_zero3_offload"])
def test_it_trains_as_one_built_on_the_cpu(rig, tmp_path, on_the_cpu, strategy):
    result = rig.train(write_model(tmp_path, "net", ON_META), strategy)
    assert losses(result) == pytest.approx(losses(on_the_cpu), rel=1e-4)


def test_a_users_strategy_gets_values(rig, tmp_path, on_the_cpu):
    body = """
    def wrap(self, objective, make_optimizer):
        assert all(weight.isfinite().all() for weight in objective.parameters())
        return super().wrap(objective, make_optimizer)
    """
    strategy = write_strategy(tmp_path, "own", body, "FSDP")
    result = rig.train(write_model(tmp_path, "net", ON_META), strategy)
    assert losses(result) == pytest.approx(losses(on_the_cpu), rel=1e-4)


def test_ties_and_values_stay_and_what_has_none_is_refused():
    with torch.device("meta"):
        network = nn.Sequential(nn.Embedding(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
        odd = nn.ParameterDict({"gain": torch.ones(3)})
    network[2].weight, network[2].bias = network[0].weight, nn.Parameter(torch.full([4], 7.0))
    built(lambda: network)
    assert network[2].weight is network[0].weight
    assert (network[1].running_var.tolist(), network[2].bias.tolist()) == ([1] * 4, [7] * 4)
    with pytest.raises(InputError, match="gain is on the meta device, and nothing initialises it"):
        built(lambda: odd)


def test_one_module_gets_values_at_a_time_and_its_parent_has_the_last_word():
    with torch.device("meta"):
        network = nn.Sequential(nn.Linear(8, 8), nn.MultiheadAttention(8, 2), nn.Linear(8, 8))
    for module in built(lambda: network, on_meta=True).materialising():
        if module is network[0]:
            assert [weight.is_meta for weight in network.parameters()] == [False] * 2 + [True] * 6
    assert not network[1].out_proj.bias.any()


@pytest.mark.skipif(is_older("transformers", "5"), reason="its rule leaves out the rotary buffer")
def test_a_transformers_model_is_initialised_by_its_own_rule():
    workload = models.load("causal_lm", Context(preset="quick"))

    def network():
        with torch.device("meta"):
            return workload.model.build()

    for made in (built(network).network, workload.model()):
        assert made.model.layers[1].mlp.up_proj.weight.std().item() == pytest.approx(0.02, rel=0.05)
        assert made.lm_head.weight is made.model.embed_tokens.weight
        assert made.model.rotary_emb.inv_freq[0] == 1


@pytest.mark.parametrize(
    ("kind", "saves", "is_streamed"),
    [("llama", "", True), ("gpt2", "transformer", True), ("llama", "bin", False)],
)
def test_pretrained_weights_are_those_that_transformers_loads(tmp_path, kind, saves, is_streamed):
    config = transformers.AutoConfig.for_model(kind, **TINY, tie_word_embeddings=True)
    saved = transformers.AutoModelForCausalLM.from_config(config)
    if saves == "bin":
        config.save_pretrained(tmp_path)
        torch.save(saved.state_dict(), tmp_path / "pytorch_model.bin")
    else:
        saved.get_submodule(saves).save_pretrained(tmp_path, max_shard_size="20KB")
    workload = models.load(f"hf:{tmp_path}", Context(preset="quick"))
    assert ("Every rank loads them whole" not in workload.remark) == is_streamed
    torch.testing.assert_close(workload.model().state_dict(), saved.state_dict(), rtol=0, atol=0)


def test_a_stored_weight_of_another_shape_is_refused():
    model = meta.OnMeta(lambda: nn.Linear(2, 3), lambda name: torch.ones(2, 3))
    with pytest.raises(InputError, match=r"stored weight has the shape \(2, 3\)"):
        model()


def test_only_like_blocks_are_left_out():
    network = nn.Sequential(nn.Linear(2, 4), *(nn.Linear(4, 4) for _ in range(5)), nn.Linear(4, 1))
    assert len(blocks.shorten(network, list(network), {})) == 4
    assert [name for name, _ in network.named_children()] == ["0", "1", "2", "6"]
