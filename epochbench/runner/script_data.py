"""An epoch of a script must have the distinct samples that it has at 1x1."""

from itertools import takewhile

from epochbench.results.findings import Finding
from epochbench.results.script import Coverage, Observation

_CHANCE = 0.8  # two runs that sample with replacement draw at least this share of each other's
_BY_CHANCE = 0.05  # of a run's first samples may repeat, if it draws with replacement
_ENOUGH_STEPS = 4
_CYCLES = 4  # a stream that has given each sample so often has no others
_FEW = 0.01  # of an epoch: a stream's last records, or duplicates in the data


def judge(run: Observation, baseline: Observation, ranks: int) -> Finding | None:
    return _judge_epoch(run, baseline, ranks) or _judge_first_steps(run, baseline, ranks)


def _judge_first_steps(run: Observation, baseline: Observation, ranks: int) -> Finding | None:
    """For as long as 1x1 gets only new samples, so must the ranks."""
    fresh = list(takewhile(lambda step: step.new == step.read, baseline.first_steps))
    rows = sum(step.read for step in fresh)
    read = new = 0
    for step in run.first_steps:
        if read + step.read > rows:
            break
        read, new = read + step.read, new + step.new
    if len(fresh) < _ENOUGH_STEPS or not read:
        return None
    # The last batch of an epoch may be dropped or padded.
    if read - new <= run.first_steps[0].read + ranks + _BY_CHANCE * read:
        return None
    return Finding.wrong(
        "samples repeat",
        "{line}of the first {read:,} samples that the ranks train on, only {new:,} differ. At 1x1 "
        "all do. Give the ranks shards that do not overlap, and have each read all of its own.",
        line=run.data_line,
        read=read,
        new=new,
    )


def _judge_epoch(run: Observation, baseline: Observation, ranks: int) -> Finding | None:
    pairs = ((own, usual) for own in run.coverage for usual in baseline.coverage)
    own, usual = next(((a, b) for a, b in pairs if a.by == b.by), (None, None))
    if own is None or usual is None:
        return None
    # The last batches may be dropped or padded, and a stream's in each worker.
    slack = run.global_batch + ranks + _FEW * usual.distinct
    has_replacement = usual.distinct < (1 - _FEW) * usual.read
    has_no_others = own.is_whole or own.read >= _CYCLES * own.distinct
    missing = usual.distinct - own.distinct if has_no_others else 0
    is_short = own.distinct < _CHANCE * usual.distinct if has_replacement else True
    repeats = not has_replacement and own.read - own.distinct > min(slack, own.read / 4)
    if repeats and own.by == "content" and not (own.is_whole and usual.is_whole):
        repeats = own.read - own.distinct > 2 * _FEW * own.read + slack  # of other samples
    if repeats or (is_short and missing > slack):
        return _describe(run, own, usual, repeats=repeats)
    return None


def _describe(run: Observation, own: Coverage, usual: Coverage, *, repeats: bool) -> Finding:
    figures = {"read": own.read, "distinct": own.distinct, "usual": usual.distinct}
    if repeats and not own.is_whole:
        template = "of the first {read:,} samples that the ranks read, only {distinct:,} differ."
    elif repeats:
        template = (
            "in an epoch the ranks read {read:,} samples, of which {distinct:,} differ. At 1x1 "
            "it reads {usual:,} different ones."
        )
    else:
        template = "in an epoch the ranks read only {distinct:,} of the {usual:,} samples of 1x1."
    if not repeats and not run.is_stream:
        advice = "Split the data among the ranks only once."
    elif run.is_stream:
        advice = "Split the stream by rank once, before any shuffle that has a seed for each rank."
    else:
        advice = "Give the ranks shards that do not overlap, and shuffle with one seed on all."
    kind = "samples repeat" if repeats else "samples left out"
    return Finding.wrong(kind, f"{{line}}{template} {advice}", line=run.data_line, **figures)
