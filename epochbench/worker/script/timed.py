"""The timed run of a script: a warm-up with the checks, the timed steps, and the checks again."""

from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, nullcontext
from statistics import median_high

import torch

from epochbench import tasks
from epochbench.launch.heartbeat import Stage
from epochbench.plan.case import CHECKED_STEPS, WARM_UP_STEPS
from epochbench.results.findings import prefix
from epochbench.results.result import RankReport
from epochbench.results.script import Observation, Reads
from epochbench.worker.meters import Meters
from epochbench.worker.script.access.reads import ReadLog
from epochbench.worker.script.checks.suite import Checks, NoChecks
from epochbench.worker.script.counting import Counter
from epochbench.worker.script.discovery import Discovery
from epochbench.worker.script.flops import FlopCounter
from epochbench.worker.script.pauses import Pauses
from epochbench.worker.script.replay.recorder import Recorder
from epochbench.worker.script.watcher import Watcher
from epochbench.worker.stopwatch import Stopwatch


def plan(
    task: tasks.TimeScript, watcher: Watcher, read_log: ReadLog
) -> Generator[None, None, RankReport]:
    """Each `yield` lets the script run to the end of its next step."""
    group, heartbeat = watcher.group, watcher.heartbeat
    timed_steps = task.case.steps
    meters = Meters(task, watcher.accelerator, group, heartbeat)
    counter = Counter(watcher)
    discovery = Discovery(watcher)
    checks = Checks(watcher) if task.checks else NoChecks()
    recording: AbstractContextManager[None] = nullcontext()
    if task.recording and isinstance(checks, Checks):
        recording = Recorder(watcher, task.recording, checks.start).steps()
    flops = FlopCounter(watcher)
    stopwatch = Stopwatch(watcher)
    pauses = Pauses(stopwatch)

    with watcher.listening(counter), checks.throughout():
        with recording:
            with meters.memory.first_steps(), checks.first_steps():
                # cuDNN tries its algorithms out in any free memory.
                with meters.memory.uncounted(), discovery.first_step():
                    yield
                heartbeat.enter(Stage.WARMING_UP)
                heartbeat.finish_step()
                yield
            with meters.memory.uncounted(), checks.reading_gradients():
                with checks.checked_steps():
                    yield from _steps(CHECKED_STEPS)
                yield from _steps(WARM_UP_STEPS - watcher.steps)
        loader = watcher.loaders.main
        meters.end_startup(watcher, loader.parts.num_workers if loader else 0)

        with stopwatch.running(meters.begin_epoch(1, timed_steps)), watcher.listening(pauses):
            yield from _steps(timed_steps)
        meters.end_epochs()

        with checks.reading_gradients(), checks.checked_steps(are_last=True):
            with meters.splitter.untimed_steps():
                yield from _steps(CHECKED_STEPS - 1)
            with flops.step() if task.counts_flops else nullcontext():
                yield

    reads = read_log.finish()  # before the checks read more of the data
    timed = slice(WARM_UP_STEPS, WARM_UP_STEPS + timed_steps)
    last = slice(-2, -1)
    samples, tokens, trained_share = counter.totals(
        timed, ranks_load_alike=checks.ranks_load_alike(), has_one_input=checks.has_one_input()
    )
    judgement = checks.judge(trained_share)
    tokens = tokens and round(tokens * judgement.useful_share)
    epoch = pauses.take_out(stopwatch.read(counter.losses(timed), tokens), group)
    meters.splitter.paused_steps = epoch.paused_steps
    all_flops = float(group.sum(torch.tensor([flops.total], dtype=torch.float64)))
    global_batch = median_high(samples.tolist()) or max(1, int(samples.float().mean()))

    loader = watcher.loaders.main
    observation = Observation(
        engine=discovery.engine,
        samples=round(int(samples.sum()) * judgement.useful_share),
        global_batch=global_batch,
        precision=discovery.precision,
        precision_line=prefix(discovery.precision_line),
        data_line=prefix(loader.line if loader else None),
        evaluation_seconds=epoch.evaluation_seconds,
        checkpoint_seconds=epoch.checkpoint_seconds,
        is_stream=bool(loader and loader.is_stream),
        is_sliced=trained_share < 1,
        flops_per_sample=all_flops / global_batch / counter.fullness(last, timed) or None,
        **judgement.observed,
    )
    return meters.report(
        [epoch.steps],
        judgement.findings,
        starting_loss=float(counter.losses(slice(1))),
        closing_loss=float(counter.losses(last)),
        remarks=(*judgement.remarks, *_remarks_on_reads(reads)),
        reads=reads,
        script=observation,
    )


def _remarks_on_reads(reads: Reads) -> Iterator[str]:
    if reads.problem:
        yield (
            f"only the files that Python opened are known as its inputs ({reads.problem}). Raise "
            "the limits under fs.inotify"
        )


def _steps(count: int) -> Iterator[None]:
    return iter([None] * count)
