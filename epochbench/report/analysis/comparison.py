"""`epochbench compare`: judges each case of a new run against an old one."""

from dataclasses import dataclass, field
from typing import Literal

from epochbench.report.analysis import scaling
from epochbench.results import fingerprint, inputs
from epochbench.results.case_record import CaseRecord
from epochbench.results.speedup import sample_ratio
from epochbench.results.spread import MOST_REPEATS, Spread, ratio_interval, repeats_to_show
from epochbench.results.storage.saved import SavedRun

USUAL_THRESHOLD = 0.12
_SLOWEST_SHARE = 0.2
_LOSS_SLACK = 0.01
_MEMORY_SLACK_BYTES = 16 * 2**20  # a CPU rank's resident memory moves by a few MiB
_REPEATS_THAT_SHOW_NOISE = 5

# Why a case does not pass. unsettled: it may well be slower. missing: the new run lacks it.
Failure = Literal["regressed", "broken", "unsettled", "missing"]


@dataclass(frozen=True, kw_only=True)
class Thresholds:
    """As shares of the old value."""

    time: float
    loss: float
    memory: float


@dataclass(frozen=True)
class Judgement:
    id: str
    verdict: str
    old: CaseRecord | None = None
    new: CaseRecord | None = None
    ratio: float | None = None
    interval: tuple[float, float] | None = None
    remarks: list[str] = field(default_factory=list)
    failure: Failure | None = None


def compare(old: SavedRun, new: SavedRun, thresholds: Thresholds) -> list[Judgement]:
    before = {record.id: record for record in old.records}
    after = {record.id: record for record in new.records}
    return [_judge(name, before.get(name), after.get(name), thresholds) for name in before | after]


def changes(old: SavedRun, new: SavedRun) -> list[str]:
    """The changes in the software versions that both runs have recorded."""
    return [
        f"{name} went from {version} to {new.versions[name]}"
        for name, version in old.versions.items()
        if new.versions.get(name, version) != version
    ]


def time_ratio(old: CaseRecord, new: CaseRecord) -> tuple[float, tuple[float, float] | None]:
    """New over old time per sample, as two largest batches may make epochs of unequal length."""
    before = _spread(old)
    after = _spread(new)
    samples = sample_ratio(old, new)
    return samples * after.mean / before.mean, ratio_interval(after, before, samples)


def time_verdict(ratio: float, interval: tuple[float, float] | None, threshold: float) -> str:
    """A change must pass the threshold, and its interval must exclude no change."""
    if interval is None:
        return "inconclusive"
    low, high = interval
    limit = 1 + threshold
    if ratio > limit and low > 1:
        return "slower"
    if ratio < 1 / limit and high < 1:
        return "faster"
    return "same" if 1 / limit <= low and high <= limit else "inconclusive"


def _judge(
    name: str, old: CaseRecord | None, new: CaseRecord | None, thresholds: Thresholds
) -> Judgement:
    if new is not None and _is_broken(old, new):
        verdict = "stopped working" if old and old.rounds else new.status
        remark = f"{new.status}: {new.reason}"
        return Judgement(name, verdict, old, new, remarks=[remark], failure="broken")
    if old is None:
        return Judgement(name, "not compared", old, new, remarks=["only in the new run"])
    if new is None or new.status == "skipped":
        remark = f"skipped in the new run: {new.reason}" if new else "only in the old run"
        if old.status == "skipped":
            return Judgement(name, "not compared", old, new, remarks=[remark])
        return Judgement(name, "missing", old, new, remarks=[remark], failure="missing")
    if not old.rounds:
        remark = f"the old run has no time ({old.status})"
        return Judgement(name, "not compared", old, new, remarks=[remark])
    obstacle = _obstacle(old, new)
    if obstacle:
        return Judgement(name, "not compared", old, new, remarks=[obstacle], failure="missing")
    return _judge_figures(name, old, new, thresholds)


def _is_broken(old: CaseRecord | None, new: CaseRecord) -> bool:
    """Too little memory in both runs is a result: a large model's baseline never fits."""
    never_fitted = old is not None and old.status == new.status == "oom"
    return not (new.rounds or new.status == "skipped" or never_fitted)


