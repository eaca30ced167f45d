"""What `epochbench compare` prints."""

from collections import Counter
from collections.abc import Iterator, Sequence

from epochbench import text
from epochbench.report import tables
from epochbench.report.analysis.comparison import Failure, Judgement
from epochbench.results.case_record import CaseRecord
from epochbench.results.storage.saved import SavedRun

_FAILURES: dict[Failure, str] = {
    "regressed": "regressed.",
    "broken": "ended without a time in the new run.",
    "unsettled": "may well be slower than the threshold allows.",
    "missing": "cannot be found in the new run. If you meant that, add --allow-missing.",
}


def lines(judgements: Sequence[Judgement], changes: Sequence[str]) -> list[str]:
    header = ["case", "verdict", "old mean epoch", "new mean epoch", "change"]
    rows = [
        [case.id, case.verdict, _epoch(case.old), _epoch(case.new), _change(case)]
        for case in judgements
    ]
    ids_by_remark = tables.grouped(
        (case.id, remark) for case in judgements for remark in case.remarks
    )
    remarks = []
    for remark, ids in ids_by_remark.items():
        subject = ", ".join(ids) if len(ids) < 4 else f"{len(ids)} cases"
        remarks.append(f"{subject}: {remark}")
    if changes:
        remarks.append(text.plain(f"Between the runs, {'; '.join(changes)}."))
    return [*text.table(header, rows, text_columns=2), "", *remarks]


def failures(
    judgements: Sequence[Judgement], new: SavedRun, *, allow_missing: bool
) -> Iterator[str]:
    """Each reason that the new run does not pass."""
    cases = Counter(judgement.failure for judgement in judgements)
    if allow_missing:
        del cases["missing"]
    for failure, what_happened in _FAILURES.items():
        if cases[failure]:
            yield f"{cases[failure]} of {len(judgements)} cases {what_happened}"
    for check in new.checks:
        if check.status not in ("passed", "skipped"):
            yield text.plain(f"The new run's check of {check.name} failed: {check.reason}")
    if not new.is_complete:
        yield "The new run is incomplete. To finish it, repeat its command with --resume."


def passed(judgements: Sequence[Judgement]) -> str:
    """Says how much the pass covers."""
    total = len(judgements)
    unsure = sum(judgement.verdict == "inconclusive" for judgement in judgements)
    left_out = sum(judgement.ratio is None for judgement in judgements)
    message = "No regression."
    if unsure:
        message = f"No regression was shown, and {unsure} of {total} cases are inconclusive."
    if left_out:
        message += f" {left_out} of {total} cases were not compared."
    return message


def _epoch(record: CaseRecord | None) -> str:
    return (record and tables.shown(record, "epoch_seconds")) or "-"


def _change(judgement: Judgement) -> str:
    if judgement.ratio is None:
        return "-"
    within = " to ".join(f"{end - 1:+.0%}" for end in judgement.interval or ())
    return f"{judgement.ratio - 1:+.1%}" + (f" ({within})" if within else "")
