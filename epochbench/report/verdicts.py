"""What `epochbench compare` prints."""

from collections.abc import Sequence

from epochbench import text
from epochbench.analysis.comparison import Judgement
from epochbench.analysis.saved import Row


def lines(judgements: Sequence[Judgement]) -> list[str]:
    rows = [[j.id, j.verdict, _epoch(j.old), _epoch(j.new), _change(j)] for j in judgements]
    header = [
        "case",
        "verdict",
        "old mean epoch",
        "new mean epoch",
        "change in the fastest repeats",
    ]
    cases: dict[str, list[str]] = {}
    for judgement in judgements:
        for remark in judgement.remarks:
            cases.setdefault(text.plain(remark), []).append(text.plain(judgement.id))
    remarks = [
        f"{', '.join(ids) if len(ids) < 4 else f'{len(ids)} cases'}: {remark}"
        for remark, ids in cases.items()
    ]
    return [*text.table(header, rows, text_columns=2), "", *remarks]


def _epoch(row: Row | None) -> str:
    return text.duration(row.epoch_seconds) if row and row.epoch_seconds else "-"


def _change(judgement: Judgement) -> str:
    if judgement.ratio is None:
        return "-"
    within = " to ".join(f"{end - 1:+.0%}" for end in judgement.interval or ())
    return f"{judgement.ratio - 1:+.1%}" + (f" ({within})" if within else "")
