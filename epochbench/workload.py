"""What a model file defines. docs/extending.md describes each field."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from torch import nn
    from torch.optim import Optimizer

Preset = Literal["quick", "standard", "full"]
# These change the work, so they are refused for a workload that would ignore them.
DECLARED_SETTINGS = "seq_len", "lora", "padded"


@dataclass(frozen=True, kw_only=True)
class Context:
    """The options that a model file can follow, by making `workload` a function of this."""

    preset: Preset
    data: Path | None = None
    tokenizer: Path | None = None
    hf_model: str | None = None  # what follows `hf:` in --model
    seq_len: int | None = None
    lora: int | None = None  # the adapters' rank
    padded: bool = False


def _adam(parameters: list[nn.Parameter]) -> Optimizer:
    from torch.optim import Adam

    return Adam(parameters, lr=1e-3)


@dataclass(frozen=True, kw_only=True)
class Workload:
    """A network, its data and its training recipe."""

    model: Callable[[], nn.Module]
    dataset: Callable[[], Any]
    loss: Callable[[Any, Any], Any]
    batch_size: int

    min_batch_size: int = 1
    epochs: int = 3
    optimizer: Callable[[list[Any]], Optimizer] = _adam
    parameter_group: Callable[[str], Mapping[str, Any] | None] | None = None
    # (epochs done, with their fraction; epochs in all) -> factor on the learning rate
    schedule: Callable[[float, int], float] | None = None
    clip_norm: float | None = None
    after_step: Callable[[Any], object] | None = None
    # a batch -> the number of targets that its loss is a mean over
    tokens: Callable[[Any], Any] | None = None

    eval_dataset: Callable[[], Any] | None = None
    evaluate: Callable[[Any, Any], Mapping[str, Any]] | None = None

    collate: Callable[[list[Any]], Any] | None = None
    loader_workers: int = 0
    samples: int | None = None  # in an epoch of a stream
    data_id: str | None = None
    fetch: Callable[[Path], None] | None = None
    remark: str | None = None
    follows: tuple[str, ...] = ()  # which of the context's seq_len, lora and padded it obeys
    seq_len: int | None = None  # the tokens of a sample, with any padding

    blocks: Callable[[Any], Iterable[nn.Module]] | None = None
    tp_plan: Mapping[str, Any] | None = None  # a module's name, with * for any part -> its style
    find_unused_parameters: bool = False

    # Dropout and batch norm act on each rank's share, so equal work ends at a similar loss only.
    loss_rel_tolerance: float = 0.25
    loss_abs_tolerance: float = 0.1