def _judge_figures(
    name: str, old: CaseRecord, new: CaseRecord, thresholds: Thresholds
) -> Judgement:
    ratio, interval = time_ratio(old, new)
    verdict = time_verdict(ratio, interval, thresholds.time)
    regressions = _regressions(old, new, thresholds)
    remarks = list(regressions)
    if old.batch != new.batch and not regressions:
        remarks.append(f"the largest batch went from {old.batch} to {new.batch}")
    if _winner(old) != _winner(new):
        remarks.append(f"auto chose {_winner(new)}. In the old run it chose {_winner(old)}")
    if new.caveat and not old.caveat and old.verification in ("verified", "baseline"):
        regressions.append("REGRESSION: it passed the checks in the old run, and not in the new")
        remarks.append(regressions[-1])
    remarks += [*inputs.differences(old.inputs, new.inputs), *_doubts(old, new)]

    failure: Failure | None = None
    if verdict == "slower" or regressions:
        failure = "regressed"
    elif verdict == "inconclusive" and ratio > 1 + thresholds.time:
        failure = "unsettled"
        remarks.append(f"it may well be slower: {_how_to_settle(old, new, ratio)}")
    return Judgement(name, verdict, old, new, ratio, interval, remarks, failure)


def _winner(record: CaseRecord) -> str | None:
    return record.search.winner.name if record.search and record.search.winner else None


def _doubts(old: CaseRecord, new: CaseRecord) -> list[str]:
    caveats = {"old": old.caveat, "new": new.caveat}
    doubts = [f"the {run} run is {caveat}" for run, caveat in caveats.items() if caveat]
    if new.status == "failed":
        doubts.append(f"it failed in the new run: {new.reason}")
    if min(len(old.times), len(new.times)) < 2:
        doubts.append("one time gives no interval: use --repeats")
    elif min(old.repeats, new.repeats) < 2:
        doubts.append("the noise was estimated from epochs, and is too small: use --repeats")
    elif old.repeats != new.repeats:
        doubts.append("the runs differ in --repeats, which favours the one with more")
    if old.disturbed or new.disturbed:
        doubts.append("other load disturbed a run: repeat it on a quiet machine")
    return doubts


def _how_to_settle(old: CaseRecord, new: CaseRecord, ratio: float) -> str:
    if max(len(old.times), len(new.times)) < 2:
        return f"make both runs again with --repeats {_REPEATS_THAT_SHOW_NOISE}, to see their noise"
    kept = repeats_to_show(ratio, old.times, new.times)
    if kept is None:
        return f"{MOST_REPEATS:,} repeats would not settle it. Make both runs on a quieter machine"
    with_slowest = kept + int(kept * _SLOWEST_SHARE / (1 - _SLOWEST_SHARE))
    repeats = max(with_slowest, min(old.repeats, new.repeats) + 1)
    return f"about {repeats} repeats would settle it. Make both runs again with --repeats {repeats}"


def _spread(record: CaseRecord) -> Spread:
    """Other load on a machine only ever adds time, so the slowest repeats are left out."""
    slowest = int(record.repeats * _SLOWEST_SHARE)
    return Spread.of(record.times, without_slowest=slowest)


def _obstacle(old: CaseRecord, new: CaseRecord) -> str | None:
    if old.hardware != new.hardware:
        return f"different hardware: {old.hardware} against {new.hardware}"
    if old.work != new.work or fingerprint.differences(old.fingerprint, new.fingerprint):
        return f"different work: {scaling.differences(old, new)}"
    if inputs.other_data(old.inputs, new.inputs):
        return f"different work: {'; '.join(inputs.differences(old.inputs, new.inputs))}"
    return None


def _regressions(old: CaseRecord, new: CaseRecord, thresholds: Thresholds) -> list[str]:
    """The regressions in anything but time."""
    if old.batch and new.batch and old.batch != new.batch:  # loss and memory move with the batch
        if new.batch * (1 + thresholds.memory) < old.batch:
            return [f"REGRESSION: the largest batch fell from {old.batch} to {new.batch}"]
        return []
    # What a GPU reserves moves with the timing of its streams. What its tensors hold does not.
    old_peak = old.peak_allocated_bytes or old.peak_memory_bytes
    new_peak = new.peak_allocated_bytes or new.peak_memory_bytes
    if _winner(old) != _winner(new):  # a search spends memory on speed
        new_peak = None
    return [
        *_growth("final loss", old.final_loss, new.final_loss, thresholds.loss, _LOSS_SLACK),
        *_growth(
            "peak memory in bytes", old_peak, new_peak, thresholds.memory, _MEMORY_SLACK_BYTES
        ),
    ]


def _growth(
    what: str, old: float | None, new: float | None, share: float, slack: float
) -> list[str]:
    if old is None or new is None or new - old <= max(share * abs(old), slack):
        return []
    return [f"REGRESSION: {what} rose from {old:.4g} to {new:.4g}"]
