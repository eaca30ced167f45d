"""How a saved case trained, in the terms that all targets share."""

import copy
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

from epochbench.errors import InputError
from epochbench.plan.choice import Choice
from epochbench.plan.precision import Precision
from epochbench.results.case_record import CaseRecord
from epochbench.results.engine_settings import EngineSettings

Engine = Literal["single", "ddp", "fsdp", "deepspeed"]
Config = dict[str, Any]

# A strategy that is not here is refused, as its class may change anything.
_ENGINES: dict[str, Engine] = {
    "single": "single",
    "ddp": "ddp",
    "fsdp": "fsdp",
    "hsdp": "fsdp",
    **{f"deepspeed_zero{stage}": "deepspeed" for stage in (1, 2, 3, "2_offload", "3_offload")},
}
# Each target sees to these, or they only concern the benchmark. Any other setting is named.
_SEEN_TO = {"precision", "grad_accum", "activation_checkpointing", "compile", "deepspeed_config"}
_SEEN_TO |= {"steps", "memory_limit", "seed"}


class Export(NamedTuple):
    config: str
    notes: Sequence[str]  # what the config does not say, and the user must see to


class Inexpressible(Exception):
    """Without this setting, the config would be of another case."""


@dataclass(frozen=True)
class Setup:
    record: CaseRecord
    choice: Choice
    engine_settings: EngineSettings

    @classmethod
    def of(cls, record: CaseRecord) -> "Setup":
        if record.script:
            raise InputError(f"{record.id} is a script, whose settings are already its own.")
        if not record.global_batch or "clip_norm" not in record.model_fields_set:
            raise InputError(f"{record.id} was saved without its batch or clipping. Run it again.")
        choice = record.search and record.search.winner
        if not choice:
            extra = record.model_extra or {}
            later_axes = {name: size for name, size in extra.items() if name.endswith("_size")}
            passes = record.topology.devices // record.ranks_per_batch * record.grad_accum
            choice = Choice(
                strategy=record.strategy,
                micro_batch=max(1, record.global_batch // passes),
                grad_accum=record.grad_accum,
                activation_checkpointing=record.activation_checkpointing,
                **record.axis_sizes | later_axes,
            )
        return cls(record, choice, record.engine_settings or EngineSettings())

    @property
    def engine(self) -> Engine:
        choice = self.choice
        later = (choice.model_extra or {}).items()
        unknown = [f"{name}={size}" for name, size in later if name.endswith("_size") and size != 1]
        if choice.axis_titles or unknown:
            raise Inexpressible(" and ".join([*choice.axis_titles, *unknown]))
        if choice.strategy not in _ENGINES:
            raise Inexpressible(f"the strategy {choice.strategy}")
        return _ENGINES[choice.strategy]

    @property
    def precision(self) -> str:
        precision = self.record.precision
        if precision not in get_args(Precision):
            raise Inexpressible(f"the precision {precision}")
        # An engine with no bf16 mode of its own runs under autocast.
        is_autocast = precision == "bf16-native" and self.engine in ("single", "ddp")
        return "bf16" if is_autocast else str(precision)

    @property
    def mixed_precision(self) -> str | None:
        """The 16-bit type that a trainer's own mixed precision must have."""
        return {"bf16": "bf16", "bf16-native": "bf16", "fp16": "fp16"}.get(self.precision)

    @property
    def is_on_cpu(self) -> bool:
        return self.record.device == "cpu"

    @property
    def replicas(self) -> int:
        """Of a model under FSDP."""
        return self.record.topology.nodes if self.choice.strategy == "hsdp" else 1

    def deepspeed_config(self) -> Config:
        config = self.engine_settings.deepspeed
        if not config:
            raise InputError(f"{self.record.id} was saved without its config. Run it again.")
        # DeepSpeed works that out. Without it, the config also runs at 1x1, as --script needs.
        return {name: copy.deepcopy(config[name]) for name in config if name != "train_batch_size"}

    def deepspeed_config_for_a_trainer(self) -> Config:
        """Their mixed precision is DeepSpeed's own, and they want the config to agree."""
        config = self.deepspeed_config()
        if self.mixed_precision:
            config[self.mixed_precision] = config.get(self.mixed_precision, {}) | {"enabled": True}
        return config

    def cast_weights_note(self) -> Iterator[str]:
        """For a target whose mixed precision is the engine's own."""
        if self.precision in ("bf16", "fp16"):
            yield (
                f"precision {self.precision} was autocast over fp32 weights. Here the engine casts "
                "the weights too, so speed, memory and rounding will differ."
            )

    def true_bf16_note(self) -> Iterator[str]:
        if self.precision == "bf16-true":
            yield "precision bf16-true: load the model in torch.bfloat16."

    def tf32_note(self) -> Iterator[str]:
        if self.precision == "tf32":
            yield 'precision tf32: call torch.set_float32_matmul_precision("high").'
        elif self.precision == "fp32" and not self.is_on_cpu:
            yield "precision fp32: set torch.backends.cudnn.allow_tf32 = False."

    def micro_batch_note(self) -> str:
        return f"micro-batch: give the DataLoader batch_size={self.choice.micro_batch}."

    def checkpointing_note(self) -> Iterator[str]:
        if self.choice.activation_checkpointing:
            yield f"activation checkpointing: apply it to each {self.block_names}."

    def compile_note(self) -> Iterator[str]:
        if self.record.compile:
            yield "compile: call compile() on the model."

    def allowances_note(self) -> Iterator[str]:
        """For FSDP and DeepSpeed, which epochbench adapts to a model with irregular passes."""
        if self.engine_settings.find_unused_parameters:
            yield (
                "find_unused_parameters: every rank must give every weight a gradient, as in "
                "epochbench/engines/unused_weights.py."
            )
        for allowance in self.engine_settings.allowances:
            yield f"{allowance}. The config cannot say that."

    @property
    def block_names(self) -> str:
        return " and ".join(self.engine_settings.block_classes) or "block"

    def other_settings(self) -> Iterator[str]:
        """Those that no target has a place for."""
        phrases = self.record.phrases("work", "method", "engine")
        others = [phrase for name, phrase in phrases.items() if name not in _SEEN_TO]
        later = (self.choice.model_extra or {}).items()
        others += [f"{name}={value}" for name, value in later if not name.endswith("_size")]
        if others:
            yield f"{', '.join(others)}: not in the config, so set that in your own code."


def as_json(config: Config) -> str:
    return json.dumps(config, indent=2) + "\n"
