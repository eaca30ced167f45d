"""Writes a case's steps and settings as a TensorBoard event file, after the training."""

import io
import itertools
import socket
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard.summary import hparams

from epochbench import files
from epochbench.errors import InputError
from epochbench.plan.case import BaseCase, Case
from epochbench.worker.group import Group
from epochbench.worker.stopwatch import Steps


class StepRecord(NamedTuple):
    wall_time: float
    loss: float
    step_seconds: float
    learning_rate: float


def write_epochs(folder: Path, case: BaseCase, epochs: Sequence[Steps], group: Group) -> str | None:
    """All ranks call this. Returns a write error's message, as that must not fail the case."""
    records: list[StepRecord] = []
    total_seconds = 0.0
    for epoch in epochs:
        losses = group.mean(epoch.losses)
        total_seconds += group.largest(epoch.seconds)
        ends = (epoch.began + elapsed for elapsed in itertools.accumulate(epoch.step_seconds))
        records += map(StepRecord, ends, losses.tolist(), epoch.step_seconds, epoch.learning_rates)
    if group.rank == 0:
        totals = {"total_seconds": total_seconds, "final_loss": losses.mean().item()}
        try:
            write(folder, case, records, totals)
        except InputError as error:
            return str(error)
    return None


def write(folder: Path, case: BaseCase, steps: list[StepRecord], totals: dict[str, float]) -> None:
    """In one piece, where SummaryWriter would need a thread and lose the error of a full disk."""
    began = steps[0].wall_time
    ended = steps[-1].wall_time
    settings = {name: value for name, value in case.settings().items() if value is not None}
    if isinstance(case, Case):
        totals = {"batch_size": case.global_batch, "epochs": case.epochs, **totals}
    totals = {f"run/{name}": value for name, value in totals.items()}
    events = [Event(wall_time=began, file_version="brain.Event:2")]
    for number, step in enumerate(steps, start=1):
        values = {f"train/{name}": getattr(step, name) for name in StepRecord._fields[1:]}
        events.append(Event(wall_time=step.wall_time, step=number, summary=_scalars(values)))
    events += [Event(wall_time=ended, summary=part) for part in hparams(settings, totals)]
    events.append(Event(wall_time=ended, summary=_scalars(totals)))

    for stale in folder.glob("events.out.tfevents.*"):  # from an attempt before --resume
        stale.unlink()
    name = f"events.out.tfevents.{int(began)}.{socket.gethostname()}"
    files.write_atomically(folder / name, _records(events))


def _scalars(values: Mapping[str, float]) -> Summary:
    scalars = [Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()]
    return Summary(value=scalars)


def _records(events: Iterable[Event]) -> bytes:
    content = io.BytesIO()
    writer = RecordWriter(content)
    for event in events:
        writer.write(event.SerializeToString())
    return content.getvalue()
