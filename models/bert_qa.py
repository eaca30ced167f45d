"""BERT-base, fine-tuned to find the answer to a question in a SQuAD paragraph."""

import shlex
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download, try_to_load_from_cache
from torch import nn
from torch.optim import AdamW
from torch.utils.data import StackDataset
from transformers import AutoTokenizer, BertConfig, BertForQuestionAnswering

from epochbench import Context, InputError, Workload
from epochbench.datasets import answers, pretrained, squad
from epochbench.datasets.checkpoint.weights import Task, Weights

HUB_NAME = "google-bert/bert-base-uncased"
TOKENIZER_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json")
WEIGHTS_FILE = "model.safetensors"
FINE_TUNING = Task(new=("qa_outputs.",), dropped=("cls.", "bert.pooler.", "pooler."))

QUESTIONS = {"quick": 192, "standard": 400, "full": 10_000}
HELD_OUT = {"quick": 32, "standard": 400, "full": 2_000}
WINDOWS = {"quick": (128, 32), "standard": (384, 128), "full": (384, 128)}  # length, stride
EPOCHS = {"quick": 3, "standard": 3, "full": 5}
WINDOWS_PER_QUESTION = 1.0144  # in SQuAD, so that generated data makes as many steps


def folder_with(context: Context, *needed: str) -> Path:
    """The folder with BERT's files: the user's, or the one in the Hugging Face cache."""
    if context.tokenizer:
        return context.tokenizer
    for name in needed:
        if not isinstance(found := try_to_load_from_cache(HUB_NAME, name), str):
            raise InputError(
                f"{name} of {HUB_NAME} has not been downloaded. On a machine with internet access, "
                f"run `epochbench fetch bert_qa --data {shlex.quote(str(context.data))}`, or name "
                "a folder with --tokenizer."
            )
    return Path(str(found)).parent


def tokenizer(context: Context) -> Any:
    folder = folder_with(context, *TOKENIZER_FILES)
    if not any((folder / name).is_file() for name in ("tokenizer.json", "vocab.txt")):
        raise InputError(f"--tokenizer: {folder} has no tokenizer.json or vocab.txt.")
    pretrained.refuse_tokenizer_pointers(folder)
    return AutoTokenizer.from_pretrained(folder, tokenizer_type="bert")


def weights(context: Context) -> Weights:
    folder = folder_with(context, "config.json", WEIGHTS_FILE)
    found = None
    if pretrained.has_weights(str(folder)):
        config = BertConfig.from_pretrained(pretrained.folder(str(folder)))
        build = partial(BertForQuestionAnswering, config)
        found = pretrained.weights(str(folder), build, FINE_TUNING)
    if not found:
        raise InputError(
            f"--tokenizer: {folder} has no {WEIGHTS_FILE}, and the {context.preset} preset starts "
            "from pretrained weights. Save the model there too, or use --preset quick."
        )
    return found


def configuration(context: Context) -> BertConfig:
    if context.preset != "quick":
        return BertConfig()  # its defaults are BERT-base
    return BertConfig(
        vocab_size=len(tokenizer(context)) if context.data else 1_024,
        hidden_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=256,
    )


def network(context: Context) -> nn.Module:
    if context.data and context.preset != "quick":
        return weights(context).load_whole()
    return BertForQuestionAnswering(configuration(context))


def dataset(context: Context) -> StackDataset[Any]:
    count = QUESTIONS[context.preset]
    length, stride = WINDOWS[context.preset]
    if context.data:
        questions = squad.read(context.data)[:count]
        if context.preset != "quick":
            weights(context)  # so that missing or wrong weights are reported before any training
        columns = squad.windows(questions, tokenizer(context), length=length, stride=stride)
    else:
        windows = round(count * WINDOWS_PER_QUESTION) if context.preset == "full" else count
        vocabulary = configuration(context).vocab_size
        columns = squad.generate(windows, length=length, vocabulary=vocabulary)
    return StackDataset(**columns)  # type: ignore[arg-type]


def held_out(context: Context) -> list[answers.Sample]:
    count, (length, stride) = HELD_OUT[context.preset], WINDOWS[context.preset]
    if context.data:
        questions = squad.held_out(context.data, QUESTIONS[context.preset])[:count]
        return answers.samples(questions, tokenizer(context), length=length, stride=stride)
    vocabulary = configuration(context).vocab_size
    return answers.generated(squad.generate(count, length=length, vocabulary=vocabulary, seed=1))


def fetch(data: Path) -> None:
    wanted = [*TOKENIZER_FILES, WEIGHTS_FILE]
    if not all(isinstance(try_to_load_from_cache(HUB_NAME, name), str) for name in wanted):
        snapshot_download(HUB_NAME, allow_patterns=wanted)
    squad.fetch(data)


def workload(context: Context) -> Workload:
    return Workload(
        model=lambda: network(context),
        dataset=lambda: dataset(context),
        loss=lambda model, batch: model(**batch),
        batch_size=8,
        epochs=EPOCHS[context.preset],
        # The small network starts from nothing, and would hardly move at a fine-tuning rate.
        optimizer=partial(AdamW, lr=3e-4 if context.preset == "quick" else 3e-5),
        schedule=lambda epochs_done, epochs: 1 - epochs_done / epochs,
        eval_dataset=lambda: held_out(context),
        evaluate=answers.evaluate,
        data_id=None if context.data else squad.GENERATED_ID,
        fetch=fetch,
        loss_rel_tolerance=0.15,  # from the spread over seeds, in docs/measurements.md
        loss_abs_tolerance=0.1,
    )
