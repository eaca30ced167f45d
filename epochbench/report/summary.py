"""What pytest prints at the end of a run: a table for each baseline, and how far to trust it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from epochbench import text
from epochbench.plan.case import Case
from epochbench.plan.script_case import AnyCase, ScriptCase
from epochbench.plan.settings import SCALING
from epochbench.report import tables, variants
from epochbench.report.analysis.scaling import Cell, baseline_in_place_of_single
from epochbench.report.output import formats
from epochbench.results.case_record import CaseRecord
from epochbench.results.result import Result
from epochbench.results.speedup import speedup

# Below this, one hiccup of the machine is a large part of an epoch.
_TRUSTED_EPOCH_SECONDS = 1.0


def lines(records: Mapping[AnyCase, CaseRecord]) -> Iterator[str]:
    by_baseline: defaultdict[AnyCase, list[Cell]] = defaultdict(list)
    for case, record in records.items():
        by_baseline[case.baseline()].append(Cell(record))
    for baseline, cells in by_baseline.items():
        yield _title(baseline, cells)
        yield formats.terminal(list(tables.blocks(cells, in_report=False)), wrap=False)
        smallest = baseline_in_place_of_single(cells)
        if smallest:
            yield text.plain(tables.too_large(smallest))
    ranking = list(variants.blocks(records.values()))
    if ranking:
        yield formats.terminal(ranking, wrap=False)
    yield from _script_comparisons(r for r in records.values() if not r.variant)
    yield from _cautions([record for record in records.values() if record.rounds])


def _title(case: AnyCase, cells: Sequence[Cell]) -> str:
    hardware = dict.fromkeys(filter(None, (cell.record.hardware for cell in cells)))
    where = " / ".join(hardware) or case.device
    if isinstance(case, ScriptCase):
        settings = [f"epochs of {case.steps} steps", tables.scaling(cells)]
    else:
        settings = list(_workload_settings(case))
    return text.plain(f"{case.model.name} on {where}: {', '.join(filter(None, settings))}")


def _workload_settings(case: Case) -> Iterator[str]:
    if case.recipe.takes_context:
        yield case.preset
    yield text.count(case.epochs, "epoch")
    batch = "max" if case.largest_batch else case.batch
    yield f"{case.batch_mode} batch {batch} ({SCALING[case.batch_mode]})"
    if case.data is not None:
        yield "real data"
    yield from case.phrases("work", "method").values()


def _script_comparisons(records: Iterable[CaseRecord]) -> Iterator[str]:
    """Compares each script with the first. Nothing checks that they do the same work."""
    firsts: dict[object, CaseRecord] = {}
    for record in (record for record in records if record.script and record.rounds):
        first = firsts.setdefault((record.device, record.topology), record)
        if first is not record and not (first.caveat or record.caveat):
            yield text.plain(
                f"At {record.topology}, {record.model} takes {speedup(record, first):.2f} times "
                f"the samples per second of {first.model}. The two are not checked against each "
                "other."
            )


def _cautions(timed: Sequence[CaseRecord]) -> Iterator[str]:
    quick = [record for record in timed if record.preset == "quick" and record.follows_preset]
    if quick:
        yield "The quick preset only checks the set-up. To report figures, use --preset standard."
    short = [
        record
        for record in timed
        if (record.epoch_seconds or 0) < _TRUSTED_EPOCH_SECONDS and record not in quick
    ]
    if short:
        remedies = " or ".join(dict.fromkeys(map(_way_to_longer_epochs, short)))
        yield (
            f"In {len(short)} of {len(timed)} cases an epoch took under "
            f"{_TRUSTED_EPOCH_SECONDS:g} s, which is too short to trust. Use {remedies}."
        )
    if any(record.oversubscribed for record in timed):
        yield (
            "An oversubscribed case has more threads than cores, so its speedup is not asserted. "
            "Under Slurm, ask for cores with -c."
        )


def _way_to_longer_epochs(record: CaseRecord) -> str:
    if record.steps:
        return "more --steps"
    if not record.follows_preset:
        return "a larger data set in your model's file"
    return "--preset full" if record.preset == "standard" else "fewer devices"


def tracebacks(results: Iterable[Result]) -> Iterator[str]:
    """The traceback of each check that raised, shown once."""
    raised = {result.verification.traceback: result.case.id for result in results}
    for traceback, name in raised.items():
        if traceback:
            yield text.plain(
                f"The check of {name} raised where its training did not. Unless a line below is "
                "your own, that is a bug in epochbench: please report it."
            )
            yield from map(text.plain, traceback.splitlines())
