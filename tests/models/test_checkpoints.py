"""`hf:` trains the checkpoint's weights, or refuses."""

import json
import runpy
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.machine import ROOT
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from epochbench import Context, InputError, locations, models
from epochbench.datasets import pretrained
from epochbench.engines.building import meta
from epochbench.worker import loading

TINY = {
    "vocab_size": 64, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2,
    "num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": None,
}  # fmt: skip
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize 4096\n"
WHOLE, INDEX, BIN = "model.safetensors", "model.safetensors.index.json", "pytorch_model.bin"
FIRST, SECOND = (f"model-0000{number}-of-00002.safetensors" for number in (1, 2))
REAL = "distilbert/distilgpt2", "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
UP, HEAD = "model.layers.0.mlp.up_proj.weight", "lm_head.weight"


def trained(kind="llama", **settings):
    """No tensor has a value that initialising would give it."""
    torch.manual_seed(0)
    network = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **TINY | settings))
    with torch.no_grad():
        for weight in network.parameters():
            weight += 0.3 * torch.randn_like(weight)
    return network


class Folder:
    """A saved model, to be changed as tools and accidents change one."""

    def __init__(self, path, network):
        self.path, self.network = path, network
        network.save_pretrained(path)
        self.tensors = load_file(path / WHOLE)
        self.tensors = {name: tensor.clone() for name, tensor in self.tensors.items()}

    def store(self, tensors, file=WHOLE):
        (self.path / WHOLE).unlink(missing_ok=True)
        if file.endswith(".safetensors"):
            save_file({name: tensor.clone() for name, tensor in tensors.items()}, self.path / file)
        else:
            torch.save(tensors, self.path / file)
        return self

    def renamed(self, rename, file=WHOLE):
        return self.store({rename(name): tensor for name, tensor in self.tensors.items()}, file)

    def changed(self, changes, file=WHOLE):
        """None removes a tensor."""
        tensors = self.tensors | changes
        return self.store({name: t for name, t in tensors.items() if t is not None}, file)

    def sharded(self, first=FIRST, second=SECOND, index=INDEX):
        places = {name: first if ".0." in name else second for name in self.tensors}
        for file in first, second:
            self.store({n: t for n, t in self.tensors.items() if places[n] == file}, file)
        return self.write(index, json.dumps({"weight_map": places})) if index else self

    def configured(self, **settings):
        config = json.loads((self.path / "config.json").read_text())
        return self.write("config.json", json.dumps(config | settings))

    def write(self, file, content):
        (self.path / file).write_text(content)
        return self

    def without(self, *files):
        for file in files:
            (self.path / file).unlink()
        return self

    def cut(self, file):
        (self.path / file).write_bytes((self.path / file).read_bytes()[:-100])
        return self

    def copied(self, file, to):
        shutil.copy(self.path / file, self.path / to)
        return self

    def workload(self):
        return models.load(f"hf:{self.path}", Context(preset="quick"))

    def assert_loads(self):
        workload = self.workload()
        loaded, expected = workload.model(), self.network
        torch.testing.assert_close(loaded.state_dict(), expected.state_dict(), rtol=0, atol=0)
        for network in loaded, meta.outline(workload):  # which has the same ties
            assert network.num_parameters() == expected.num_parameters()
        assert workload.remark.startswith("it starts from its pretrained weights")
        return workload


@pytest.fixture
def llama(tmp_path):
    return Folder(tmp_path / "llama", trained(tie_word_embeddings=False))


@pytest.fixture
def tied(tmp_path):
    return Folder(tmp_path / "tied", trained(tie_word_embeddings=True))


@pytest.fixture
def mixtral(tmp_path):
    """transformers 5 merges its experts as it loads them."""
    return Folder(tmp_path / "mixtral", trained("mixtral", num_local_experts=2))


def beside_its_shards(folder):
    folder.sharded()
    save_file(folder.tensors, folder.path / WHOLE)
    return folder


def dangling(folder):
    (folder.without(WHOLE).path / WHOLE).symlink_to("blob")


