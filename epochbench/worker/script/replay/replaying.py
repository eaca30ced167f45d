"""The replay of a script at 1x1, from its start to its findings."""

from collections.abc import Generator

from epochbench import tasks
from epochbench.launch.heartbeat import Stage
from epochbench.results.findings import Finding, Findings
from epochbench.worker.script.checks.weights import Start
from epochbench.worker.script.discovery import Discovery
from epochbench.worker.script.gradients import GradientReader
from epochbench.worker.script.replay import recording, start, trials
from epochbench.worker.script.replay.evidence import Evidence
from epochbench.worker.script.replay.feed import Feed, deal_out
from epochbench.worker.script.replay.judging import Judge, cannot_replay
from epochbench.worker.script.replay.replayer import Replayer
from epochbench.worker.script.replay.updates import UpdateReplay
from epochbench.worker.script.tape import Player
from epochbench.worker.script.watcher import Watcher

# As a share of a gradient's norm. Even in fp32, a script may reduce its gradients in bf16.
_TOLERANCE, _TOLERANCE_IN_16_BITS = 0.02, 0.06


def plan(task: tasks.ReplayScript, watcher: Watcher) -> Generator[None, None, tasks.Replayed]:
    """Each `yield` lets the script run to the end of its next step, or raises what it raised."""
    folder = task.recording.resolve()  # the script may remove the link that leads there
    recordings = recording.load(folder)
    obstacle = next(filter(None, (each.obstacle for each in recordings)), None)
    if obstacle:
        watcher.end(tasks.Replayed(findings=Findings(found=[cannot_replay(obstacle)])))
    deal_out(recordings)
    if task.is_sliced:  # its batches say nothing of which samples a rank took
        recordings[0].batches_per_step = 0
    player = Player(folder, watcher.accelerator.device)
    chosen = trials.choose(recordings, has_same_batch=task.has_same_batch)
    discovery = Discovery(watcher)
    own_start = Start(watcher)
    checkpoints = start.Checkpoints()
    feed = Feed(watcher, recordings, chosen, player)
    replayer = Replayer(watcher, recordings, chosen, player, feed)
    updates = UpdateReplay(watcher, recordings[0].updates, player)

    def judge_gradients(interruption: str | None = None) -> Findings:
        is_coarse = {task.precision, discovery.precision} & {"bf16", "fp16"}
        evidence = Evidence(
            recordings,
            player,
            replayer.outcomes,
            has_same_batch=task.has_same_batch,
            tolerance=_TOLERANCE_IN_16_BITS if is_coarse else _TOLERANCE,
        )
        judge = Judge(evidence, is_under_trainer=discovery.engine.startswith("transformers"))
        return judge.findings(interruption)

    # A script with no seed then makes the data and the constants that rank 0 made.
    player.get(recordings[0].first_draws).restore(watcher.accelerator)
    interruption = None
    try:
        with watcher.listening(own_start, feed, updates, replayer):
            with checkpoints.watching(), discovery.first_step():
                yield
            watcher.heartbeat.enter(Stage.WARMING_UP)
            watcher.heartbeat.finish_step()
            yield
        with GradientReader(watcher).steps(), watcher.listening(feed, updates, replayer):
            yield from _through(len(chosen.first), replayer)
            is_clipping_known = all(outcome.clipped_alike for outcome in replayer.outcomes)
            if judge_gradients().found or not (is_clipping_known or task.has_same_batch):
                yield from _through(len(chosen.first) + len(chosen.in_doubt), replayer)
    except Exception as error:  # a script need not take a batch of another size
        first_line = str(error).strip().partition("\n")[0]
        interruption = f"at step {watcher.steps + 1} it raised {type(error).__name__}: {first_line}"
    replayer.close()

    recorded_start = {name: player.get(tree) for name, tree in recordings[0].start.items()}
    findings = Findings()
    if own_start.excerpts and own_start.digest == task.baseline_start:  # else it is random
        findings.checks.append("start")
        weights, own = watcher.names.weights, own_start.excerpts
        loaded = {name for name in own if checkpoints.gave(weights[name], own[name])}
        has_one_seed = len({each.seed for each in recordings}) == 1
        findings.add(start.judge(recorded_start, own, loaded=loaded, has_one_seed=has_one_seed))
    findings.include(judge_gradients(interruption))
    if updates.compared:
        findings.checks.append("updates")
        # An optimizer may keep its first weights, or take a norm over all of them.
        is_certain = updates.is_whole and not start.differing(recorded_start, own_start.excerpts)
        findings.add(updates.fault if is_certain else _as_doubt(updates.fault))
    return tasks.Replayed(findings=findings)


def _through(count: int, replayer: Replayer) -> Generator[None, None, None]:
    """Until so many trials have ended."""
    while replayer.round < trials.FIRST + count:
        yield


def _as_doubt(fault: Finding | None) -> Finding | None:
    if fault is None:
        return None
    changes = {"verdict": "not verified", "template": fault.template.removesuffix(".")}
    return fault.model_copy(update=changes)
