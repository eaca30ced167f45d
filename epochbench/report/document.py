"""What a report says, and in which order."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from epochbench import text
from epochbench.plan.case import BASELINE_STRATEGY
from epochbench.report import across, checks, findings, forecasts, recommendation, tables
from epochbench.report.analysis import costs
from epochbench.report.analysis.forecast import Series
from epochbench.report.analysis.hardware import SharedCase
from epochbench.report.analysis.prices import Price, Prices
from epochbench.report.analysis.scaling import Cell, Section, baseline_in_place_of_single
from epochbench.report.blocks import Answer, Block, Heading, Note, Plots, Points, Table, Throughput
from epochbench.results import fingerprint
from epochbench.results.storage.saved import SavedRun


def blocks(
    runs: Sequence[SavedRun],
    sections: Sequence[Section],
    shared: Sequence[SharedCase],
    prices: Prices,
    predicted: Sequence[Series],
) -> Iterator[Block]:
    yield from across.hardware(sections, shared, prices)
    namesakes = {(s.work, s.method, s.hardware): s for s in reversed(sections)}
    parts = []
    for section, title in zip(sections, _titles(sections), strict=True):
        own = [series for series in predicted if series.section is section]
        # A lone case has been shown in full beside the other machines.
        if own or len(section.every_cell) > 1 or section.cells[0].hardware_speedup is None:
            namesake = namesakes[section.work, section.method, section.hardware]
            price = prices.get(section.hardware)
            parts.append([Heading(title), *_section(section, namesake, price, own)])
    yield from _with_shared_remarks_once(parts)
    yield from across.batch_modes(sections)
    yield from recommendation.blocks(sections, prices)
    for run in runs:
        yield from checks.blocks(run.checks, run.name)
    yield from _origins(runs)


def _titles(sections: Sequence[Section]) -> Iterator[str]:
    """Each names the settings in which it differs from the others of its model and hardware."""

    def settings(section: Section) -> dict[str, str]:
        record = section.record
        found = {
            "batch": tables.batch(record).removesuffix(" a device") if record.batch else "",
            "preset": record.preset or "",
            "precision": record.precision or "",
            "epochs": text.count(record.epochs, "epoch") if record.epochs else "",
            "steps": text.count(record.steps, "step") if record.steps else "",
            "data": f"data {record.data}" if record.data else "",
        }
        return found | {"method": section.method, "inputs": section.other_inputs}

    each = [settings(section) for section in sections]
    seen: defaultdict[tuple[str, str, str], set[str]] = defaultdict(set)
    for section, own in zip(sections, each, strict=True):
        for name, value in own.items():
            seen[section.record.model, section.hardware, name].add(value)
    for section, own in zip(sections, each, strict=True):
        model, hardware = section.record.model, section.hardware
        differing = (value for name, value in own.items() if len(seen[model, hardware, name]) > 1)
        details = ", ".join(filter(None, [tables.scaling(section.cells), *differing]))
        yield f"{model} on {hardware}" + f": {details}" * bool(details)


def _section(
    section: Section, namesake: Section, price: Price | None, predicted: Sequence[Series]
) -> Iterator[Block]:
    answers = findings.answer(section, price), forecasts.answer(predicted, price)
    yield from map(Answer, filter(None, answers))
    yield Plots(Throughput(section, predicted))

    others = [cell for cell in section.cells if cell.strategy != "single"]
    if min(len({c.record.topology for c in others}), len({c.strategy for c in others})) > 1:
        yield Note(f"Average {section.record.round_name} time and speedup:")
        entries = {(str(c.record.topology), c.strategy): _time_and_speedup(c) for c in others}
        yield Table.grid("topology", entries, "not run")

    valid = section.valid
    training = costs.Training.of(section.record) if valid else None

    def more(cell: Cell) -> dict[str, str | None]:
        fraction = cell.serial_fraction
        share = None if fraction is None else "over 100%" if fraction > 1 else f"{fraction:.1%}"
        found = {"serial fraction": share}
        if price and training and cell.record.rounds:
            hours = training.device_hours(cell)
            found |= {"device-hours": text.figure(hours), "cost": price.show(hours)}
        return found

    table, *rest = tables.blocks(section.cells, in_report=True, more=more)
    yield table
    remarks = findings.findings(section)
    remarks += [item for block in rest if isinstance(block, Points) for item in block.items]
    if price and training:
        remarks.append(f"Device-hours and cost are for {training.name}.")
    if differing := fingerprint.differences(section.fingerprint, namesake.fingerprint):
        remarks.append(f"This is not compared with the run {namesake.record.run}: {differing}.")
    yield Points([*remarks, *_context(section)])
    yield from (block for block in rest if isinstance(block, Table))
    if predicted:
        yield from forecasts.blocks(predicted, price)
    yield from across.time(section)
    yield Plots(section)


def _context(section: Section) -> Iterator[str]:
    records = [cell.record for cell in section.cells]
    if records[0].script:
        yield f"Script: {records[0].script}. An epoch here is its timed steps."
    if any(record.includes_startup for record in records):
        yield "These times include start-up."
    if any(record.preset == "quick" and record.follows_preset for record in records):
        yield "The quick preset only checks the set-up."
    if section.baseline_strategy == BASELINE_STRATEGY:
        yield "Baseline: the one-device run, single at 1x1."
    elif section.baseline_strategy and (smallest := baseline_in_place_of_single(section.valid)):
        yield f"Baseline: {tables.too_large(smallest)}"
    else:
        yield "Baseline: each strategy's smallest run."
    if sources := dict.fromkeys(record.imported for record in records if record.imported):
        yield f"Imported from {', '.join(sources)}, and not checked by epochbench."
        return
    latest = len(section.every_cell) > sum(len(cell.seeds) or 1 for cell in section.cells)
    runs = ", ".join(dict.fromkeys(record.run for record in records))
    yield f"Work: {section.described_work}. Runs: {runs}{', the latest of each case' * latest}."


def _time_and_speedup(cell: Cell) -> str:
    time, speedup = tables.shown(cell.record, "epoch_seconds"), text.speedup(cell.record.speedup)
    return findings.with_doubts(
        f"{time} ({speedup}x)" if speedup else time or cell.record.status, cell
    )


def _with_shared_remarks_once(parts: Sequence[Sequence[Block]]) -> Iterator[Block]:
    said = Counter(
        item
        for part in parts
        for item in dict.fromkeys(i for b in part if isinstance(b, Points) for i in b.items)
    )
    shared = [item for item, times in said.items() if times == len(parts) > 1]
    for block in (block for part in parts for block in part):
        if not isinstance(block, Points):
            yield block
        elif own := [item for item in block.items if item not in shared]:
            yield Points(own)
    if shared:
        yield Heading("Remarks on each of these tables")
        yield Points(shared)


def _origins(runs: Sequence[SavedRun]) -> Iterator[Block]:
    machines = []
    for run in runs:
        alike: dict[tuple[str, str, str], list[str]] = {}
        for node in run.nodes:
            gpus = ", ".join(str(gpu.get("name")) for gpu in node.gpus) or "none"
            software = ", ".join(f"{name} {v}" for name, v in node.software.items() if v)
            kind = f"{text.count(node.cores, 'core')} of {node.cpu}", gpus, software
            alike.setdefault(kind, []).append(node.host)
        machines += [[run.name, ", ".join(hosts), *kind] for kind, hosts in alike.items()]
    commands = [
        [
            run.name,
            f"{run.time:%Y-%m-%d %H:%M %Z}" if run.time else "-",
            run.versions.get("commit", "-"),
            run.command or "the command was not recorded",
        ]
        for run in runs
    ]
    yield Heading("How the runs were made")
    yield Table(["run", "saved", "commit", ""], commands, text_columns=3)
    if machines:
        yield Table(["run", "hosts", "CPU", "GPUs", "software"], machines, text_columns=5)