def quantised(folder, dtype, **more):
    return folder.changed({UP: folder.tensors[UP].to(dtype), **more})


def fused(folder):
    gate = UP.replace("up_", "gate_")
    both = torch.cat([folder.tensors[gate], folder.tensors[UP]])
    return folder.changed({gate: None, UP: None, UP.replace("up_", "gate_up_"): both})


def with_a_bin(folder, tensors):
    torch.save(tensors, folder.path / BIN)
    return folder


def in_a_subfolder(folder):
    (folder.path / "checkpoint-500").mkdir()
    (folder.path / WHOLE).rename(folder.path / "checkpoint-500" / WHOLE)


SCALE = {f"{UP}_scale": torch.tensor(0.01)}
RIGHT = {
    "as saved": lambda f: f,
    "compiled": lambda f: f.renamed("_orig_mod.{}".format),
    "compiled ddp": lambda f: f.renamed("_orig_mod.module.{}".format),
    "ddp in a bin": lambda f: f.renamed("module.{}".format, BIN),
    "fabric": lambda f: f.renamed("_forward_module.{}".format),
    "wrapped blocks": lambda f: f.renamed(
        lambda name: name.replace(".1.", ".1._fsdp_wrapped_module._checkpoint_wrapped_module.")
    ),
    "shards": Folder.sharded,
    "shards with no index": lambda f: f.sharded(index=None),
    "shards of any name": lambda f: f.sharded("a.safetensors", "b.safetensors"),
    "shards beside a stale one": lambda f: f.sharded().write("model-9-of-9.safetensors", "old"),
    "bin shards": lambda f: f.sharded("a.bin", "b.bin", f"{BIN}.index.json"),
    "a stale index": lambda f: beside_its_shards(f).without(FIRST, SECOND),
    "the other format's index": lambda f: f.sharded().without(FIRST, SECOND).changed({}, BIN),
    "an unused pointer": lambda f: f.write(BIN, POINTER),
    "both formats": lambda f: with_a_bin(f, {name: t.half() for name, t in f.tensors.items()}),
    "a variant": lambda f: f.changed({}, "model.fp32.safetensors"),
    "a file that the config names": lambda f: f.changed({}, "a.safetensors").configured(
        transformers_weights="a.safetensors"
    ),
    "legacy buffers": lambda f: f.changed(
        {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.zeros(4)}
    ),
    "a config that says bf16": lambda f: f.changed({}, BIN).configured(
        dtype="bfloat16", torch_dtype="bfloat16"
    ),
    "dequantised": lambda f: f.changed({}, BIN).configured(
        quantization_config={"quant_method": "fp8"}
    ),
}
WRONG = {
    "an unknown prefix": (lambda f: f.renamed("net.{}".format), r"lacks lm_head.* for \S*net"),
    "two prefixes": (lambda f: f.changed({f"module.{UP}": torch.ones(24, 16)}), "stored twice"),
    "fp8": (lambda f: quantised(f, torch.float8_e4m3fn, **SCALE), "quantised: .* as F8_E4M3"),
    "int8": (lambda f: quantised(f, torch.int8), "quantised: .*up_proj.weight is stored as I8"),
    "int8 in a bin": (lambda f: f.changed({UP: f.tensors[UP].char()}, BIN), "quantised"),
    "4 bits": (lambda f: f.changed({UP: torch.ones(192, 1, dtype=torch.uint8)}), "quantised"),
    "packed": (
        lambda f: f.changed({UP: None, UP.replace("weight", "qweight"): torch.ones(2, 24).int()}),
        "quantised: .*qweight",
    ),
    "fused": (fused, "lacks .*gate_proj.* no place for .*gate_up_proj"),
    "a classifier": (
        lambda f: f.changed({HEAD: None, "score.weight": torch.ones(2, 16)}),
        "it has score.weight, and the model has lm_head.weight",
    ),
    "scales alone": (lambda f: f.changed(SCALE), "no place for .*weight_scale"),
    "says tied": (lambda f: f.configured(tie_word_embeddings=True), "embeddings to false"),
    "says tied, in a bin": (
        lambda f: f.changed({}, BIN).configured(tie_word_embeddings=True),
        "embeddings to false",
    ),
    "no head": (lambda f: f.changed({HEAD: None}), "lacks lm_head.* to true"),
    "a tensor less": (lambda f: f.changed({UP: None}, BIN), f"it lacks {UP}"),
    "a layer less": (lambda f: f.configured(num_hidden_layers=3), "lacks model.layers.2.* 6 more"),
    "a layer more": (lambda f: f.configured(num_hidden_layers=1), "no place for model.layers.1"),
    "a value head": (lambda f: f.changed({"v_head.weight": torch.ones(16)}), "place for v_head"),
    "another vocabulary": (lambda f: f.configured(vocab_size=65), r"\(64, 16\), .* \(65, 16\)"),
    "transposed": (lambda f: f.changed({UP: torch.ones(16, 24)}), r"shape \(16, 24\)"),
    "not gathered": (lambda f: f.changed({UP: torch.ones(0)}, BIN), r"shape \(0,\)"),
    "another architecture": (lambda f: f.configured(model_type="qwen2"), "lacks .*q_proj.bias"),
    "no tensors": (lambda f: f.store({}), "it lacks"),
    "a missing shard": (lambda f: f.sharded().without(SECOND), f"lacks {SECOND}. Copy or"),
    "the same with no index": (lambda f: f.sharded(index=None).without(FIRST), f"lacks {FIRST}"),
    "only an index": (lambda f: f.sharded().without(FIRST, SECOND), f"lacks {FIRST} and 1 more"),
    "a shard of another save": (lambda f: f.sharded().copied(FIRST, SECOND), "stored twice"),
    "a damaged index": (lambda f: f.sharded().cut(INDEX), "index.json is damaged"),
    "whole and in shards": (beside_its_shards, "two sets of weights"),
    "a bin with other values": (
        lambda f: with_a_bin(f, {name: 2 * tensor for name, tensor in f.tensors.items()}),
        f"two sets of weights, in {WHOLE} and in {BIN}",
    ),
    "weights in a subfolder": (in_a_subfolder, f"checkpoint-500 in it has {WHOLE}"),
    "two sets of shards": (
        lambda f: f.sharded(index=None).copied(FIRST, FIRST.replace("2", "3")),
        "two sets of weights",
    ),
    "a dangling link": (dangling, f"lacks {WHOLE}"),
    "cut short": (lambda f: f.cut(WHOLE), f"{WHOLE} is cut short"),
    "empty": (lambda f: f.write(WHOLE, ""), f"{WHOLE} is cut short"),
    "a bin cut short": (lambda f: f.changed({}, BIN).cut(BIN), f"{BIN} is cut short"),
    "a whole module": (lambda f: f.store(nn.Linear(1, 1), BIN), "objects other than tensors"),
    "a trainer's state": (lambda f: f.store({"model": f.tensors}, BIN), "not a model's state"),
    "another format": (lambda f: f.without(WHOLE).write("m.gguf", ""), "has m.gguf, and no"),
    "a partial download": (lambda f: f.changed({}, f"{WHOLE}.part"), "has model.safetensors.part"),
    "an adapter": (lambda f: f.changed({}, "adapter_model.safetensors"), "merge_and_unload"),
    "an adapter with no config": (
        lambda f: f.changed({}, "adapter_model.bin").without("config.json"),
        "merge_and_unload",
    ),
    "an adapter beside its base": (
        lambda f: f.copied(WHOLE, "adapter_model.safetensors"),
        "merge_and_unload",
    ),
}


