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
    different = list(dict.fromkeys(different_work(sections)))
    if shared or different:
        yield Heading("Across hardware")
    alike: defaultdict[tuple[object, ...], list[Section]] = defaultdict(list)
    for section in (section for section in sections if section.ranked):
        alike[section.work, section.method, section.fingerprint].append(section)
    yield from (Answer(_best_hardware(each, prices)) for each in alike.values() if len(each) > 1)
    for case in shared:
        yield from _shared_case(case, prices)
    if different:
        yield Points(different)


def _best_hardware(sections: Sequence[Section], prices: Prices) -> str:
    record = sections[0].record
    training = costs.Training.of(record)
    where = {cell: section.hardware for section in sections for cell in section.ranked}
    best = min(where, key=training.seconds)
    answer = (
        f"{record.model} is fastest on {where[best]}, as {best.name}: "
        f"{text.duration(training.seconds(best))} for {training.name}."
    )
    priced = {cell: prices[name] for cell, name in where.items() if name in prices}
    if len({where[cell] for cell in priced}) < 2:
        return answer
    best = min(priced, key=lambda cell: training.device_hours(cell) * priced[cell].per_device_hour)
    cost = findings.spent(training.device_hours(best), priced[best])
    among = "Of the hardware with a price, it" if len(priced) < len(where) else "It"
    return f"{answer} {among} is cheapest on {where[best]}, as {best.name}: {cost}."


def _shared_case(case: SharedCase, prices: Prices) -> Iterator[Block]:
    reference = case.reference.record
    yield Note(f"{case.work}: {case.name}. Speedups are over {reference.hardware}.")
    yield Plots(case)
    cells = sorted(case.cells, key=lambda cell: -(cell.hardware_speedup or 0))
    training = costs.Training.of(reference)

    def cost(cell: Cell) -> str | None:
        price = prices.get(cell.record.hardware or "")
        return price.show(training.device_hours(cell)) if price else None

    titles = {name: tables.COLUMNS[name].title for name in _HARDWARE_COLUMNS}
    titles["epoch_seconds"] = reference.round_name
    columns = {t: [tables.shown(cell.record, name) for cell in cells] for name, t in titles.items()}
    columns["speedup"] = [text.speedup(cell.hardware_speedup) for cell in cells]
    columns[f"cost of {training.name}"] = list(map(cost, cells))
    columns = {title: entries for title, entries in columns.items() if any(entries)}
    rows = [
        [cell.record.hardware or "?", *(e or "unknown" for e in entries), tables.verdict(cell)]
        for cell, *entries in zip(cells, *columns.values(), strict=True)
    ]
    yield Table(["hardware", *columns, ""], rows, text_columns=1)
    if points := [f"{c.record.hardware}: {c.record.caveat}" for c in cells if c.record.caveat]:
        yield Points(points)


def batch_modes(sections: Sequence[Section]) -> Iterator[Block]:
    alike: defaultdict[tuple[object, ...], list[Section]] = defaultdict(list)
    for section in sections:
        record = section.record
        if record.batch_mode in SCALING and section.valid and not record.script:
            settings = record.work_settings | {"batch": None, "batch_mode": None}
            where = section.hardware, section.method, section.fingerprint
            alike[record.model, record.data, *where, *settings.values()].append(section)
    for found in alike.values():
        found.sort(key=lambda section: section.record.batch_mode or "")
        if found[0].record.batch_mode != found[-1].record.batch_mode:
            yield Heading(
                f"{found[0].record.model} on {found[0].hardware}: strong and weak scaling"
            )
            yield Note(
                "Speedup and efficiency, in samples per second. Strong scaling divides one batch "
                "among the devices. Weak scaling gives each device a whole one."
            )
            entries = {
                (cell.name, f"{tables.scaling(one.valid)}, {tables.batch(one.record)}"): _gain(cell)
                for one in found
                for cell in one.cells
            }
            yield Table.grid("case", entries, "not run")


def _gain(cell: Cell) -> str:
    record = cell.record
    if not (record.speedup and record.efficiency):
        return "-" if record.rounds else record.status
    return findings.with_doubts(f"{text.speedup(record.speedup)}x ({record.efficiency:.0%})", cell)


def time(section: Section) -> Iterator[Block]:
    if not (histories := history.of(section)):
        return
    rows = [
        [
            case.name,
            _run(change.cell.run),
            f"{change.ratio - 1:+.0%}",
            "; ".join(change.beside) or "nothing else that is recorded changed",
        ]
        for case in histories
        for change in case.changes
    ]
    opening = f"History, over up to {max(len(case.cells) for case in histories)} runs of a case:"
    if rows:
        yield Note(f"{opening} these times changed beyond the noise.")
        yield Table(["case", "run", "time", ""], rows, text_columns=2)
    elif all(case.is_judged for case in histories):
        yield Note(f"{opening} no time changed beyond the noise.")
    else:
        yield Note(f"{opening} one time shows no noise to judge a change by. Use --repeats.")
    yield Plots(Histories(histories))


def _run(run: SavedRun | None) -> str:
    return (
        " ".join([run.path.stem, f"({run.time:%Y-%m-%d})" if run.time else ""]).strip()
        if run
        else "?"
    )
