"""The two runs of a script: until it has saved and a little more, and resumed from that save."""

import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from torch.optim import Optimizer

from epochbench import tasks, text
from epochbench.launch.agent.child import Job
from epochbench.launch.heartbeat import Stage
from epochbench.results.checkpoints.trace import COMPARED_UPDATES
from epochbench.worker.checkpoints import disk
from epochbench.worker.checkpoints.script import cues
from epochbench.worker.checkpoints.script.cues import Cues
from epochbench.worker.checkpoints.script.passes import Passes
from epochbench.worker.checkpoints.script.saves import Saves
from epochbench.worker.checkpoints.script.tracer import Tracer
from epochbench.worker.script.events import ScriptListener
from epochbench.worker.script.run import run_script
from epochbench.worker.script.watcher import ScriptEnded, Watcher

_MOST_UPDATES = 30  # where one of several optimizers steps seldom
_POLL_SECONDS = 0.05
_GO_ON, _GIVE_UP, _HAS_SAVED = range(3)  # the highest on any rank counts

Plan = Generator[None, None, tasks.ScriptTraced]


def trace_save(task: tasks.TraceScriptsSave, job: Job) -> NoReturn:
    run_script(task, job, _until_saved, COMPARED_UPDATES)


def trace_resume(task: tasks.TraceScriptsResume, job: Job) -> NoReturn:
    run_script(task, job, _resumed, COMPARED_UPDATES)


def _until_saved(task: tasks.TraceScriptsSave, watcher: Watcher) -> Plan:
    passes = Passes(watcher, None)
    tracer = Tracer(watcher, passes)
    waiting = _WaitingForSave(task, watcher, passes, tracer)
    with _listening(watcher, passes, waiting.saves, waiting, tracer, _Ending(waiting.end_if_done)):
        yield from _steps(watcher)
    if len(tracer.updates) >= COMPARED_UPDATES:
        return waiting.report()
    steps = text.count(watcher.steps, "step")
    if not watcher.steps:
        why = "it ended without a step of a torch optimizer. Check that its arguments make it train"
    elif watcher.group.largest(bool(waiting.saves.sites)):
        why = (
            f"it ended after {steps}, too soon after its first save to compare "
            f"{COMPARED_UPDATES} updates. Have it train for longer, or save sooner"
        )
    else:
        why = f"it never saved a checkpoint, and ended after {steps}"
    return tasks.ScriptTraced(why_none=why)


def _resumed(task: tasks.TraceScriptsResume, watcher: Watcher) -> Plan:
    given = None
    if task.batch_numbers is not None:
        rank = task.rank_info.rank
        numbers = task.batch_numbers[rank], task.pass_numbers[rank]
        given = Cues(task.folder, watcher.accelerator, *numbers)
    passes = Passes(watcher, given)
    tracer = Tracer(watcher, passes)
    tracer.start = 0

    def end_if_done() -> None:
        if len(tracer.updates) == task.updates:
            _end(watcher, tasks.ScriptTraced(trace=tracer.trace()))

    with _listening(watcher, passes, tracer, _Ending(end_if_done)):
        yield from _steps(watcher)
    updates = text.count(len(tracer.updates), "update")
    return tasks.ScriptTraced(why_none=f"it ended after {updates}, where the first run went on")


class _WaitingForSave(ScriptListener):
    def __init__(
        self, task: tasks.TraceScriptsSave, watcher: Watcher, passes: Passes, tracer: Tracer
    ) -> None:
        self.saves = Saves(watcher, task.ignored_sites)
        self._task = task
        self._watcher = watcher
        self._passes = passes
        self._tracer = tracer
        self._began = time.monotonic()
        self._saved = tasks.ScriptTraced()

    def before_update(self, optimizer: Optimizer) -> None:
        if self._tracer.start is not None:
            return
        watcher, task = self._watcher, self._task
        if not watcher.steps:
            self._began = time.monotonic()
        seconds = time.monotonic() - self._began
        is_late = watcher.steps >= task.most_steps or seconds > task.most_seconds
        state = watcher.group.largest(_HAS_SAVED if self.saves.sites else is_late * _GIVE_UP)
        if state == _GIVE_UP:
            why = (
                f"it never saved a checkpoint in {text.count(watcher.steps, 'step')} and "
                f"{text.duration(seconds)}. Have it save sooner, or wait longer with --steps"
            )
            _end(watcher, tasks.ScriptTraced(why_none=why))
        if state == _HAS_SAVED:
            self._have_files_copied()
            self._tracer.start = self._passes.updates

    def end_if_done(self) -> None:
        counts = self._tracer.counts
        fewest = min(counts.get(update.number, 0) for update in self._watcher.updates.values())
        if fewest >= COMPARED_UPDATES or len(self._tracer.updates) >= _MOST_UPDATES:
            _end(self._watcher, self.report())

    def report(self) -> tasks.ScriptTraced:
        trace = self._tracer.trace()
        trained = self._passes.trained_since(self._tracer.start or 0)
        draws, sites = [one.draws for one in trained], trained[0].sites if trained else {}
        cues.write(
            self._task.folder, self._task.rank_info.rank, self._passes.batches(), draws, sites
        )
        return self._saved.model_copy(update={"trace": trace})

    def _have_files_copied(self) -> None:
        """By the leader, while all ranks wait."""
        watcher, folder = self._watcher, self._task.folder
        self._saved = tasks.ScriptTraced(
            steps_before=watcher.steps,
            sites=frozenset(self.saves.sites),
            is_by_a_thread=self.saves.is_by_a_thread,
        )
        self.saves.finish()
        watcher.group.barrier()
        if watcher.group.rank == 0:
            (folder / tasks.SAVED_FLAG).touch()
            # A listing, as NFS remembers for a while that a name did not exist.
            while folder / tasks.COPIED_FLAG not in folder.iterdir():
                watcher.heartbeat.tick()
                time.sleep(_POLL_SECONDS)
        watcher.group.barrier()


class _Ending(ScriptListener):
    def __init__(self, end_if_done: Callable[[], None]) -> None:
        self._end_if_done = end_if_done

    def after_update(self, optimizer: Optimizer) -> None:
        self._end_if_done()


@contextmanager
def _listening(watcher: Watcher, passes: Passes, *first: ScriptListener) -> Iterator[None]:
    with (
        disk.ticking_while_bytes_move(watcher.heartbeat),
        watcher.listening(*first),
        passes.following(),
    ):
        yield


def _steps(watcher: Watcher) -> Generator[None, None, None]:
    """Until a listener ends the rank, or the script ends."""
    with suppress(ScriptEnded):
        yield
        watcher.heartbeat.enter(Stage.WARMING_UP)
        watcher.heartbeat.finish_step()
        while True:
            yield


def _end(watcher: Watcher, report: tasks.ScriptTraced) -> None:
    watcher.group.barrier()
    watcher.end(report)