@pytest.mark.parametrize("change", RIGHT)
def test_a_right_checkpoint_loads(llama, change):
    RIGHT[change](llama).assert_loads()


@pytest.mark.parametrize("change", WRONG)
def test_a_wrong_checkpoint_is_refused(llama, change):
    spoil, message = WRONG[change]
    spoil(llama)
    with pytest.raises(InputError, match=message):
        llama.workload().model()


@pytest.mark.parametrize("file", [WHOLE, BIN, SECOND, INDEX, "config.json", "tokenizer.json"])
def test_a_git_lfs_pointer_is_named(llama, file):
    if file in (SECOND, INDEX):
        llama.sharded()
    if file == BIN:
        llama.without(WHOLE)
    llama.write(file, POINTER).write("text.txt", "a word")
    context = Context(preset="quick", data=llama.path / "text.txt")
    with pytest.raises(InputError, match=f"{file} is a git-lfs pointer.*git lfs pull"):
        models.load(f"hf:{llama.path}", context).dataset()


@pytest.mark.parametrize("file", [WHOLE, BIN])
@pytest.mark.parametrize("stores", ["both", "the head", "the base model"])
def test_a_tied_weight_loads_under_any_of_its_names(tied, stores, file):
    embeddings = tied.tensors["model.embed_tokens.weight"]
    if stores == "the base model":
        tied.renamed(lambda name: name.removeprefix("model."), file)
    else:
        kept = embeddings if stores == "both" else None
        tied.changed({HEAD: embeddings, "model.embed_tokens.weight": kept}, file)
    tied.assert_loads()


