"""Runs a decoder's blocks on this rank's part of each sequence.

The model embeds the whole sequence, and makes its own positions and masks, so these are one
process's. Attention trades the rank's tokens of all heads for all tokens of some heads, as in
DeepSpeed-Ulysses.

Every rank ends with the whole loss, and each exchange passes its true gradient back. The mean of
the ranks' gradients is then one process's, which is what DDP and FSDP compute.
"""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import Cache
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from epochbench.accelerator import Accelerator
from epochbench.accelerator.torch_private import tree_map_only
from epochbench.engines.layouts import exchange, randomness
from epochbench.engines.layouts.decoder import Decoder, Inputs, hidden_states, with_hidden_states
from epochbench.engines.layouts.logits import SplitLogits
from epochbench.errors import InputError


class SequenceSplit:
    def __init__(self, decoder: Decoder, group: dist.ProcessGroup, accelerator: Accelerator):
        self.group = group
        self._accelerator = accelerator
        self._modules = {module for block in decoder.blocks for module in block.modules()}
        self._length = self._head_length = 0  # of the whole sequence, in the running pass
        self._has_labels = False
        self._in_blocks = ExitStack()

        decoder.refuse_outputs_of_blocks()
        decoder.blocks[0].register_forward_pre_hook(self._enter_blocks, with_kwargs=True)
        for block in decoder.blocks:
            block.register_forward_pre_hook(self._before_block, with_kwargs=True)
        decoder.blocks[-1].register_forward_hook(self._leave_blocks)
        head = decoder.model.get_output_embeddings()
        if head is not None and decoder.model.loss_function is ForCausalLMLoss:
            decoder.model.register_forward_pre_hook(self._note_labels, with_kwargs=True)
            head.register_forward_pre_hook(self._before_head)
            head.register_forward_hook(self._after_head)
            decoder.model.loss_function = self.loss
        # Under another name, transformers would give the attention no mask.
        ALL_ATTENTION_FUNCTIONS["sdpa"] = self._attention

    def close(self) -> None:
        del ALL_ATTENTION_FUNCTIONS["sdpa"]

    def part(self, whole: Tensor, dim: int = 1, filler: int = 0) -> Tensor:
        """This rank's tokens. A length that does not divide is filled up at its end."""
        padded = _padded(whole, dim, _rounded_up(whole.size(dim), self.group.size()), filler)
        return padded.chunk(self.group.size(), dim)[self.group.rank()].contiguous()

    def joined(self, part: Tensor, length: int) -> Tensor:
        parts = exchange.all_gather(part, self.group)
        return parts.movedim(0, 1).flatten(1, 2)[:, :length].contiguous()

    def positions(self, given: Tensor) -> Tensor:
        """Of a block's other inputs, those with a value for each token. A mask has four axes."""
        dim = min(1, given.ndim - 1)
        is_by_token = 1 <= given.ndim <= 3 and given.size(dim) == self._length
        return self.part(given, dim) if is_by_token else given

    def attention(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any
    ) -> Tensor:
        """From (batch, heads, own tokens, width) to (batch, own tokens, heads, width)."""
        ranks = self.group.size()
        repeats = math.lcm(key.size(1), ranks) // key.size(1)
        if repeats > 1:
            key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
        own_heads = SimpleNamespace(
            num_key_value_groups=query.size(1) // key.size(1),
            is_causal=getattr(module, "is_causal", True),
        )
        filled_length = query.size(2) * ranks
        # Without a mask attention is causal, so no token sees the filling.
        length = filled_length if mask is None else mask.size(-1)
        if mask is not None and mask.size(1) > 1:
            mask = mask.chunk(ranks, 1)[self.group.rank()]
        # Autocast would cast them only after they were sent.
        query, key, value = (
            self._traded(tensor.to(value.dtype))[:, :, :length] for tensor in (query, key, value)
        )
        attend: Any = sdpa_attention_forward
        output, _ = attend(own_heads, query, key, value, mask, **options)
        return self._traded(_padded(output, 1, filled_length))

    def loss(
        self,
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Tensor | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **_: Any,
    ) -> Tensor:
        """transformers' own, without ever holding the whole sequence's logits."""
        if shift_labels is None:
            shift_labels = pad(labels[..., 1:], (0, 1), value=ignore_index)
        if num_items_in_batch is None:
            num_items_in_batch = (shift_labels != ignore_index).sum()
        own_loss = ForCausalLMLoss(
            logits.part if isinstance(logits, SplitLogits) else self.part(logits),
            labels,
            vocab_size,
            num_items_in_batch=num_items_in_batch,
            ignore_index=ignore_index,
            shift_labels=self.part(shift_labels, filler=ignore_index),
        )
        return exchange.all_gather(own_loss, self.group).sum()

    def _traded(self, tensor: Tensor) -> Tensor:
        """Divides axis 1 among the ranks, and joins their parts along axis 2."""
        by_rank = tensor.unflatten(1, (self.group.size(), -1)).movedim(1, 0)
        return exchange.all_to_all(by_rank, self.group).movedim(0, 2).flatten(2, 3)

    def _attention(
        self, module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any
    ) -> tuple[Tensor, None]:
        if module in self._modules:
            return self.attention(module, query, key, value, attention_mask, **options), None
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)

    def _enter_blocks(self, _: nn.Module, *inputs: Any) -> Inputs:
        arguments, keywords = inputs
        for given in (*arguments, *keywords.values()):
            if isinstance(given, Cache) and given.get_seq_length():
                raise InputError(
                    "a split sequence cannot go on from a key-value cache, as generate() does. "
                    "Call the model on whole sequences, or use fsdp."
                )
        hidden = hidden_states((arguments, keywords))
        self._length = hidden.size(1)
        self._in_blocks.enter_context(randomness.of_this_rank(self._accelerator))
        # A view would keep the whole sequence in memory.
        return with_hidden_states((arguments, keywords), self.part(hidden).clone())

    def _before_block(self, _: nn.Module, arguments: Any, keywords: Any) -> Inputs:
        inputs = arguments, keywords
        others = tree_map_only(Tensor, self.positions, with_hidden_states(inputs, torch.empty(())))
        return with_hidden_states(others, hidden_states(inputs))

    def _leave_blocks(self, _: nn.Module, __: object, output: Any) -> Any:
        self._in_blocks.close()
        if isinstance(output, Tensor):
            return self.joined(output, self._length)
        return self.joined(output[0], self._length), *output[1:]

    def _note_labels(self, _: nn.Module, __: object, keywords: dict[str, Any]) -> None:
        """Without labels the workload needs all logits, and computing them beats sending them."""
        self._has_labels = keywords.get("labels") is not None

    def _before_head(self, _: nn.Module, arguments: tuple[Tensor]) -> Tensor | None:
        self._head_length = arguments[0].size(1) if self._has_labels else 0
        return self.part(arguments[0]) if self._has_labels else None

    def _after_head(self, _: nn.Module, __: object, logits: Tensor) -> Tensor:
        if not self._has_labels:
            return logits
        self._has_labels = False
        join: Callable[[Tensor], Tensor] = partial(self.joined, length=self._head_length)
        return SplitLogits.of(logits, join)


def _rounded_up(length: int, multiple: int) -> int:
    return math.ceil(length / multiple) * multiple


def _padded(tensor: Tensor, dim: int, length: int, filler: int = 0) -> Tensor:
    missing = length - tensor.size(dim)
    later_axes = (0, 0) * (tensor.ndim - 1 - dim)
    return pad(tensor, (*later_axes, 0, missing), value=filler) if missing else tensor
