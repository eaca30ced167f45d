"""The timed run of a script: a warm-up with the checks, the timed steps, and the checks again."""

from collections.abc import Generator, Iterator

from epochbench import tasks
from epochbench.launch.heartbeat import Stage
from epochbench.plan.case import CHECKED_STEPS, WARM_UP_STEPS
from epochbench.results.findings import Findings, prefix
from epochbench.results.result import RankReport
from epochbench.results.script import Observation, Reads
from epochbench.worker import checks
from epochbench.worker.meters import Meters
from epochbench.worker.script.access.reads import ReadLog
from epochbench.worker.script.checks import weights
from epochbench.worker.script.checks.overlap import Overlap
from epochbench.worker.script.checks.remarks import Shuffling, Waits
from epochbench.worker.script.counting import Counter
from epochbench.worker.script.discovery import Discovery
from epochbench.worker.script.gradients import GradientReader
from epochbench.worker.script.pauses import Pauses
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
    start = weights.StartingWeights(watcher)
    overlap = Overlap()
    shuffling = Shuffling()
    waits = Waits(watcher)
    stopwatch = Stopwatch(watcher)
    pauses = Pauses(stopwatch)

    with watcher.listening(counter):
        with meters.memory.first_steps(), watcher.listening(start):
            # cuDNN tries its algorithms out in any free memory.
            with meters.memory.uncounted(), discovery.first_step():
                yield
            heartbeat.enter(Stage.WARMING_UP)
            heartbeat.finish_step()
            yield
        reader = GradientReader(watcher)
        all_checks = checks.for_source(watcher)
        with meters.memory.uncounted(), reader.steps(), watcher.listening(overlap, *all_checks):
            yield from _steps(CHECKED_STEPS)
        yield from _steps(WARM_UP_STEPS - watcher.steps)
        loader = counter.loader.source() if counter.loader else None
        meters.end_startup(getattr(loader, "num_workers", 0))

        with stopwatch.running(meters.begin_epoch(1, timed_steps)), watcher.listening(pauses):
            yield from _steps(timed_steps)
        meters.end_epochs()

        with reader.steps(), watcher.listening(overlap, *all_checks), waits.steps():
            yield from _steps(CHECKED_STEPS)

    timed = slice(WARM_UP_STEPS, WARM_UP_STEPS + timed_steps)
    samples, tokens, is_sliced = counter.totals(timed)
    epoch = pauses.take_out(stopwatch.read(counter.losses(timed), tokens), group)

    findings = Findings(checks=["counters"])
    is_readable = watcher.why_unreadable() is None
    if group.size > 1 and is_readable:
        findings.checks.append("data")
        findings.add(start.fault)
        findings.add(overlap.fault(group, counter.loader, is_sliced=is_sliced))
    checks.judge(all_checks, findings)

    observation = Observation(
        engine=discovery.engine,
        samples=int(samples.sum()),
        global_batch=int(samples.median()),
        precision=discovery.precision,
        precision_line=prefix(discovery.precision_line),
        data_line=prefix(counter.loader.line if counter.loader else None),
        evaluation_seconds=epoch.evaluation_seconds,
        checkpoint_seconds=epoch.checkpoint_seconds,
        scales=tuple(reader.scales),
        fingerprint=weights.fingerprint_of(watcher) if is_readable else None,
    )
    reads = read_log.finish()
    remarks = *shuffling.remarks(counter.loader), *waits.remarks(), *_remarks(reader, reads)
    return meters.report(
        [epoch.steps],
        findings,
        starting_loss=float(counter.losses(slice(1))),
        closing_loss=float(counter.losses(slice(-2, -1))),
        remarks=remarks,
        reads=reads,
        script=observation,
    )


def _remarks(reader: GradientReader, reads: Reads) -> Iterator[str]:
    if reader.reduced_early:
        yield (
            f"{prefix(reader.reduced_early[0])}gradients are all-reduced after every part of a "
            "step. Put all parts but the last under model.no_sync()"
        )
    if reads.problem:
        yield (
            f"only the files that Python opened are known as its inputs ({reads.problem}). Raise "
            "the limits under fs.inotify"
        )


def _steps(count: int) -> Iterator[None]:
    return iter([None] * count)
