"""What a report says across hardware, across batch modes, and across time."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from epochbench import text
from epochbench.plan.settings import SCALING
from epochbench.report import findings, tables
from epochbench.report.analysis import costs, history
from epochbench.report.analysis.hardware import SharedCase, different_work
from epochbench.report.analysis.prices import Prices
from epochbench.report.analysis.scaling import Cell, Section
from epochbench.report.blocks import Answer, Block, Heading, Histories, Note, Plots, Points, Table
from epochbench.results.storage.saved import SavedRun

_HARDWARE_COLUMNS = "total_seconds", "epoch_seconds", "samples_per_second", "mfu", "final_loss"


def hardware(
    sections: Sequence[Section], shared: Sequence[SharedCase], prices: Prices
) -> Iterator[Block]:
    not_compared = list(dict.fromkeys(different_work(sections)))
    if shared or not_compared:
        yield Heading("Across hardware")
    by_work: defaultdict[tuple[object, ...], list[Section]] = defaultdict(list)
    for section in sections:
        if section.ranked:
            by_work[section.work, section.method, section.fingerprint].append(section)
    for same_work in by_work.values():
        if len(same_work) > 1:
            yield Answer(_best_hardware(same_work, prices))
    for case in shared:
        yield from _shared_case(case, prices)
    if not_compared:
        yield Points(not_compared)


def _best_hardware(sections: Sequence[Section], prices: Prices) -> str:
    record = sections[0].record
    training = costs.Training.of(record)
    hardware_of = {cell: section.hardware for section in sections for cell in section.ranked}
    fastest = min(hardware_of, key=training.seconds)
    answer = (
        f"{record.model} is fastest on {hardware_of[fastest]}, as {fastest.name}: "
        f"{text.duration(training.seconds(fastest))} for {training.name}."
    )
    price_of = {cell: prices[name] for cell, name in hardware_of.items() if name in prices}
    if len({hardware_of[cell] for cell in price_of}) < 2:
        return answer
    cheapest = min(
        price_of, key=lambda cell: training.device_hours(cell) * price_of[cell].per_device_hour
    )
    cost = findings.spent(training.device_hours(cheapest), price_of[cheapest])
    subject = "Of the hardware with a price, it" if len(price_of) < len(hardware_of) else "It"
    where = hardware_of[cheapest]
    return f"{answer} {subject} is cheapest on {where}, as {cheapest.name}: {cost}."


def _shared_case(case: SharedCase, prices: Prices) -> Iterator[Block]:
    reference = case.reference.record
    yield Plots(case)
    cells = sorted(case.cells, key=lambda cell: -(cell.hardware_speedup or 0))
    training = costs.Training.of(reference)

    def cost(cell: Cell) -> str | None:
        price = prices.get(cell.record.hardware or "")
        return price.show(training.device_hours(cell)) if price else None

    columns = {}
    for name in _HARDWARE_COLUMNS:
        title = reference.round_name if name == "epoch_seconds" else tables.COLUMNS[name].title
        columns[title] = [tables.shown(cell.record, name) for cell in cells]
    columns["speedup"] = [text.speedup(cell.hardware_speedup) for cell in cells]
    columns[f"cost of {training.name}"] = list(map(cost, cells))
    columns = {title: entries for title, entries in columns.items() if any(entries)}
    rows = []
    for index, cell in enumerate(cells):
        figures = [entries[index] or "unknown" for entries in columns.values()]
        rows.append([cell.record.hardware or "?", *figures, tables.verdict(cell)])
    caption = (
        f"The same work on each kind of hardware ({case.work}: {case.name}). Speedups are over "
        f"{reference.hardware}."
    )
    yield Table(["hardware", *columns, ""], rows, 1, caption)
    doubtful = [cell.record for cell in cells if cell.record.caveat]
    if doubtful:
        yield Points([f"{record.hardware}: {record.caveat}" for record in doubtful])


def batch_modes(sections: Sequence[Section]) -> Iterator[Block]:
    """A table for each set of sections that differ only in their batch and its mode."""
    groups: defaultdict[tuple[object, ...], list[Section]] = defaultdict(list)
    for section in sections:
        record = section.record
        if record.batch_mode in SCALING and section.valid and not record.script:
            settings = record.work_settings | {"batch": None, "batch_mode": None}
            where = section.hardware, section.method, section.fingerprint
            groups[record.model, record.data, *where, *settings.values()].append(section)
    for group in groups.values():
        group.sort(key=lambda section: section.record.batch_mode or "")
        first = group[0]
        if first.record.batch_mode == group[-1].record.batch_mode:
            continue
        yield Heading(f"{first.record.model} on {first.hardware}: strong and weak scaling")
        caption = (
            f"Speedup and efficiency of {first.record.model}, in samples per second. Strong "
            "scaling divides one batch among the devices. Weak scaling gives each a whole one."
        )
        entries = {}
        for section in group:
            column = f"{tables.scaling(section.valid)}, {tables.batch(section.record)}"
            for cell in section.cells:
                entries[cell.name, column] = _gain(cell)
        yield Table.grid("case", entries, "not run", caption)


def _gain(cell: Cell) -> str:
    record = cell.record
    if not (record.speedup and record.efficiency):
        return "-" if record.rounds else record.status
    return findings.with_doubts(f"{text.speedup(record.speedup)}x ({record.efficiency:.0%})", cell)


def time(section: Section) -> Iterator[Block]:
    histories = history.of(section)
    if not histories:
        return
    rows = [
        [
            case.name,
            _run_label(change.cell.run),
            f"{change.ratio - 1:+.0%}",
            "; ".join(change.other_changes) or "nothing else that is recorded changed",
        ]
        for case in histories
        for change in case.changes
    ]
    opening = f"History, over up to {max(len(case.cells) for case in histories)} runs of a case:"
    if rows:
        yield Note(f"{opening} these times changed beyond the noise.")
        caption = (
            f"Each run in which the time of {section.record.model} changed, and what else changed "
            "with it."
        )
        yield Table(["case", "run", "time", ""], rows, 2, caption)
    elif all(case.is_judged for case in histories):
        yield Note(f"{opening} no time changed beyond the noise.")
    else:
        yield Note(f"{opening} one time shows no noise to judge a change by. Use --repeats.")
    yield Plots(Histories(histories))


def _run_label(run: SavedRun | None) -> str:
    if run is None:
        return "?"
    return f"{run.path.stem} ({run.time:%Y-%m-%d})" if run.time else run.path.stem