@pytest.mark.parametrize("kind", ["gpt2", "gpt_neox", "qwen3", "opt", "bloom"])
def test_other_architectures_load(tmp_path, kind):
    Folder(tmp_path, trained(kind)).assert_loads()


def test_merged_experts_load_under_a_wrapper(mixtral):
    mixtral.renamed("module.{}".format).assert_loads()


@pytest.mark.parametrize(
    "change",
    [
        {"num_local_experts": 3},
        {"num_local_experts": 1, "num_experts_per_tok": 1},
        {"num_hidden_layers": 1},
        {"intermediate_size": 16},
    ],
    ids=str,
)
def test_what_transformers_converts_is_accounted_for_too(mixtral, change):
    with pytest.raises(InputError, match="does not fit the MixtralForCausalLM"):
        mixtral.configured(**change).workload().model()


def test_experts_that_cannot_be_merged_are_refused(mixtral):
    expert = next(name for name in mixtral.tensors if ".experts.1.w1" in name)
    with pytest.raises(InputError, match="does not fit the MixtralForCausalLM"):
        mixtral.changed({expert: torch.ones(25, 16)}).workload().model()


def test_tensors_that_the_class_declares_unused_are_counted(llama, monkeypatch):
    declared = transformers.LlamaForCausalLM, "_keys_to_ignore_on_load_unexpected"
    monkeypatch.setattr(*declared, [r"^mtp\."])
    workload = llama.changed({"mtp.weight": torch.ones(1)}).assert_loads()
    assert "without 1 stored tensor such as mtp.weight" in workload.remark


def test_a_cached_model_says_what_to_fetch(llama, monkeypatch):
    config = str(llama.sharded().without(FIRST).path / "config.json")
    monkeypatch.setattr(pretrained, "try_to_load_from_cache", lambda *_: config)
    with pytest.raises(InputError, match=f"lacks {FIRST}.*`epochbench fetch hf:some/llama`"):
        models.load("hf:some/llama", Context(preset="quick"))
    llama.without(SECOND)  # as after --no-weights
    assert "random weights" in models.load("hf:some/llama", Context(preset="quick")).remark


def test_a_damaged_file_in_the_cache_is_named_behind_its_link(llama):
    blob = (llama.cut(WHOLE).path / WHOLE).rename(llama.path / "blob")
    (llama.path / WHOLE).symlink_to("blob")
    with pytest.raises(InputError, match=f"cut short.*Move {blob} away"):
        llama.workload()


@pytest.fixture
def hub(llama, tmp_path, monkeypatch):
    """A stand-in for the hub, which offers the files of this folder under any name."""
    cache = tmp_path / "cache"
    cache.mkdir()

    def download(_, allow_patterns, ignore_patterns):
        for pattern in allow_patterns:
            for file in llama.path.glob(pattern):
                shutil.copy(file, cache)
        return str(cache)

    def cached(_, file):
        return str(cache / file) if (cache / file).exists() else None

    monkeypatch.setattr(pretrained, "snapshot_download", download)
    monkeypatch.setattr(pretrained, "try_to_load_from_cache", cached)
    return llama


