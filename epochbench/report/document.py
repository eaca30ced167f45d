"""What a report says, and in which order."""

from collections.abc import Iterator, Sequence

from epochbench import text
from epochbench.report import checks, recommendation, tables
from epochbench.report.analysis import scaling
from epochbench.report.analysis.scaling import UNRANKED, Cell, Race, Section
from epochbench.report.blocks import Block, Heading, Note, Plots, Points, Table
from epochbench.report.findings import DOUBTS, findings
from epochbench.results import fingerprint
from epochbench.results.storage.saved import SavedRun


def blocks(
    runs: Sequence[SavedRun], sections: Sequence[Section], races: Sequence[Race]
) -> Iterator[Block]:
    different = list(dict.fromkeys(scaling.different_work(sections)))
    if races or different:
        yield Heading("Across hardware")
    for race in races:
        yield from _race(race)
    if different:
        yield Points(different)
    namesakes = {(s.work, s.method, s.hardware): s for s in reversed(sections)}
    for section in sections:
        # A lone case has been shown in full beside the other machines.
        if len(section.cells) > 1 or section.cells[0].hardware_speedup is None:
            yield from _section(section, namesakes[section.work, section.method, section.hardware])
    yield from recommendation.blocks(sections)
    for run in runs:
        yield from checks.blocks(run.checks, run.name)
    yield from _machines(runs)


def _race(race: Race) -> Iterator[Block]:
    yield Note(f"{race.work}: {race.case}. Speedups are over {race.reference.record.hardware}.")
    names = "total_seconds", "epoch_seconds", "final_loss"
    rows = [
        [
            cell.record.hardware or "?",
            *(tables.shown(cell.record, name) or "unknown" for name in names),
            text.speedup(cell.hardware_speedup) or "-",
            tables.verdict(cell),
        ]
        for cell in sorted(race.cells, key=lambda cell: -(cell.hardware_speedup or 0))
    ]
    titles = (tables.COLUMNS[name].title for name in names)
    yield Table(["hardware", *titles, "speedup", ""], rows, text_columns=1)
    caveats = {cell.record.hardware: cell.record.caveat for cell in race.cells}
    if points := [f"{hardware}: {caveat}" for hardware, caveat in caveats.items() if caveat]:
        yield Points(points)
    yield Plots(race)


def _section(section: Section, namesake: Section) -> Iterator[Block]:
    cells, first = section.cells, section.cells[0].record
    yield Heading(f"{first.model} on {section.hardware}")
    yield Note(" ".join(_context(section)))
    if differing := fingerprint.differences(section.fingerprint, namesake.fingerprint):
        yield Note(
            f"This is not compared with the run {namesake.cells[0].record.run}: {differing}."
        )
    if found := findings(section):
        yield Points(found)
    others = [cell for cell in cells if cell.strategy != "single"]
    if len({cell.record.topology for cell in others}) > 1:
        yield Note("Average epoch time and speedup, topology against strategy:")
        entries = {(str(c.record.topology), c.strategy): _time_and_speedup(c) for c in others}
        yield Table.grid("topology", entries, "not run")

    yield from tables.blocks(cells, in_report=True)
    yield Plots(section)


def _context(section: Section) -> Iterator[str]:
    records = [cell.record for cell in section.cells]
    yield f"Work: {section.work} {section.method}".strip() + "."
    if records[0].script:
        yield f"Script: {records[0].script}. An epoch here is its timed steps."
    yield f"Runs: {', '.join(dict.fromkeys(cell.record.run for cell in section.cells))}."
    if scaling_kind := tables.scaling(section.cells):
        yield f"This is {scaling_kind}."
    if len(section.every_cell) > len(section.cells):
        yield "Where a case ran more than once, this is the latest."
    if section.baseline_kind == "one-device":
        yield "Baseline: the one-device run, single at 1x1."
    else:
        yield "Baseline: each strategy's smallest run."
    if sources := dict.fromkeys(record.imported for record in records if record.imported):
        yield f"Imported from {', '.join(sources)}, and not checked by epochbench."
    if any(record.includes_startup for record in records):
        yield "These times include start-up."
    if any(record.preset == "quick" and record.follows_preset for record in records):
        yield "The quick preset only checks the set-up."


def _time_and_speedup(cell: Cell) -> str:
    time, speedup = tables.shown(cell.record, "epoch_seconds"), text.speedup(cell.record.speedup)
    entry = f"{time} ({speedup}x)" if speedup else time or cell.record.status
    return ", ".join([entry, *(mark for mark in cell.marks if mark in (*DOUBTS, *UNRANKED))])


def _machines(runs: Sequence[SavedRun]) -> Iterator[Block]:
    rows = []
    for run in runs:
        alike: dict[tuple[str, str, str], list[str]] = {}
        for node in run.nodes:
            gpus = ", ".join(str(gpu.get("name")) for gpu in node.gpus) or "none"
            software = ", ".join(f"{name} {v}" for name, v in node.software.items() if v)
            kind = f"{text.count(node.cores, 'core')} of {node.cpu}", gpus, software
            alike.setdefault(kind, []).append(node.host)
        rows += [[run.name, ", ".join(hosts), *kind] for kind, hosts in alike.items()]
    if rows:
        yield Heading("Hardware and software")
        yield Table(["run", "hosts", "CPU", "GPUs", "software"], rows, text_columns=5)
