"""What `epochbench compare` prints."""

from collections.abc import Sequence

from epochbench import text
from epochbench.report import tables
from epochbench.report.analysis.comparison import Judgement
from epochbench.results.case_record import CaseRecord


def lines(judgements: Sequence[Judgement], changes: Sequence[str]) -> list[str]:
    rows = [[j.id, j.verdict, _epoch(j.old), _epoch(j.new), _change(j)] for j in judgements]
    header = ["case", "verdict", "old mean epoch", "new mean epoch", "change"]
    cases = tables.grouped((j.id, remark) for j in judgements for remark in j.remarks)
    remarks = [
        f"{', '.join(ids) if len(ids) < 4 else f'{len(ids)} cases'}: {remark}"
        for remark, ids in cases.items()
    ]
    if changes:
        remarks.append(text.plain(f"Between the runs, {'; '.join(changes)}."))
    return [*text.table(header, rows, text_columns=2), "", *remarks]


def _epoch(record: CaseRecord | None) -> str:
    return (record and tables.shown(record, "epoch_seconds")) or "-"


def _change(judgement: Judgement) -> str:
    if judgement.ratio is None:
        return "-"
    within = " to ".join(f"{end - 1:+.0%}" for end in judgement.interval or ())
    return f"{judgement.ratio - 1:+.1%}" + (f" ({within})" if within else "")
