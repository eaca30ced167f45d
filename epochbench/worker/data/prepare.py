"""Builds a data set once a run: sizes it, identifies it and, if it is only tensors, stores it."""

import hashlib
import math
import os
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import IterableDataset, StackDataset, TensorDataset

from epochbench import tasks
from epochbench.errors import InputError, InputWarning
from epochbench.launch.heartbeat import Heartbeat, Stage
from epochbench.plan.case import ENDLESS
from epochbench.worker import loading
from epochbench.worker.data import batches, identity
from epochbench.worker.data.batches import Columns
from epochbench.worker.verify.state import State
from epochbench.workload import Workload

_SAMPLES_IN_FINGERPRINT = 16


def prepare(task: tasks.PrepareData, heartbeat: Heartbeat) -> tasks.Data:
    heartbeat.enter(Stage.LOADING_DATA)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", InputWarning)
        data = _prepare(task, heartbeat)
    messages = [str(warning.message) for warning in caught if warning.category is InputWarning]
    return data.model_copy(update={"warnings": tuple(dict.fromkeys(messages))})


def _prepare(task: tasks.PrepareData, heartbeat: Heartbeat) -> tasks.Data:
    path = task.case.model.path
    workload = loading.load_workload(path, task.case.context)
    with loading.blaming(path, "building its data set"):
        loading.seed_everything(0)
        dataset = workload.dataset()
        is_stream = isinstance(dataset, IterableDataset | Iterator)
        if workload.samples and not is_stream:
            raise InputError(
                f"{path}: `samples` is for a stream. To cut this data set, use --steps."
            )
        with State.of(workload, dataset).preserved():
            if is_stream:
                data = _of_stream(dataset, workload, task)
            else:
                data = _of_indexed(dataset, workload, task.file, f"{path}: dataset()")
        if not data.file:
            data = data.model_copy(update={"batches": identity.describe(dataset, workload, data)})
    update: dict[str, object] = {"id": workload.data_id or data.id}
    remark = getattr(dataset, "remark", None)
    if isinstance(remark, str):
        update["remark"] = remark
    if workload.eval_dataset:
        heartbeat.tick()
        try:
            with loading.blaming(path, "building its eval_dataset"):
                loading.seed_everything(0)
                held_out = workload.eval_dataset()
                file = task.file.with_suffix(".eval")
                update["held_out"] = _of_indexed(
                    held_out, workload, file, f"{path}: eval_dataset()"
                )
        except InputError as error:  # the timed run does not need the held-out data
            update["why_no_held_out"] = str(error)
    return data.model_copy(update=update)


def _of_indexed(dataset: Any, workload: Workload, file: Path, what: str) -> tasks.Data:
    indexable = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if not indexable or isinstance(dataset, IterableDataset):
        kind = "an IterableDataset" if isinstance(dataset, IterableDataset) else "an object"
        raise InputError(
            f"{what} returned {kind} (class {type(dataset).__name__}). Give a map-style data set, "
            "with __len__ and __getitem__."
        )
    samples = len(dataset)
    if not samples:
        raise InputError(f"{what} returned no samples.")
    columns = _columns(dataset, workload)
    if columns:
        _store(columns, file)
        return tasks.Data(id=fingerprint(columns, samples), samples=samples, file=file)
    indices = range(0, samples, max(1, samples // _SAMPLES_IN_FINGERPRINT))
    evidence = [batches.collated(dataset, [index], workload) for index in indices]
    return tasks.Data(id=fingerprint(evidence, samples), samples=samples, file=None)


def _of_stream(stream: Any, workload: Workload, task: tasks.PrepareData) -> tasks.Data:
    path = task.case.model.path
    samples = workload.samples
    with suppress(TypeError):
        samples = samples or len(stream)
    if not (samples or task.case.steps):
        raise InputError(
            f"{path}: dataset() returned a stream (class {type(stream).__name__}) with no length. "
            "Give --steps, or set the workload's `samples`."
        )
    head = batches.Head(stream)
    available = len(head.read(_SAMPLES_IN_FINGERPRINT))
    if not available:
        raise InputError(f"{path}: dataset() returned a stream with no samples.")
    evidence = [batches.collated(head, [index], workload) for index in range(available)]
    samples = samples or ENDLESS
    return tasks.Data(id=fingerprint(evidence, samples), samples=samples, file=None, is_stream=True)


def fingerprint(data: Any, samples: int) -> str:
    """Integers count exactly and floats roughly, as CPUs differ in the last bit that they draw."""
    digest = hashlib.sha256(str(samples).encode())
    # Saved runs hold these ids, which have never covered the attributes of objects.
    for tensor in batches.every_tensor(data, depth=math.inf, in_objects=False):
        digest.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        if tensor.is_floating_point() or tensor.is_complex() or tensor.is_sparse:
            sizes = (part.abs().sum().item() for part in tensor.to_dense().reshape(-1).chunk(4))
            digest.update(" ".join(f"{size:.3g}" for size in sizes).encode())
        else:
            digest.update(tensor.cpu().contiguous().numpy().data)
    return digest.hexdigest()[:12]


def _columns(dataset: Any, workload: Workload) -> Columns | None:
    """The data set's tensors, if indexing them gives what a DataLoader would."""
    if workload.collate is not None:
        return None
    if type(dataset) is TensorDataset:
        return [_compact(tensor) for tensor in dataset.tensors]
    parts: Any = dataset.datasets if type(dataset) is StackDataset else None
    if isinstance(parts, dict) and all(isinstance(part, torch.Tensor) for part in parts.values()):
        return {name: _compact(tensor) for name, tensor in parts.items()}
    return None


def _compact(tensor: torch.Tensor) -> torch.Tensor:
    """A slice would take the whole of its parent to disk."""
    tensor = tensor.detach().cpu()
    return tensor.clone() if tensor.untyped_storage().nbytes() > tensor.nbytes else tensor


def _store(columns: Columns, file: Path) -> None:
    try:
        with file.open("wb") as out:
            torch.save(columns, out)
            out.flush()
            os.fsync(out.fileno())
    except (OSError, RuntimeError) as error:  # torch wraps the OSError of a full disk
        cause = error if isinstance(error, OSError) else error.__context__ or error
        raise InputError(
            f"cannot write the prepared data to {file.parent}: {cause}. Free some space, or "
            "move --results-dir."
        ) from error
