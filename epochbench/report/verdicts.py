"""What `epochbench compare` prints."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from epochbench import text
from epochbench.report import tables
from epochbench.report.analysis.comparison import Failure, Judgement
from epochbench.report.blocks import Table
from epochbench.report.output.formats import escaped, markdown_table
from epochbench.results.case_record import CaseRecord
from epochbench.results.storage.saved import SavedRun

# They keep the Markdown short, and far below the 65,536 characters of a comment on GitHub.
_MOST_ROWS = 15
_LONGEST_TEXT = 500

_FAILURES: dict[Failure, str] = {
    "regressed": "regressed.",
    "broken": "ended without a time in the new run.",
    "unsettled": "may well be slower than the threshold allows.",
    "missing": "cannot be found in the new run. If you meant that, add --allow-missing.",
}


def lines(judgements: Sequence[Judgement], changes: Sequence[str]) -> list[str]:
    table = _table(judgements)
    rows = text.table(table.header, table.rows, text_columns=table.text_columns)
    return [*rows, "", *_remarks(judgements, changes)]


def markdown(
    judgements: Sequence[Judgement],
    changes: Sequence[str],
    runs: tuple[SavedRun, SavedRun],
    threshold: float,
    failed: Sequence[str],
) -> str:
    """For a pull request's comment: the outcome, then the cases that need a look."""
    ordered = sorted(
        judgements, key=lambda case: (not case.failure, case.verdict == "same", -(case.ratio or 1))
    )
    shown = ordered[:_MOST_ROWS]
    old, new = (escaped(run.path.stem) for run in runs)
    outcome = " ".join(failed) or passed(judgements)
    parts = [
        f"### epochbench: {'failed' if failed else 'passed'}",
        f"**{escaped(outcome[:_LONGEST_TEXT])}**",
        "\n".join(markdown_table(_table(shown))),
    ]
    hidden = Counter(case.verdict for case in ordered[_MOST_ROWS:])
    if hidden:
        counts = ", ".join(f"{count} {verdict}" for verdict, count in hidden.items())
        parts.append(f"Not shown: {escaped(counts)}.")
    remarks = _remarks(shown, changes)
    if len(remarks) > _MOST_ROWS + 2:  # the last names the changes in software
        remarks[_MOST_ROWS:-1] = [f"{len(remarks) - _MOST_ROWS - 1} more remarks are not shown."]
    parts.append("\n".join(f"- {escaped(remark[:_LONGEST_TEXT])}" for remark in remarks))
    parts.append(
        f"The run {new} against {old}. The change is in time, with its 95% interval, and counts "
        f"beyond {threshold:.0%}."
    )
    # A name such as @team must not notify anyone.
    return re.sub(r"@(?=\w)", "@&#8203;", "\n\n".join(filter(None, parts)))


def _table(judgements: Sequence[Judgement]) -> Table:
    names = {record.round_name for case in judgements for record in (case.old, case.new) if record}
    name = min(names) if len(names) == 1 else "time"
    header = ["case", "verdict", f"old mean {name}", f"new mean {name}", "change"]
    rows = [
        [case.id, case.verdict, _epoch(case.old), _epoch(case.new), _change(case)]
        for case in judgements
    ]
    return Table(header, rows, 2, "Each case of the new run against the old.")


def _remarks(judgements: Sequence[Judgement], changes: Sequence[str]) -> list[str]:
    ids_by_remark = tables.grouped(
        (case.id, remark) for case in judgements for remark in case.remarks
    )
    remarks = []
    for remark, ids in ids_by_remark.items():
        subject = ", ".join(ids) if len(ids) < 4 else f"{len(ids)} cases"
        remarks.append(f"{subject}: {remark}")
    if changes:
        remarks.append(text.plain(f"Between the runs, {'; '.join(changes)}."))
    return remarks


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
    for checkpoint in new.checkpoints:
        if checkpoint.status not in ("passed", "skipped"):
            yield text.plain(f"The new run's checkpoint of {checkpoint.id}: {checkpoint.reason}")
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
