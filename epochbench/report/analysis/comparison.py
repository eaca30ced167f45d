"""`epochbench compare`: judges each case of a new run against an old one."""

from dataclasses import dataclass, field

from epochbench.report.analysis import scaling
from epochbench.results import fingerprint
from epochbench.results.case_record import CaseRecord
from epochbench.results.spread import Spread, ratio_interval
from epochbench.results.storage.saved import SavedRun

USUAL_THRESHOLD = 0.12
_SLOWEST_SHARE = 0.2
_LOSS_SLACK = 0.01
_MEMORY_SLACK_BYTES = 16 * 2**20  # a CPU rank's resident memory moves by a few MiB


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
    is_regression: bool = False


def compare(old: SavedRun, new: SavedRun, thresholds: Thresholds) -> list[Judgement]:
    before, after = ({record.id: record for record in run.records} for run in (old, new))
    return [_judge(name, before.get(name), after.get(name), thresholds) for name in before | after]


def changes(old: SavedRun, new: SavedRun) -> list[str]:
    """In the software that both runs have recorded."""
    pairs = ((name, was, new.versions.get(name, was)) for name, was in old.versions.items())
    return [f"{name} went from {was} to {now}" for name, was, now in pairs if was != now]


def time_ratio(old: CaseRecord, new: CaseRecord) -> tuple[float, tuple[float, float] | None]:
    """For each sample, as two largest batches may fill epochs of different lengths."""
    before, after, samples = _spread(old), _spread(new), scaling.sample_ratio(old, new)
    return samples * after.mean / before.mean, ratio_interval(after, before, samples)


def time_verdict(ratio: float, interval: tuple[float, float] | None, threshold: float) -> str:
    """A change must pass the threshold, and its interval must exclude no change."""
    if interval is None:
        return "inconclusive"
    (low, high), limit = interval, 1 + threshold
    if ratio > limit and low > 1:
        return "slower"
    if ratio < 1 / limit and high < 1:
        return "faster"
    return "same" if 1 / limit <= low and high <= limit else "inconclusive"


def _judge(
    name: str, old: CaseRecord | None, new: CaseRecord | None, thresholds: Thresholds
) -> Judgement:
    if old is None or new is None:
        where = "new" if old is None else "old"
        return Judgement(name, "not compared", old, new, remarks=[f"only in the {where} run"])
    if old.rounds and not new.rounds:
        remark = f"{new.status}: {new.reason}"
        return Judgement(name, "stopped working", old, new, remarks=[remark], is_regression=True)
    if obstacle := _obstacle(old, new):
        return Judgement(name, "not compared", old, new, remarks=[obstacle])

    ratio, interval = time_ratio(old, new)
    verdict = time_verdict(ratio, interval, thresholds.time)
    remarks = _regressions(old, new, thresholds)
    is_regression = verdict == "slower" or bool(remarks)
    if old.batch != new.batch and not remarks:
        remarks.append(f"the largest batch went from {old.batch} to {new.batch}")
    caveats = {"old": old.caveat, "new": new.caveat}
    remarks += [f"the {run} run is {caveat}" for run, caveat in caveats.items() if caveat]
    if interval is None:
        remarks.append("one time gives no interval: use --repeats")
    elif min(old.repeats, new.repeats) < 2:
        remarks.append("the noise was estimated from epochs, and is too small: use --repeats")
    elif old.repeats != new.repeats:
        remarks.append("the runs differ in --repeats, which favours the one with more")
    if old.disturbed or new.disturbed:
        remarks.append("other load disturbed a run: repeat it on a quiet machine")
    return Judgement(name, verdict, old, new, ratio, interval, remarks, is_regression)


def _spread(record: CaseRecord) -> Spread:
    """Other load on a machine only ever adds time, so the slowest repeats are left out."""
    slowest = int(record.repeats * _SLOWEST_SHARE)
    return Spread.of(record.times, without_slowest=slowest)


def _obstacle(old: CaseRecord, new: CaseRecord) -> str | None:
    if not old.rounds:
        return f"the old run has no time ({old.status})"
    if old.hardware != new.hardware:
        return f"different hardware: {old.hardware} against {new.hardware}"
    if old.work != new.work or fingerprint.differences(old.fingerprint, new.fingerprint):
        return f"different work: {scaling.differences(old, new)}"
    return None


def _regressions(old: CaseRecord, new: CaseRecord, thresholds: Thresholds) -> list[str]:
    """Other than in time."""
    if old.batch and new.batch and old.batch != new.batch:  # its loss and memory go with it
        has_fallen = new.batch * (1 + thresholds.memory) < old.batch
        return [f"REGRESSION: the largest batch fell from {old.batch} to {new.batch}"] * has_fallen
    found = _growth("final loss", old.final_loss, new.final_loss, thresholds.loss, _LOSS_SLACK)
    # What a GPU reserves moves with the timing of its streams. What its tensors hold does not.
    was, now = (record.peak_allocated_bytes or record.peak_memory_bytes for record in (old, new))
    return found + _growth("peak memory in bytes", was, now, thresholds.memory, _MEMORY_SLACK_BYTES)


def _growth(
    what: str, old: float | None, new: float | None, share: float, slack: float
) -> list[str]:
    if old is None or new is None or new - old <= max(share * abs(old), slack):
        return []
    return [f"REGRESSION: {what} rose from {old:.4g} to {new:.4g}"]
