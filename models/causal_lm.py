"""Predicts the next token with a Llama of the preset's size, or with any `--model hf:NAME`."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import transformers
from torch import Tensor, nn
from torch.optim import AdamW
from torch.utils.data import StackDataset
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from epochbench import Context, InputError, Workload, text
from epochbench.datasets import corpus, pretrained
from epochbench.engines.building.meta import OnMeta

Batch = dict[str, Tensor]


class Size(NamedTuple):
    length: int
    batch: int
    sequences: int
    held_out: int
    epochs: int


SIZES = {
    "quick": Size(length=64, batch=8, sequences=128, held_out=32, epochs=3),
    "standard": Size(length=1_024, batch=2, sequences=320, held_out=32, epochs=1),
    "full": Size(length=2_048, batch=1, sequences=4_096, held_out=128, epochs=1),
}
SHAPE = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"
HEADS = "num_attention_heads", "num_key_value_heads"
POSITIONS = "max_position_embeddings", "max_seq_len", "max_target_positions"
SHAPES = {
    "quick": (256, 64, 128, 2, 4, 2),
    "standard": (49_152, 576, 1_536, 30, 9, 3),  # SmolLM2-135M's
    "full": (32_000, 2_048, 5_632, 22, 32, 4),  # TinyLlama-1.1B's
}


@cache
def tokenizer(context: Context) -> Any:
    folder = context.tokenizer or (context.hf_model and pretrained.folder(context.hf_model))
    if not folder:
        return None
    if not pretrained.has_tokenizer(folder):
        raise InputError(f"{folder} has no tokenizer. Name a folder that has one with --tokenizer.")
    pretrained.refuse_tokenizer_pointers(folder)
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def configuration(context: Context) -> Any:
    if context.hf_model:
        config = AutoConfig.from_pretrained(
            pretrained.folder(context.hf_model), trust_remote_code=False
        )
        # An encoder such as BERT has a causal head too, but it would see the tokens to come.
        is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or (
            is_encoder and not getattr(config, "is_decoder", False)
        ):
            raise InputError(
                f"{context.hf_model} ({config.model_type}) is not a causal language model. "
                "Write a model file for it."
            )
        return config
    shape: dict[str, Any] = dict(zip((*SHAPE, *HEADS), SHAPES[context.preset], strict=True))
    if context.data and context.tokenizer:
        shape["vocab_size"] = max(shape["vocab_size"], len(tokenizer(context)))
    length = context.seq_len or SIZES[context.preset].length
    is_tied = context.preset != "full"
    return LlamaConfig(**shape, max_position_embeddings=length, tie_word_embeddings=is_tied)


def uncached(context: Context) -> Any:
    config = configuration(context)
    config.use_cache = False
    return config


def from_config(context: Context) -> nn.Module:
    made: nn.Module = AutoModelForCausalLM.from_config(uncached(context))
    return made.float()  # whatever it was saved in, --precision decides


def network(context: Context) -> tuple[Callable[[], nn.Module], str | None]:
    """Also says where its weights come from."""
    build, name = partial(from_config, context), context.hf_model
    if not name:
        return OnMeta(build), None
    weights = pretrained.weights(name, build)
    if not weights:
        return OnMeta(build), "it is built from its config with random weights, as none are on disk"
    remark = "it starts from its pretrained weights"
    if weights.unused:
        unused = text.count(len(weights.unused), "stored tensor")
        remark += f", without {unused} such as {weights.unused[0]}, as in transformers"
    if weights.can_stream:
        return OnMeta(build, weights.read), remark
    whole = "Every rank loads them whole, as they are not safetensors in the model's own layout"
    return weights.load_whole, f"{remark}. {whole}"


def sequence_length(context: Context) -> int:
    usual = context.seq_len or SIZES[context.preset].length
    if context.hf_model and not pretrained.find(context.hf_model):
        return usual  # this file must load before the download, which is its `fetch`
    config = configuration(context).get_text_config()
    limits = (getattr(config, name, None) or 0 for name in POSITIONS)
    positions = next((limit for limit in limits if limit > 0), usual)
    if context.seq_len and context.seq_len > positions:
        raise InputError(
            f"--seq-len {context.seq_len} is beyond the {positions:,} positions of "
            f"{context.hf_model}. Use {positions} or less."
        )
    return min(usual, positions)


@cache
def sequences(context: Context) -> tuple[Any, Any]:
    """The data sets to train on and to hold out."""
    size, config = SIZES[context.preset], configuration(context).get_text_config()
    length, rows = sequence_length(context), size.sequences + size.held_out
    origin = None
    if context.data:
        found = corpus.read(
            context.data, tokenizer(context), length=length, rows=rows, padded=context.padded
        )
        whole, origin = found.columns, found.origin
        if whole["input_ids"].max() >= config.vocab_size:
            raise InputError(
                f"the tokenizer has more tokens than the model's {config.vocab_size:,}."
            )
    else:
        is_ragged = context.padded or context.preset == "quick"
        whole = corpus.generate(
            rows, length=length, vocabulary=config.vocab_size, is_ragged=is_ragged
        )
        if context.padded:
            origin = "generated tokens"
            whole["attention_mask"] = (whole["labels"] != corpus.IGNORED).long()
    cut = max(1, len(whole["labels"]) * size.sequences // rows)
    trained = {name: column[:cut] for name, column in whole.items()}
    held_out = {name: column[cut:] for name, column in whole.items()}
    dataset = as_dataset(trained)
    if origin:
        dataset.remark = f"it trains on {origin}: {corpus.describe_use(trained)}"
    return dataset, as_dataset(held_out)


def as_dataset(columns: Batch) -> Any:
    return StackDataset(**columns)  # type: ignore[arg-type]


def targets(batch: Batch) -> Tensor:
    return (batch["labels"][:, 1:] != corpus.IGNORED).sum()  # nothing predicts the first token


def evaluate(model: nn.Module, batch: Batch) -> dict[str, tuple[Tensor, Tensor]]:
    return {"perplexity": (model(**batch).loss.double().exp(), targets(batch))}


def workload(context: Context) -> Workload:
    size, name = SIZES[context.preset], context.hf_model
    rate = 3e-3 if context.preset == "quick" and not name else 3e-4
    if name and pretrained.has_weights(name):
        rate = 2e-5
    model, remark = network(context)
    if context.lora:
        from epochbench.engines.building import lora  # peft is slow to import

        model = lora.adapted(model, context.lora)
        rate = max(rate, 2e-4)
    if context.data and not (name or context.tokenizer):
        remark = "each byte of the text is a token. For others, give --tokenizer"
    return Workload(
        model=model,
        dataset=lambda: sequences(context)[0],
        loss=lambda model, batch: model(**batch),
        tokens=targets,
        batch_size=size.batch,
        epochs=size.epochs,
        optimizer=partial(AdamW, lr=rate),
        schedule=lambda epochs_done, epochs: 1 - epochs_done / epochs,
        clip_norm=1.0,
        eval_dataset=lambda: sequences(context)[1],
        evaluate=evaluate,
        data_id=None if context.data else corpus.GENERATED_ID,
        fetch=lambda _: pretrained.fetch(name) if name else None,
        remark=remark,
        follows=("seq_len", "lora", "padded"),
        seq_len=sequence_length(context),
    )
