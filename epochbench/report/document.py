"""What a report says, and in which order."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from epochbench import text
from epochbench.plan.case import BASELINE_STRATEGY
from epochbench.report import (
    across,
    checkpoints,
    checks,
    findings,
    forecasts,
    method,
    recommendation,
    tables,
    variants,
)
from epochbench.report.analysis import costs
from epochbench.report.analysis.forecast import Series
from epochbench.report.analysis.hardware import SharedCase
from epochbench.report.analysis.prices import Price, Prices
from epochbench.report.analysis.scaling import Cell, Section, baseline_in_place_of_single
from epochbench.report.blocks import Answer, Block, Heading, Plots, Points, Table, Throughput
from epochbench.results import fingerprint
from epochbench.results.storage.saved import SavedRun


def blocks(
    runs: Sequence[SavedRun],
    sections: Sequence[Section],
    shared: Sequence[SharedCase],
    prices: Prices,
    predicted: Sequence[Series],
    failure_hours: float,
) -> Iterator[Block]:
    yield from across.hardware(sections, shared, prices)
    # Sections that differ only in their fingerprint are told apart from the first of them.
    namesakes: dict[tuple[str, str, str], Section] = {}
    parts = []
    titled = list(zip(_titles(sections), sections, strict=True))
    for title, section in titled:
        namesake = namesakes.setdefault((section.work, section.method, section.hardware), section)
        own = [series for series in predicted if series.section is section]
        # A lone case has been shown in full beside the other machines.
        if own or len(section.every_cell) > 1 or section.cells[0].hardware_speedup is None:
            price = prices.get(section.hardware)
            parts.append([Heading(title), *_section(section, namesake, price, own)])
    yield from _with_shared_remarks_once(parts)
    yield from across.batch_modes(sections)
    ranking = list(variants.blocks(record for run in runs for record in run.records))
    if ranking:
        yield from (Heading("Variants"), *ranking)
    yield from recommendation.blocks(sections, prices)
    for run in runs:
        yield from checks.blocks(run.checks, run.name)
        yield from checkpoints.blocks(run.checkpoints, run.name, failure_hours)
    yield from method.blocks(runs, titled)


def _titles(sections: Sequence[Section]) -> Iterator[str]:
    """A title names the settings that differ between the sections of its model and hardware."""
    values: defaultdict[tuple[str, str, str], set[str]] = defaultdict(set)
    for section in sections:
        for name, value in _settings(section).items():
            values[section.record.model, section.hardware, name].add(value)
    for section in sections:
        model = section.record.model
        differing = [
            value
            for name, value in _settings(section).items()
            if len(values[model, section.hardware, name]) > 1
        ]
        details = ", ".join(filter(None, [tables.scaling(section.cells), *differing]))
        title = f"{model} on {section.hardware}"
        yield f"{title}: {details}" if details else title


def _settings(section: Section) -> dict[str, str]:
    record = section.record
    return {
        "batch": tables.batch(record).removesuffix(" a device") if record.batch else "",
        "preset": record.preset or "",
        "precision": record.precision or "",
        "epochs": text.count(record.epochs, "epoch") if record.epochs else "",
        "steps": text.count(record.steps, "step") if record.steps else "",
        "data": f"data {record.data}" if record.data else "",
        "method": section.method,
        "inputs": section.other_inputs,
    }


def _section(
    section: Section, namesake: Section, price: Price | None, predicted: Sequence[Series]
) -> Iterator[Block]:
    for answer in (findings.answer(section, price), forecasts.answer(predicted, price)):
        if answer:
            yield Answer(answer)
    yield Plots(Throughput(section, predicted))
    yield from _strategies_by_topology(section)

    training = costs.Training.of(section.record) if section.valid else None

    def more_columns(cell: Cell) -> dict[str, str | None]:
        columns = {"serial fraction": _serial_fraction(cell)}
        if price and training and cell.record.rounds:
            hours = training.device_hours(cell)
            columns |= {"device-hours": text.figure(hours), "cost": price.show(hours)}
        return columns

    main_table, *rest = tables.blocks(section.cells, in_report=True, more=more_columns)
    yield main_table
    remarks = findings.findings(section) + _points_in(rest)
    if price and training:
        remarks.append(f"Device-hours and cost are for {training.name}.")
    differing = fingerprint.differences(section.fingerprint, namesake.fingerprint)
    if differing:
        remarks.append(f"This is not compared with the run {namesake.record.run}: {differing}.")
    yield Points([*remarks, *_context(section)])
    yield from (block for block in rest if isinstance(block, Table))
    if predicted:
        yield from forecasts.blocks(predicted, price)
    yield from across.time(section)
    yield Plots(section)


def _strategies_by_topology(section: Section) -> Iterator[Block]:
    cells = [cell for cell in section.cells if cell.strategy != BASELINE_STRATEGY]
    topologies = {cell.record.topology for cell in cells}
    strategies = {cell.strategy for cell in cells}
    if len(topologies) < 2 or len(strategies) < 2:
        return
    entries = {
        (str(cell.record.topology), cell.strategy): _time_and_speedup(cell) for cell in cells
    }
    caption = (
        f"The average {section.record.round_name} time of {tables.subject(section.record)}, by "
        "topology and strategy, with the speedup in brackets."
    )
    yield Table.grid("topology", entries, "not run", caption)


def _serial_fraction(cell: Cell) -> str | None:
    fraction = cell.serial_fraction
    if fraction is None:
        return None
    return "over 100%" if fraction > 1 else f"{fraction:.1%}"


def _points_in(blocks: Sequence[Block]) -> list[str]:
    return [item for block in blocks if isinstance(block, Points) for item in block.items]


def _context(section: Section) -> Iterator[str]:
    records = [cell.record for cell in section.cells]
    if records[0].script:
        yield f"Script: {records[0].script}. An epoch here is its timed steps."
    if any(record.includes_startup for record in records):
        yield "These times include start-up."
    if any(record.preset == "quick" and record.follows_preset for record in records):
        yield "The quick preset only checks the set-up."
    smallest = baseline_in_place_of_single(section.valid)
    if section.baseline_strategy == BASELINE_STRATEGY:
        yield "Baseline: the one-device run, single at 1x1."
    elif section.baseline_strategy and smallest:
        yield f"Baseline: {tables.too_large(smallest)}"
    else:
        yield "Baseline: each strategy's smallest run."
    sources = dict.fromkeys(record.imported for record in records if record.imported)
    if sources:
        yield f"Imported from {', '.join(sources)}, and not checked by epochbench."
        return
    runs = ", ".join(dict.fromkeys(record.run for record in records))
    shown_cases = sum(len(cell.seeds) or 1 for cell in section.cells)
    if len(section.every_cell) > shown_cases:
        runs += ", the latest of each case"
    yield f"Work: {section.described_work}. Runs: {runs}."


def _time_and_speedup(cell: Cell) -> str:
    time = tables.shown(cell.record, "epoch_seconds")
    speedup = text.speedup(cell.record.speedup)
    entry = f"{time} ({speedup}x)" if speedup else time or cell.record.status
    return findings.with_doubts(entry, cell)


def _with_shared_remarks_once(parts: Sequence[Sequence[Block]]) -> Iterator[Block]:
    """Moves the remarks that every section has to the end."""
    counts = Counter(item for part in parts for item in dict.fromkeys(_points_in(part)))
    shared = [item for item, count in counts.items() if count == len(parts) and count > 1]
    for block in itertools.chain(*parts):
        if not isinstance(block, Points):
            yield block
            continue
        remaining = [item for item in block.items if item not in shared]
        if remaining:
            yield Points(remaining)
    if shared:
        yield Heading("Remarks on each of these tables")
        yield Points(shared)
