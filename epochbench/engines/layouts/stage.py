"""Runs one stage's part of a workload's own loss.

Every stage calls the whole loss on the micro-batch, so each gets the model's own positions and
masks, and knows the shape of what it receives. Earlier stages' blocks do nothing, and the first
block of the next stage ends the call.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from epochbench.accelerator import Accelerator
from epochbench.engines.layouts import randomness
from epochbench.engines.layouts.decoder import Decoder, Inputs, hidden_states, with_hidden_states
from epochbench.engines.layouts.links import Links
from epochbench.engines.objective import Objective
from epochbench.errors import InputError

_ONE_CALL = (
    "a pipeline takes each batch through the decoder's blocks once, and the workload {did}. "
    "Use fsdp or cp."
)


def stage_of_each_block(blocks: int, stages: int) -> list[int]:
    """The last stage has the head too, so the earlier ones take the blocks that are left over."""
    return [block * stages // blocks for block in range(blocks)]


@dataclass
class Ends:
    """Where a forward pass entered and left the stage. None at the ends of the pipeline."""

    received: Tensor | None = None
    output: Tensor | None = None


class Stage:
    def __init__(self, objective: Objective, links: Links, accelerator: Accelerator) -> None:
        """After any sharding, as its hook must come before FSDP's."""
        self.index = links.peers.rank()
        self.ends = Ends()  # of the latest forward pass
        self._links = links
        self._accelerator = accelerator
        self._in_bf16 = objective.in_bf16
        self._whole_pass: Callable[..., Any] = objective.forward
        self._embedded: Tensor | None = None  # the first block's input, for its shape and type
        self._has_entered = False
        self._own_draws = ExitStack()

        decoder = Decoder.of(objective.network)
        decoder.refuse_outputs_of_blocks()
        stages = stage_of_each_block(len(decoder.blocks), links.peers.size())
        for block, stage in zip(decoder.blocks, stages, strict=True):
            if stage != self.index:
                block.forward = self._skip if stage < self.index else self._hand_over
        first_block = decoder.blocks[stages.index(self.index)]
        first_block.register_forward_pre_hook(self.enter, prepend=True, with_kwargs=True)
        self._embedding = decoder.token_embedding
        if self._embedding is not None and self.index > 0:
            self._embedding.forward = self._embed_nothing  # type: ignore[method-assign, assignment]
        objective.forward = self._forward  # type: ignore[method-assign]

    def enter(self, _: nn.Module, arguments: Any, keywords: Any) -> Inputs:
        """Before the stage's first block."""
        if self._has_entered:
            raise InputError(_ONE_CALL.format(did="calls them again"))
        self._has_entered = True
        self._own_draws.enter_context(randomness.of_this_rank(self._accelerator))
        if self.index == 0:
            self._embedded = hidden_states((arguments, keywords))
            return arguments, keywords
        assert self._embedded is not None
        self.ends.received = self._links.receive(self._embedded, self.index - 1).requires_grad_()
        return with_hidden_states((arguments, keywords), self.ends.received)

    def _forward(self, batch: Any, *others: Tensor) -> Any:
        """Before the last stage, the loss is a 0 whose backward pass leads to the output."""
        self.ends, self._has_entered = Ends(), False
        try:
            with self._own_draws:
                result = self._whole_pass(batch, *others)
        except _HandOver as handed:
            assert self._embedded is not None
            output = handed.hidden.to(self._embedded.dtype)
            # A stage may be frozen as a whole.
            self.ends.output = output if output.requires_grad else output.requires_grad_()
            return self.ends.output[:0].sum(dtype=torch.float32)
        finally:
            self._embedded = None
        if not self._has_entered:
            raise InputError(_ONE_CALL.format(did="does not call them"))
        return result

    def _embed_nothing(self, tokens: Tensor) -> Tensor:
        assert self._embedding is not None
        dtype = torch.bfloat16 if self._in_bf16 else self._embedding.weight.dtype
        return tokens.new_zeros(*tokens.shape, self._embedding.embedding_dim, dtype=dtype)

    def _skip(self, *arguments: Any, **keywords: Any) -> "_Skipped":
        if self._embedded is None:
            self._embedded = hidden_states((arguments, keywords))
        return _Skipped()

    def _hand_over(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise _HandOver(hidden_states((arguments, keywords)))


class _Skipped:
    """The output of another stage's block, whether the model expects a tensor or a tuple."""

    __iter__ = None

    def __getitem__(self, _: int) -> "_Skipped":
        return self


class _HandOver(BaseException):
    """No `Exception`, so that the workload's code does not catch it."""

    def __init__(self, hidden: Tensor) -> None:
        self.hidden = hidden
