"""The table that ranks a script's cases under `--vary`."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from epochbench import text
from epochbench.report.blocks import Block, Note, Table
from epochbench.results import fingerprint
from epochbench.results.case_record import CaseRecord

_SAME_LOSS = 1e-3  # relative
_MARKS = (
    "A change is against the first values that were given, on the same devices. A row that has "
    "one does not train as they do. In a script that sets no seed, the loss always changes."
)


def blocks(records: Iterable[CaseRecord]) -> Iterator[Block]:
    groups: defaultdict[object, list[CaseRecord]] = defaultdict(list)
    for record in records:
        if record.variant:
            groups[record.run, record.variant.script, record.device].append(record)
    for group in groups.values():
        if len({record.model for record in group}) > 1:
            yield from _ranking(group)


def _ranking(records: Sequence[CaseRecord]) -> Iterator[Block]:
    timed = [record for record in records if record.rounds]
    firsts = {record.topology: record for record in reversed(timed)}
    rows, changes = [], []
    for record in sorted(records, key=_fastest_first):
        assert record.variant
        speed = ratio = changed = ""
        if record.rounds and record.samples_per_second:
            first = firsts[record.topology]
            speed = text.figure(record.samples_per_second)
            changed = ", ".join(_changes(record, first))
            if first.samples_per_second and not (first.caveat or record.caveat):
                ratio = f"{record.samples_per_second / first.samples_per_second:.2f}"
        verdict = f"{record.verification}" if record.rounds else record.status
        if record.disturbed:
            verdict += ", disturbed"
        values = [value or '""' for _, value in record.variant.values]
        rows.append([*values, str(record.topology), changed, speed, ratio, verdict])
        changes.append(changed)
    variant = records[0].variant
    assert variant
    names = [name for name, _ in variant.values]
    header = [*names, "topology", "changes", "samples/s", "over the first", ""]
    caption = f"The variants of {variant.script}, by samples per second."
    yield Table(header, rows, text_columns=len(names) + 2, caption=caption)
    if any(changes):
        yield Note(_MARKS)


def _fastest_first(record: CaseRecord) -> tuple[bool, bool, float]:
    """A time that is not verified is never ranked above one that is."""
    return not record.rounds, bool(record.caveat), -(record.samples_per_second or 0)


def _changes(record: CaseRecord, first: CaseRecord) -> list[str]:
    differs = {
        "global batch": record.global_batch != first.global_batch,
        "precision": record.precision != first.precision,
        "model": bool(fingerprint.differences(record.fingerprint, first.fingerprint)),
    }
    known = [name for name, does_differ in differs.items() if does_differ]
    if known or record.final_loss is None or first.final_loss is None:
        return known
    # Whatever else changes the training, such as the learning rate, shows in the loss.
    return [] if math.isclose(record.final_loss, first.final_loss, rel_tol=_SAME_LOSS) else ["loss"]
