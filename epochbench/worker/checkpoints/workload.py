"""Times a workload's save and its load, and traces the updates that follow each."""

import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import torch.distributed as dist

from epochbench import tasks, text
from epochbench.accelerator import torch_private
from epochbench.engines.strategy import Strategy
from epochbench.errors import InputError
from epochbench.launch.heartbeat import Heartbeat, Stage
from epochbench.worker.checkpoints import disk, sketches
from epochbench.worker.checkpoints.loop import ResumableLoop
from epochbench.worker.rank import Rank, start


@dataclass
class _Timing:
    seconds: float = 0


def save(task: tasks.SaveCheckpoint, heartbeat: Heartbeat) -> tasks.Saved:
    with _started(task, heartbeat) as rank:
        loop = ResumableLoop(rank, task.data, weights_seed=task.case.seed)
        loop.train_before_saving()
        _require_room(rank, task.folder)

        with _timed(rank, Stage.SAVING) as saving:
            rank.strategy.save_checkpoint(task.folder, loop.state())
            rank.group.barrier()
            disk.sync(_own_share(rank, task.folder))
        size_bytes = rank.group.from_rank_zero(_size_on_first(rank, task.folder), int)

        why_no_stall = _why_not_in_background(rank, task.background_folder, size_bytes)
        stall, in_background = None, None
        if not why_no_stall:
            group = cast(dist.ProcessGroup, dist.new_group(backend="gloo"))
            with _timed(rank, Stage.SAVING) as stall:
                folder, state = task.background_folder, loop.state()
                in_background = rank.strategy.start_saving_checkpoint(folder, state, group)
        trace = loop.trace()
        if in_background:
            with _timed(rank, Stage.SAVING):
                in_background.result()
        return tasks.Saved(
            trace=trace,
            seconds=saving.seconds,
            size_bytes=size_bytes,
            has_grown=_size_on_first(rank, task.folder) > size_bytes,
            stall_seconds=stall.seconds if stall else None,
            why_no_stall=why_no_stall,
            file_system=disk.file_system(task.folder),
        )


def resume(task: tasks.ResumeFromCheckpoint, heartbeat: Heartbeat) -> tasks.Resumed:
    with _started(task, heartbeat) as rank:
        loop = ResumableLoop(rank, task.data, weights_seed=task.case.seed + 1)
        why_cached = disk.evict(task.folder, _own_share(rank, task.folder))
        with _timed(rank, Stage.RESUMING) as loading:
            state = rank.strategy.load_checkpoint(task.folder)
            if not isinstance(state, Mapping):
                raise InputError(
                    f"{task.case.strategy.name}: load_checkpoint() must return the loop_state that "
                    f"save_checkpoint() was given, and returned {type(state).__name__}."
                )
            loop.restore(state)
        return tasks.Resumed(trace=loop.trace(), seconds=loading.seconds, why_cached=why_cached)


@contextmanager
def _started(task: tasks.CheckpointTask, heartbeat: Heartbeat) -> Iterator[Rank]:
    with start(task, heartbeat) as rank, torch_private.signing_objects(task.key.encode()):
        yield rank


@contextmanager
def _timed(rank: Rank, stage: Stage) -> Iterator[_Timing]:
    """From when all ranks are ready until the last is done."""
    timing = _Timing()
    rank.strategy.synchronize()
    rank.accelerator.synchronize()
    rank.heartbeat.enter(stage)
    with disk.ticking_while_bytes_move(rank.heartbeat):
        rank.group.barrier()
        began = time.perf_counter()
        yield timing
        rank.accelerator.synchronize()
        timing.seconds = rank.group.largest(time.perf_counter() - began)


def _own_share(rank: Rank, folder: Path) -> list[Path]:
    """Each node has its own page cache, so each node's ranks cover all the files between them."""
    ranks_per_node = rank.info.ranks // rank.case.topology.nodes
    return disk.files_in(folder)[rank.info.local_rank :: ranks_per_node]


def _size_on_first(rank: Rank, folder: Path) -> int:
    return disk.size_bytes(folder) if rank.info.rank == 0 else 0


def _require_room(rank: Rank, folder: Path) -> None:
    """For the weights and the optimizer's state. Some engines write more."""
    strategy = rank.strategy
    needed_bytes = sum(weight.numel() * weight.element_size() for _, weight in strategy.weights())
    own = set(map(id, strategy.objective.parameters()))
    for weight, _, value in sketches.state_of(strategy.optimizer):
        parts = 1 if id(weight) in own else rank.info.ranks  # else it is this rank's flat part
        needed_bytes += value.numel() * value.element_size() * parts
    free_bytes = shutil.disk_usage(folder).free
    if needed_bytes > free_bytes:
        raise InputError(
            f"its checkpoint takes at least {text.file_size(needed_bytes)}, and the disk has "
            f"{text.file_size(free_bytes)} free. Make room, or give another --checkpoint-dir."
        )


def _why_not_in_background(rank: Rank, folder: Path, size_bytes: int) -> str | None:
    if not _saves_in_background(type(rank.strategy)):
        return "the strategy has no asynchronous save"
    if rank.group.largest(shutil.disk_usage(folder).free < 1.1 * size_bytes):
        return "the disk has no room for a second checkpoint"
    return None


def _saves_in_background(strategy: type[Strategy]) -> bool:
    """A class with a save of its own does not inherit another's asynchronous one."""
    hooks = {"save_checkpoint", "start_saving_checkpoint"}
    last_to_define = next(kind for kind in strategy.mro() if hooks & vars(kind).keys())
    return "start_saving_checkpoint" in vars(last_to_define)
