"""Joins the ranks' batches into the global batch that one process would take."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn.functional import batch_norm

from epochbench.accelerator.transfer import to_device
from epochbench.worker.data.batches import every_tensor
from epochbench.worker.verify.replay.recording import Pass, Recording, Step
from epochbench.worker.verify.replay.reference import Reference


def whole_passes(reference: Reference, step: Step) -> list[Pass]:
    """The same on every rank, with rank 0's seeds. A batch is None if it cannot be joined."""
    group, layout, passes = reference.group, reference.case.layout, []
    for own in step.passes:
        indices = torch.cat(layout.one_per_batch(group.gather_tensors(own.indices)))
        seed = int(group.of_rank_zero(torch.tensor([own.seed])))
        passes.append(replace(own, indices=indices, batch=_joined(own, reference), seed=seed))
    return passes


def with_batches(reference: Reference, passes: list[Pass]) -> list[Pass] | None:
    """Reads anew what could not be joined. None for a stream, which has no indices to read by."""
    if reference.data.is_stream and any(part.batch is None for part in passes):
        return None
    return [part if part.batch is not None else _read(reference, part) for part in passes]


@contextmanager
def batch_norm_as_on_the_ranks(
    reference: Reference, recording: Recording, part: Pass
) -> Iterator[None]:
    """Normalises each device's share of a joined batch by itself, as it is meant to differ so."""
    case = reference.case
    shares = len(part.indices) * case.layout.devices_per_rank // case.micro_batch

    def in_shares(inputs: Tensor, *arguments: Any, **options: Any) -> Tensor:
        if recording.shares_statistics or len(inputs) % shares:
            return batch_norm(inputs, *arguments, **options)
        chunks = inputs.chunk(shares)
        return torch.cat([batch_norm(chunk, *arguments, **options) for chunk in chunks])

    with patch("torch.nn.functional.batch_norm", in_shares):
        yield


def _read(reference: Reference, part: Pass) -> Pass:
    return replace(part, batch=to_device(reference.fetch(part.indices), torch.device("cpu")))


def _joined(own: Pass, reference: Reference) -> object:
    """The ranks' batches as one, with their own augmentations.

    None unless they have tensors of the same shapes, with a row for each sample.
    """
    group, layout = reference.group, reference.case.layout
    if layout.dp_size == 1:
        return own.batch
    tensors = list(every_tensor(own.batch))
    has_rows = all(not t.is_nested and t.shape[:1] == own.indices.shape for t in tensors)
    shapes = [f"{tensor.dtype} {tensor.shape}" for tensor in tensors] if has_rows else []
    by_rank = group.gather(shapes, list[str])
    if not shapes or any(other != shapes for other in by_rank):
        return None
    joined = {}
    for tensor in tensors:
        whole = torch.cat(layout.one_per_batch(group.gather_tensors(tensor.to_dense())))
        if tensor.layout != torch.strided:
            whole = whole.to_sparse(layout=tensor.layout, dense_dim=tensor.dense_dim())
        joined[id(tensor)] = whole.requires_grad_(tensor.requires_grad)
    return copy.deepcopy(own.batch, joined)
