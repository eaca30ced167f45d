"""Accounts for every tensor of a checkpoint and of a network, and loads the one into the other."""

import copy
import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from epochbench import text
from epochbench.datasets.checkpoint import tensors
from epochbench.datasets.checkpoint.tensors import Stored
from epochbench.engines import transformers_private
from epochbench.engines.building import meta
from epochbench.engines.versions import is_older
from epochbench.errors import InputError

# Older releases of transformers stored these masks and tables, which follow from the config.
_LEGACY_BUFFERS = re.compile(
    r"(^|\.)((attn|attention)\.(bias|masked_bias|causal_mask)|rotary_emb\.inv_freq|position_ids)$"
)
_COUNTERS = {"I64", "BOOL", "int64", "bool"}
_NAMES_SHOWN = 3


@dataclass(frozen=True, kw_only=True)
class Task:
    """By the starts of their names, the tensors in which a checkpoint may differ from a network."""

    new: tuple[str, ...] = ()  # a head that training begins
    dropped: tuple[str, ...] = ()  # the heads of pretraining


class Weights:
    def __init__(
        self, folder: Path, stored: Mapping[str, Stored], outline: Any, task: Task | None = None
    ) -> None:
        """`outline` is the network on the meta device. Refuses all that headers can show."""
        self._folder, self._outline, self._task = folder, outline, task or Task()
        self._wanted: dict[str, Tensor] = outline.state_dict(keep_vars=True)
        self._buffers = {name for name, _ in outline.named_buffers(remove_duplicate=False)}
        self._stored = {name: stored[name] for name in stored if not self._is_derived(name)}
        self._refuse_quantised()
        self._sources, unmatched = self._match()
        self.unused = [name for name in unmatched if self._may_be_unused(name)]
        extra = [name for name in unmatched if not self._may_be_unused(name)]
        missing = self._missing()
        self._refuse_other_shapes()
        self._refuse_false_ties()
        # transformers renames and merges some models' tensors, which leaves names on both sides.
        self._needs_conversion = bool(missing and extra)
        if self._needs_conversion:
            self._refuse_too_few_values(missing, extra)
        else:
            self._refuse_differences(missing, extra)

    @property
    def can_stream(self) -> bool:
        """Whether `read` gives every weight."""
        are_safetensors = all(stored.can_stream for stored in self._stored.values())
        return are_safetensors and not self._needs_conversion

    def read(self, name: str) -> Tensor | None:
        """By its name in the network. None for a buffer that no checkpoint holds."""
        sources = self._sources.get(id(self._wanted.get(name)))
        return sources[0].read() if sources else None

    def load_whole(self) -> nn.Module:
        """In fp32, through transformers, which only logs what it could not load."""
        if meta.is_outlining():
            outline: nn.Module = copy.deepcopy(self._outline)
            return outline
        config = copy.deepcopy(self._outline.config)
        vars(config).pop("quantization_config", None)  # its tensors have been found to be plain
        dtype = {"torch_dtype" if is_older("transformers", "4.56") else "dtype": torch.float32}
        try:
            network, found = type(self._outline).from_pretrained(
                None,
                config=config,
                state_dict=tensors.read_all(self._to_load()),
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # so that they are listed, and refused below
                **dtype,
            )
        except RuntimeError as error:
            if "conversion" not in str(error):
                raise
            raise self._misfit("transformers cannot convert its tensors to the model's") from error
        made: nn.Module = network
        self._refuse_partial_load(made, found)
        return made

    def _to_load(self) -> Mapping[str, Stored]:
        """Under every name, as transformers 4 drops a tied weight that is stored as the head."""
        if self._needs_conversion:
            return self._stored
        return {
            name: self._sources[id(tensor)][0]
            for name, tensor in self._wanted.items()
            if id(tensor) in self._sources
        }

    def _refuse_partial_load(self, network: nn.Module, found: Mapping[str, Any]) -> None:
        # A name, or from transformers 5 on a name with both shapes.
        reshaped = [key if isinstance(key, str) else key[0] for key in found["mismatched_keys"]]
        if reshaped:
            raise self._misfit(f"{_some(sorted(reshaped))} cannot take the stored shape")
        self._refuse_differences(
            sorted(name for name in found["missing_keys"] if not name.startswith(self._task.new)),
            sorted(name for name in found["unexpected_keys"] if not self._may_be_unused(name)),
        )
        loaded = network.state_dict(keep_vars=True)
        empty = [name for name, tensor in loaded.items() if tensor.is_meta]
        if empty:
            raise self._misfit(f"transformers gave no values to {_some(empty)}")
        for first, *others in self._names_by_tensor().values():
            for other in others:
                if loaded[other] is not loaded[first]:
                    raise self._false_tie(first, other)

    def _spellings(self, stored_name: str) -> tuple[str, str]:
        """A base model's checkpoint lacks the prefix that the model with a head gives it."""
        return stored_name, f"{self._outline.base_model_prefix}.{stored_name}"

    def _name_in_network(self, stored_name: str) -> str | None:
        return next((name for name in self._spellings(stored_name) if name in self._wanted), None)

    def _is_derived(self, stored_name: str) -> bool:
        """Whether it is a buffer that the network works out from its config."""
        if self._name_in_network(stored_name):
            return False
        is_buffer = not self._buffers.isdisjoint(self._spellings(stored_name))
        return is_buffer or bool(_LEGACY_BUFFERS.search(stored_name))

    def _match(self) -> tuple[dict[int, list[Stored]], list[str]]:
        """What is stored for each tensor, by its id as tied weights are one, and what is left."""
        sources: defaultdict[int, list[Stored]] = defaultdict(list)
        unmatched = []
        for stored_name, stored in self._stored.items():
            if name := self._name_in_network(stored_name):
                sources[id(self._wanted[name])].append(stored)
            else:
                unmatched.append(stored_name)
        return dict(sources), unmatched

    def _names_by_tensor(self) -> dict[int, list[str]]:
        names: defaultdict[int, list[str]] = defaultdict(list)
        for name, tensor in self._wanted.items():
            if not name.startswith(self._task.new):
                names[id(tensor)].append(name)
        return names

    def _missing(self) -> list[str]:
        return [
            names[0] for key, names in self._names_by_tensor().items() if key not in self._sources
        ]

    def _may_be_unused(self, stored_name: str) -> bool:
        patterns = transformers_private.unused_on_purpose(self._outline)
        is_known = any(re.search(pattern, stored_name) for pattern in patterns)
        return is_known or stored_name.startswith(self._task.dropped)

    def _refuse_too_few_values(self, missing: Sequence[str], extra: Sequence[str]) -> None:
        """No conversion can mend that, so a large checkpoint need not be read to find out."""
        needed = sum(self._wanted[names[0]].numel() for names in self._names_by_tensor().values())
        present = sum(math.prod(stored.shape) for stored in self._stored.values())
        if present < needed:
            raise self._misfit(
                f"it has {present:,} values, and the model has {needed:,}. Their names differ too: "
                f"it has {extra[0]}, and the model has {missing[0]}"
            )

    def _refuse_quantised(self) -> None:
        for stored_name, stored in self._stored.items():
            if name := self._name_in_network(stored_name):
                may_be_integer = not self._wanted[name].is_floating_point()
            else:
                may_be_integer = stored.dtype in _COUNTERS or self._may_be_unused(stored_name)
            if not (stored.is_plain_float or may_be_integer):
                raise InputError(
                    f"{self._folder} is quantised: {stored.key} is stored as {stored.dtype}, which "
                    "cannot be trained. Use the original weights, or dequantise and save them."
                )

    def _refuse_other_shapes(self) -> None:
        for name, tensor in self._wanted.items():
            for stored in self._sources.get(id(tensor), ()):
                if stored.shape != tuple(tensor.shape):
                    raise self._misfit(
                        f"{stored.key} has the shape {stored.shape}, and the model's {name} has "
                        f"{tuple(tensor.shape)}"
                    )

    def _refuse_false_ties(self) -> None:
        for first, *others in self._sources.values():
            for other in others:
                if not torch.equal(first.read(), other.read()):
                    raise self._false_tie(first.key, other.key)

    def _refuse_differences(self, missing: Sequence[str], extra: Sequence[str]) -> None:
        head = self._outline.get_output_embeddings()
        if len(missing) == 1 and not extra and head and self._wanted[missing[0]] is head.weight:
            raise InputError(
                f"{self._folder} lacks {missing[0]}, which would start at random. Save the model "
                "with its head. If that was tied to the embeddings, set tie_word_embeddings to "
                "true in config.json."
            )
        differences = []
        if missing:
            differences.append(f"it lacks {_some(missing)}")
        if extra:
            differences.append(f"the model has no place for {_some(extra)}")
        if differences:
            raise self._misfit(", and ".join(differences))

    def _false_tie(self, one: str, other: str) -> InputError:
        return InputError(
            f"{self._folder} stores different values for {one} and {other}, which its config makes "
            "one tensor. To train both, set tie_word_embeddings to false in config.json."
        )

    def _misfit(self, how: str) -> InputError:
        return InputError(
            f"the checkpoint in {self._folder} does not fit the {type(self._outline).__name__} of "
            f"its config: {how}. Save the model, unwrapped and unquantised, with save_pretrained."
        )


def _some(names: Collection[str]) -> str:
    shown = ", ".join(list(names)[:_NAMES_SHOWN])
    if len(names) > _NAMES_SHOWN:
        shown += f" and {len(names) - _NAMES_SHOWN:,} more"
    return text.plain(shown)
