"""The timed run of a script: a warm-up with the audit, the timed steps, and the audit again."""

import sys
from collections.abc import Generator, Iterator

from epochbench import tasks
from epochbench.launch.heartbeat import Stage
from epochbench.plan.case import SCRIPT_CLOSING_STEPS, WARM_UP_STEPS
from epochbench.results.result import RankReport
from epochbench.results.script import Observation
from epochbench.worker.script.access.reads import ReadLog
from epochbench.worker.script.checks import weights
from epochbench.worker.script.checks.audit import Audit
from epochbench.worker.script.checks.overlap import Overlap
from epochbench.worker.script.checks.remarks import Shuffling, Waits
from epochbench.worker.script.counting import Counter
from epochbench.worker.script.discovery import Discovery
from epochbench.worker.script.stopwatch import Stopwatch
from epochbench.worker.script.watcher import Watcher
from epochbench.worker.telemetry import tensorboard
from epochbench.worker.telemetry.cores import OtherLoad
from epochbench.worker.telemetry.sensors import Sensors
from epochbench.worker.verify.findings import NONE_FINITE, Findings

_AUDITED_STEPS = 2


def plan(
    task: tasks.Train, watcher: Watcher, read_log: ReadLog
) -> Generator[None, None, RankReport]:
    case, info, group, heartbeat = task.case, task.rank_info, watcher.group, watcher.heartbeat
    memory, count = watcher.accelerator.memory_meter(), case.steps or 0
    counter, discovery, start = Counter(watcher), Discovery(watcher), weights.Start(watcher)
    overlap, shuffling, waits = Overlap(), Shuffling(), Waits(watcher)
    stopwatch, rates = Stopwatch(watcher), []
    with watcher.heard_by(counter):
        with memory.first_steps(), watcher.heard_by(start):
            with memory.uncounted(), discovery.first_step():  # cuDNN may tune in all that is free
                yield
            heartbeat.enter(Stage.WARMING_UP)
            heartbeat.finish_step()
            yield
        audit = Audit(watcher, names := weights.Names(watcher))
        with memory.uncounted(), audit.steps(), watcher.heard_by(overlap):
            yield from _steps(_AUDITED_STEPS)
        yield from _steps(WARM_UP_STEPS - watcher.steps)
        startup_seconds = heartbeat.age_seconds

        sensors = Sensors(info.gpu_uuids, cpu_packages=info.local_rank == 0)
        workers = getattr(counter.loader and counter.loader.source(), "num_workers", 0)
        load = OtherLoad(info.cores, info.threads + workers)
        optimizer = next(iter(watcher.updates.values())).optimizer
        heartbeat.enter(Stage.TRAINING, epoch=1, steps=count)
        with load.window(), sensors.window(), stopwatch.running():
            for _ in range(count):
                yield
                stopwatch.end_step()
                rates.append(optimizer.param_groups[0].get("lr") or 0)

        heartbeat.enter(Stage.FINISHING)
        readings = memory.readings()
        with audit.steps(), watcher.heard_by(overlap), waits.steps():
            yield from _steps(SCRIPT_CLOSING_STEPS)

    timed = slice(WARM_UP_STEPS, WARM_UP_STEPS + count)
    samples, tokens, is_sliced = counter.totals(timed)
    steps, pauses = stopwatch.read(list(map(float, rates)), counter.losses(timed), tokens)
    findings = Findings(approximate=False, checks=["counters"])
    audit.doubt = group.first(audit.doubt)
    findings.not_verified(audit.doubt)
    if info.ranks > 1 and not audit.doubt:
        findings.checks += ["data", "replicas"]
        findings.wrong(start.fault)
        findings.wrong(overlap.fault(group, counter.loader, is_sliced=is_sliced))
    observation = Observation(
        engine=discovery.engine,
        samples=int(samples.sum()),
        global_batch=int(samples.median()),
        precision=discovery.precision,
        precision_line=discovery.precision_line,
        data_line=counter.loader.line if counter.loader else "",
        evaluation_seconds=float(pauses[0]),
        checkpoint_seconds=float(pauses[1]),
        scales=tuple(audit.scales),
        audit_fault=audit.fault,
        drift=None if audit.doubt else weights.drift(watcher, names),
        fingerprint=None if audit.doubt else weights.fingerprint_of(watcher),
    )
    if audit.differences:
        findings.checks.append("gradient audit")
        findings.measured(max(audit.differences))
    else:
        findings.not_verified(NONE_FINITE)
    remarks = [*shuffling.remarks(counter.loader), *waits.remarks()]
    if audit.reduces_each_part is not None:
        remarks.append(
            f"{audit.reduces_each_part}gradients are all-reduced after every part of a step. Put "
            "all parts but the last under model.no_sync()"
        )
    reads = read_log.finish()
    if reads.problem:
        remarks.append(
            f"only the files that Python opened are known as its inputs ({reads.problem}). Raise "
            "the limits under fs.inotify"
        )
    return RankReport(
        startup_seconds=startup_seconds,
        starting_loss=float(counter.losses(slice(1))),
        closing_loss=float(counter.losses(slice(-2, -1))),
        epochs=(steps.summary(),),
        readings={**readings},
        remarks=tuple(remarks),
        cpu_seconds=steps.cpu_seconds,
        other_load=load.share(),
        sensors=sensors.summaries(),
        board_error=tensorboard.write_epochs(task.board, case, [steps], group),
        reads=reads,
        modules=tuple(name for name in sys.modules if "." not in name and not info.rank),
        verification=findings.verification(),
        script=observation,
    )


def _steps(count: int) -> Iterator[None]:
    return iter([None] * count)
