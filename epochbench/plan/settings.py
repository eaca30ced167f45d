"""Each setting of a case, declared once.

The option, its help, the label in the id, the stored field, the reports' headings and the table in
docs/usage.md all follow from here. `make docs` rewrites that table.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import Field

from epochbench import locations
from epochbench.files import MIB
from epochbench.plan import parsers as parse
from epochbench.plan.parsers import list_of, one_of
from epochbench.plan.precision import Precision
from epochbench.plan.source import Source, find_model, find_strategy, names_in
from epochbench.plan.topology import Topology
from epochbench.record import Record, declared
from epochbench.workload import Preset

Device = Literal["cpu", "cuda"]
BatchMode = Literal["global", "per-device"]
# work: only cases that agree in it are compared. method: a report shows each value apart.
# engine: it counts as part of the strategy.
Effect = Literal["work", "method", "engine"]

DEFAULT_MODELS = "mnist_rnn", "siamese_resnet", "bert_qa"
DEFAULT_STRATEGIES = "dataparallel", "ddp", "fsdp", *(f"deepspeed_zero{n}" for n in (1, 2, 3))
SCALING = {"global": "strong scaling", "per-device": "weak scaling"}


@dataclass(frozen=True)
class Setting(parse.Option):
    label: str = ""  # in a case's id, before the value, unless that is the default
    show: Callable[[Any], str] = str
    effect: Effect = "method"


def _batch_mode(text: str) -> str:
    modes = {"strong": "global", "weak": "per-device"}
    name = one_of([*SCALING, *modes])(text)
    return modes.get(name, name)


def _names(folder: Path, *more: str) -> str:
    return ", ".join([*names_in(folder), *more, "or the path of a Python file"])


# fmt: off
class OptionalSettings(Record):
    """A new setting goes here. Its default must be what cases did before, so that ids stay."""

    precision: Annotated[Precision, Setting(
        "LIST", list_of(one_of(get_args(Precision))),
        "fp32, tf32, bf16 or fp16 (autocast), bf16-native (each engine's own mode), or bf16-true "
        "(weights and optimizer state too). A case is skipped if the hardware lacks it",
        effect="work",
    )] = "fp32"
    seq_len: Annotated[int | None, Setting(
        "LIST", list_of(parse.sequence_length), "A language model's tokens in a sequence",
        "the preset's", label="seq", effect="work",
    )] = None
    lora: Annotated[int | None, Setting(
        "LIST", list_of(parse.lora_rank), "Freeze a language model, and train LoRA adapters of "
        "this rank", label="lora", effect="work",
    )] = None
    padded: Annotated[bool, Setting(
        None, bool, "Pad each document to a sequence, in place of packing them", label="padded",
        effect="work",
    )] = False
    steps: Annotated[int | None, Setting(
        "N", parse.count, "Cut an epoch to the samples of N baseline steps, and project the rest. "
        "Of a script, time N steps", "the whole data set, or 50 of a script",
        label="steps", effect="work",
    )] = None
    grad_accum: Annotated[int, Setting(
        "LIST", list_of(parse.count), "Take each step's batch in this many parts", label="accum",
    )] = 1
    activation_checkpointing: Annotated[bool, Setting(
        None, bool, "Recompute each block's activations in the backward pass", label="ckpt",
    )] = False
    compile: Annotated[bool, Setting(
        None, bool, "Use torch.compile. It needs a C++ compiler", label="compile",
    )] = False
    seed: Annotated[int, Setting(
        "LIST", list_of(parse.index), "Seeds the weights, the order of samples and dropout",
        label="seed",
    )] = 0
    memory_limit: Annotated[int | None, Field(gt=0), Setting(
        "SIZE", parse.memory, "Limit each device to this much memory, such as 16GiB",
        label="mem", show=lambda size: f"{size // MIB}MiB",
    )] = None
    deepspeed_config: Annotated[str | None, Setting(  # JSON text, so that a case stays hashable
        "FILE", parse.json_object, "DeepSpeed JSON that overrides epochbench's own", label="config",
        show=lambda text: hashlib.sha256(text.encode()).hexdigest()[:6], effect="engine",
    )] = None

    def labels(self, *effects: Effect) -> list[str]:
        """As in the id: for each setting that is not at its default."""
        return [setting.label + shown for _, setting, shown in self._changed(effects)]

    def phrases(self, *effects: Effect) -> dict[str, str]:
        """As in a report or a group, by name: `grad-accum=2`."""
        return {
            name: f"{name.replace('_', '-')}={shown}".removesuffix("=")
            for name, _, shown in self._changed(effects)
        }

    def _changed(self, effects: tuple[Effect, ...]) -> list[tuple[str, Setting, str]]:
        return [
            (name, setting, setting.show(value) if setting.metavar else "")
            for name, setting in OPTIONAL.items()
            if setting.effect in effects and (value := getattr(self, name)) != _DEFAULTS[name]
        ]


class Settings(OptionalSettings):
    """These defaults depend on the hardware or the workload, so the planner fills them in."""

    model: Annotated[Source, Setting(
        "LIST", parse.sources(find_model), _names(locations.MODELS, "hf:NAME", "hf:DIR"),
        ", ".join(DEFAULT_MODELS))]
    strategy: Annotated[Source, Setting(
        "LIST", parse.sources(find_strategy), _names(locations.STRATEGIES, "auto"),
        ", ".join(["single", *DEFAULT_STRATEGIES]))]
    device: Annotated[Device, Setting(
        "LIST", list_of(one_of(get_args(Device))), "cpu or cuda", "cuda if there is a GPU")]
    topology: Annotated[Topology, Setting(
        "LIST", list_of(Topology.parse),
        "NxD, for N nodes with D devices each. On CPU, at most 4 ranks a core",
        "doubling from 1x2 up to the allocation, and 2x1. With one GPU, 1x1")]
    epochs: Annotated[int, Setting(
        "LIST", list_of(parse.count), "The epochs to time", "the workload's")]
    batch: Annotated[int, Setting(
        "LIST", list_of(parse.batch), "Batch sizes, or max for the largest that fits",
        "the workload's")]
    preset: Annotated[Preset, Setting(
        "NAME", one_of(get_args(Preset)), "quick, standard or full",
        "quick on CPU, standard on CUDA")]
    batch_mode: Annotated[BatchMode, Setting(
        "LIST", list_of(_batch_mode), "global or strong (scaling); per-device or weak",
        "global for quick, else per-device")]
    threads: Annotated[int, Setting(
        "N", parse.threads, "Threads for each rank", "a node's cores, divided by its most ranks")]
    data: Annotated[Path | None, Setting(
        "PATH", parse.existing_path, "Real data for the built-in models", "generated data")] = None
    tokenizer: Annotated[Path | None, Setting(
        "DIR", parse.existing_path, "The tokenizer for --data, and bert_qa's weights",
        "the Hugging Face cache")] = None
# fmt: on


OPTIONAL = declared(OptionalSettings, Setting)
WORK_SETTINGS = [name for name, setting in OPTIONAL.items() if setting.effect == "work"]
_DEFAULTS = dict(OptionalSettings())
