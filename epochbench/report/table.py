"""The table that closes a run, and the notes that say how far to trust it."""

import io
from collections import defaultdict
from collections.abc import Iterator, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from epochbench.plan.case import Case
from epochbench.report import text
from epochbench.results.outcome import Measured, Outcome, Unmeasured
from epochbench.results.result import TRUSTED_EPOCH_SECONDS, NoBaseline, Result

_FIGURES = ("epoch", "samples/s", "final loss", "speedup", "efficiency", "start-up", "peak memory")
_LARGER = {"quick": "--preset standard", "standard": "--preset full"}
_NOTABLE_DATA_WAIT = 0.1  # of the epoch


def closing_lines(outcomes: Sequence[Outcome]) -> list[str]:
    by_baseline: defaultdict[Case, list[Outcome]] = defaultdict(list)
    for outcome in outcomes:
        by_baseline[outcome.case.baseline()].append(outcome)
    lines = []
    for baseline, group in by_baseline.items():
        lines += [_title(baseline, group), *_table(group), *_remarks(group), ""]
    return [*lines, *_cautions([o.result for o in outcomes if isinstance(o, Measured)])]


def _title(case: Case, group: Sequence[Outcome]) -> str:
    hardware = dict.fromkeys(o.result.hardware for o in group if isinstance(o, Measured))
    epochs = f"{case.epochs} epoch{'s' * (case.epochs > 1)}"
    settings = [case.preset, epochs, f"{case.batch_mode} batch {case.batch}", *case.variations]
    return text.plain(f"{case.model.name} on {' / '.join(hardware) or case.device}: ") + ", ".join(
        settings
    )


def _table(group: Sequence[Outcome]) -> list[str]:
    table = Table("strategy", "topology", box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    table.collapse_padding = True
    for name in _FIGURES:
        table.add_column(name, justify="right")
    table.add_column("")
    for outcome in group:
        cells = _figures(outcome) if isinstance(outcome, Measured) else ["-"] * len(_FIGURES)
        case = outcome.case
        table.add_row(text.plain(case.strategy.name), str(case.topology), *cells, _marks(outcome))
    output = io.StringIO()
    # Never narrowed to the terminal, which would cut digits off.
    Console(file=output, width=400, markup=False, emoji=False, color_system=None).print(table)
    return [
        line.rstrip().replace("\N{BOX DRAWINGS LIGHT HORIZONTAL}", "-")
        for line in output.getvalue().splitlines()
    ]


def _figures(outcome: Measured) -> list[str]:
    result = outcome.result
    speedup = result.speedup_over(outcome.baseline)
    efficiency = result.efficiency_over(outcome.baseline)
    return [
        text.duration(result.epoch_seconds),
        f"{result.samples_per_second:,.{0 if result.samples_per_second >= 100 else 2}f}",
        f"{result.final_loss:#.4g}",
        "-" if speedup is None else f"{speedup:.2f}",
        "-" if efficiency is None else f"{efficiency:.0%}",
        text.duration(result.startup_seconds),
        "-" if result.peak_memory_bytes is None else text.size(result.peak_memory_bytes),
    ]


def _marks(outcome: Outcome) -> str:
    if isinstance(outcome, Unmeasured):
        return outcome.status
    result = outcome.result
    marks = {
        result.verification.verdict: True,
        "failed": outcome.status == "failed",
        "oversubscribed": result.oversubscribed,
    }
    return ", ".join(mark for mark, applies in marks.items() if applies)


def _remarks(group: Sequence[Outcome]) -> Iterator[str]:
    for outcome in group:
        name = f"{outcome.case.strategy.name} {outcome.case.topology}"
        for remark in _remarks_on(outcome):
            yield text.plain(f"  {name}: {remark}")


def _remarks_on(outcome: Outcome) -> Iterator[str]:
    if outcome.reason:
        yield outcome.reason
    if isinstance(outcome, Measured):
        result = outcome.result
        if result.verification.reason:
            yield f"not verified: {result.verification.reason}"
        if isinstance(outcome.baseline, NoBaseline) and not result.case.is_baseline:
            yield f"no speedup: {outcome.baseline.reason}"
        if (share := result.data_wait_seconds / result.epoch_seconds) > _NOTABLE_DATA_WAIT:
            yield f"waited for data for {share:.0%} of each epoch"


def _cautions(results: Sequence[Result]) -> Iterator[str]:
    if any(result.case.preset == "quick" for result in results):
        yield (
            "The quick preset checks the set-up, and that is all it does. For figures to report, "
            "use --preset standard."
        )
    short = [result.case for result in results if result.epoch_seconds < TRUSTED_EPOCH_SECONDS]
    if short:
        remedies = " or ".join(dict.fromkeys(map(_longer, short)))
        yield (
            f"In {len(short)} of {len(results)} cases an epoch took under "
            f"{TRUSTED_EPOCH_SECONDS:g} s, which is too short to trust. Use {remedies}."
        )
    if any(result.oversubscribed for result in results):
        yield "An oversubscribed case has more threads than cores, so its speedup is not asserted."


def _longer(case: Case) -> str:
    if case.steps:
        return "more --steps"
    if not case.recipe.takes_context:
        return "a larger data set in your model's file"
    return _LARGER.get(case.preset, "fewer devices")
