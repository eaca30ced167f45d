"""Starts a script as torchrun would, and ends it after the last step that is needed."""

import gc
import io
import os
import re
import runpy
import sys
import uuid
from argparse import ArgumentError
from collections.abc import Callable, Generator
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import NoReturn, TypeVar

import psutil

from epochbench import files, tasks, text
from epochbench.accelerator import accelerator_for
from epochbench.errors import InputError
from epochbench.launch.agent.child import Job
from epochbench.launch.heartbeat import Stage
from epochbench.record import Record
from epochbench.worker import group
from epochbench.worker.script import profiled, timed
from epochbench.worker.script.access.reads import ReadLog
from epochbench.worker.script.access.writes import Writes
from epochbench.worker.script.replay import replaying
from epochbench.worker.script.watcher import ScriptEnded, Watcher

T = TypeVar("T", bound=tasks.ScriptTask)

# Each `yield` lets the script run to the end of its next step.
Plan = Generator[None, None, Record]


def time_script(task: tasks.TimeScript, job: Job) -> NoReturn:
    sandbox = job.sandbox.plan if job.sandbox else None
    arguments = [_as_seen(argument, job) for argument in task.arguments]
    read_log = ReadLog(arguments, sandbox, for_node=task.rank_info.local_rank == 0)
    run_script(task, job, partial(timed.plan, read_log=read_log), task.case.steps_needed)


def replay_script(task: tasks.ReplayScript, job: Job) -> NoReturn:
    run_script(task, job, replaying.plan, task.case.steps_needed)


def profile_script(task: tasks.ProfileScript, job: Job) -> NoReturn:
    run_script(task, job, profiled.plan, profiled.steps_needed(task))


def run_script(task: T, job: Job, plan: Callable[[T, Watcher], Plan], steps: int) -> NoReturn:
    accelerator = accelerator_for(task.rank_info)
    accelerator.claim_cores()
    job.enter(Stage.SETTING_UP)
    peers = group.beside_a_script(accelerator)
    _export(task)
    # Our hooks can leave a pinned batch in a cycle. A loader's worker that collects it aborts.
    os.register_at_fork(after_in_child=gc.freeze)
    watcher = Watcher(task, accelerator, peers, job, end=partial(_end, job))
    watcher.follow(plan(task, watcher))
    try:
        _run_to_its_end(task, job, watcher, steps)
    except Exception as error:
        is_traced = isinstance(task, tasks.TraceScript) and isinstance(error, ScriptEnded)
        if isinstance(task, tasks.ReplayScript) or is_traced:
            watcher.interrupt(error)
        raise


def _run_to_its_end(task: tasks.ScriptTask, job: Job, watcher: Watcher, steps: int) -> NoReturn:
    """It comes back only if the script ends before the measurement does."""
    writes = Writes(job.sandbox) if job.sandbox else None
    try:
        _execute(task, job)
    except SystemExit as stop:
        # Hydra, for one, prints the script's error and exits. argparse has said what is wrong.
        cause = stop.__context__
        if stop.code and isinstance(cause, Exception) and not isinstance(cause, ArgumentError):
            if writes:
                writes.explain(cause)
            if isinstance(stop.code, int):
                raise cause from None
        if stop.code:
            why = _last_line_of_log() if isinstance(stop.code, int) else stop.code
            raise InputError(f"{task.case.model.path.name} exited with an error: {why}") from None
    except Exception as error:
        if writes:
            writes.explain(error)
        raise
    raise ScriptEnded(f"{task.case.model.path.name} {_why_it_ended(watcher, steps)}")


def _export(task: tasks.ScriptTask) -> None:
    """The rest of torchrun's variables. Our store stands where its agent's would."""
    info, topology = task.rank_info, task.case.topology
    variables = {
        "LOCAL_WORLD_SIZE": topology.per_node,
        "GROUP_RANK": info.rank // topology.per_node,
        "GROUP_WORLD_SIZE": topology.nodes,
        "ROLE_NAME": "default",
        "ROLE_RANK": info.rank,
        "ROLE_WORLD_SIZE": info.ranks,
        "TORCHELASTIC_RUN_ID": uuid.uuid5(uuid.NAMESPACE_URL, f"{info.address}:{info.port}"),
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
        "TORCHELASTIC_USE_AGENT_STORE": True,
    }
    os.environ.update({name: str(value) for name, value in variables.items()})
    os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")


def _execute(task: tasks.ScriptTask, job: Job) -> None:
    script = task.case.model.script
    sys.argv = [_as_seen(word, job) for word in (script.target, *task.arguments)]
    if script.is_module:
        sys.path.insert(0, str(Path.cwd()))
        runpy.run_module(script.target, run_name="__main__", alter_sys=True)
        return
    path = Path(_as_seen(str(task.case.model.path), job))
    sys.path.insert(0, str(path.parent))
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__ = str(path)
    exec(compile(files.read_python(path), path, "exec", dont_inherit=True), vars(main))


def _as_seen(argument: str, job: Job) -> str:
    """Where the script works in a copy with a path of its own, absolute paths must follow it."""
    if not job.sandbox:
        return argument
    plan = job.sandbox.plan
    pattern = rf"(?<![\w./-]){re.escape(str(plan.working_folder))}(?=/|$)"
    return re.sub(pattern, lambda _: str(plan.script_folder), argument)


def _why_it_ended(watcher: Watcher, needed: int) -> str:
    if watcher.steps:
        return (
            f"ended after {text.count(watcher.steps, 'optimizer step')}, and {needed} are needed. "
            "Give it more epochs or data, or lower --steps."
        )
    if not watcher.passes and psutil.Process().cpu_times().children_user > 1:
        return "left its work to processes of its own. Have it train in each rank of torchrun."
    return "ended without a step of a torch optimizer. Check that its arguments make it train."


def _last_line_of_log() -> str:
    """argparse says there what is wrong."""
    with Path("/proc/self/fd/2").open("rb") as log:
        log.seek(max(0, log.seek(0, os.SEEK_END) - files.MIB))
        return log.read().decode(errors="replace").strip().rpartition("\n")[2]


def _end(job: Job, outcome: Record | BaseException) -> NoReturn:
    """With no way back into the script, whose `finally` might save a half-trained model."""
    for candidate in gc.get_objects():
        if issubclass(type(candidate), io.IOBase):  # isinstance would wake lazy objects
            with suppress(Exception):
                candidate.flush()
    job.end(outcome)