@pytest.mark.parametrize("file", [WHOLE, BIN])
def test_a_workload_can_fetch_what_it_has_not_got(hub, tmp_path, file):
    hub.changed({}, file)
    models.load("hf:some/llama", Context(preset="quick")).fetch(tmp_path)
    loaded = models.load("hf:some/llama", Context(preset="quick")).model()
    assert loaded.get_parameter(UP).equal(hub.tensors[UP])


def test_fetch_refuses_a_model_with_no_weights_to_train(hub):
    hub.without(WHOLE).write("model.onnx", "")
    with pytest.raises(InputError, match=r"to download.*--no-weights"):
        pretrained.fetch("some/llama")
    pretrained.fetch("some/llama", weights=False)
    assert pretrained.find("some/llama")


def test_fetch_refuses_an_adapter(hub):
    hub.changed({}, "adapter_model.safetensors").without("config.json")
    with pytest.raises(InputError, match=r"no config\.json.*peft adapter"):
        pretrained.fetch("some/llama")


def test_a_parameter_that_is_built_with_values_gets_the_stored_ones():
    built = nn.Linear(2, 2, bias=False)
    assert meta.OnMeta(lambda: built, lambda _: torch.eye(2))().weight.equal(torch.eye(2))


@pytest.mark.slow
def test_every_engine_and_lora_start_from_the_checkpoints_loss(rig, tied):
    pytest.importorskip("peft")
    model = f"hf:{tied.renamed('_orig_mod.{}'.format).path}"
    example = (ROOT / "examples/lora.py").read_text()
    lora = tied.path / "lora.py"
    lora.write_text(example.replace("hf:HuggingFaceTB/SmolLM2-135M", model))
    strategies = "single", "fsdp", "tp", "deepspeed_zero3"
    runs = [*((model, strategy) for strategy in strategies), (str(lora), "fsdp")]
    # One step takes all the data, so that its loss does not depend on the order.
    samples = tied.workload().dataset().datasets
    expected = tied.network(**samples).loss.item()
    for name, strategy in runs:
        result = rig.train(name, strategy, epochs=1, batch=[len(samples["labels"])])
        assert result.starting_loss == pytest.approx(expected, rel=1e-4), strategy

    tied.changed({UP: None})
    with pytest.raises(InputError, match=f"it lacks {UP}"):
        runpy.run_path(str(lora))["workload"](Context(preset="quick"))


def test_a_run_is_refused_in_one_message(project, llama):
    run = project.bench(f"--model=hf:{llama.write(WHOLE, POINTER).path}", "--strategy=single")
    assert run.returncode == pytest.ExitCode.USAGE_ERROR
    assert "model.safetensors is a git-lfs pointer" in run.stdout
    assert "Traceback" not in run.stdout


def test_bert_may_lack_its_head_and_nothing_else(tmp_path):
    bert = loading.load(locations.MODELS / "bert_qa.py")
    config = transformers.BertConfig(**TINY)
    folder = Folder(tmp_path, transformers.BertForPreTraining(config))
    context = Context(preset="standard", data=tmp_path, tokenizer=tmp_path)
    folder.renamed(lambda name: "module." + name.replace("LayerNorm.weight", "LayerNorm.gamma"))
    loaded, stored = bert.network(context).bert.encoder, folder.network.bert.encoder
    torch.testing.assert_close(loaded.state_dict(), stored.state_dict(), rtol=0, atol=0)

    folder.renamed(lambda name: name.replace("bert.", "roberta."))
    with pytest.raises(InputError, match=r"it lacks bert\.embeddings"):
        bert.network(context)


@pytest.mark.slow
@pytest.mark.parametrize("name", REAL)
def test_real_checkpoints_load_as_in_transformers(name):
    pretrained.fetch(name)
    expected = AutoModelForCausalLM.from_pretrained(pretrained.folder(name)).float()
    loaded = models.load(f"hf:{name}", Context(preset="quick")).model()
    torch.testing.assert_close(loaded.state_dict(), expected.state_dict(), rtol=0, atol=0)
