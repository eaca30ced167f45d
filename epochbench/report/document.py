"""What a report says, and in which order."""

from collections.abc import Callable, Iterator, Sequence

from epochbench import text
from epochbench.analysis import scaling
from epochbench.analysis.saved import SavedRun
from epochbench.analysis.scaling import Cell, Race, Section
from epochbench.report import acceptance, recommendation
from epochbench.report.blocks import Block, Heading, Note, Plots, Points, Table
from epochbench.report.findings import DOUBTS, findings


def _utilisation(cell: Cell) -> str | None:
    info = cell.row.info
    busy = info.gpu_utilisation_percent if info.device == "cuda" else info.cpu_utilisation_percent
    return text.optional(busy, "{:.0f}%".format)


def _projection(cell: Cell) -> str | None:
    info = cell.row.info
    seconds = info.projected_total_seconds
    return text.estimate(seconds, info.projected_total_interval) if seconds else None


def _largest_batch(cell: Cell) -> str | None:
    info = cell.row.info
    if not info.batch_bound:
        return None
    return f"{info.batch}" + " (all the data)" * (info.batch_bound == "data")


_ONLY_ON_REQUEST = "largest batch", "whole recipe, projected"
_COLUMNS: dict[str, Callable[[Cell], str | None]] = {
    "largest batch": _largest_batch,
    "total time": lambda cell: text.optional(cell.row.total_seconds, text.duration),
    "epoch": lambda cell: text.optional(cell.row.epoch_seconds, text.duration),
    "whole recipe, projected": _projection,
    "speedup": lambda cell: text.speedup(cell.speedup, cell.interval),
    "efficiency": lambda cell: text.optional(cell.efficiency, "{:.1%}".format),
    "final loss": lambda cell: text.optional(cell.row.info.final_loss, "{:#.4g}".format),
    "memory": lambda cell: text.optional(cell.row.info.peak_memory_bytes, text.size),
    "utilisation": _utilisation,
    "energy": lambda cell: text.optional(cell.row.info.energy_wh, "{:.3g} Wh".format),
    "computation fraction": lambda cell: text.optional(
        cell.row.info.computation_fraction, "{:.0%}".format
    ),
}


def blocks(
    runs: Sequence[SavedRun], sections: Sequence[Section], races: Sequence[Race]
) -> Iterator[Block]:
    unlike = list(dict.fromkeys(scaling.unlike_work(sections)))
    if races or unlike:
        yield Heading("Across hardware")
    for race in races:
        yield from _race(race)
    if unlike:
        yield Points(unlike)
    for section in sections:
        # A lone case has been shown in full beside the other machines.
        if len(section.cells) > 1 or section.cells[0].hardware_speedup is None:
            yield from _section(section)
    yield from recommendation.blocks(sections)
    for run in runs:
        yield from acceptance.blocks(run.standings, run.name)
    yield from _machines(runs)


def _race(race: Race) -> Iterator[Block]:
    yield Note(f"{race.work}: {race.case}. Speedups are over {race.reference.row.info.hardware}.")
    names = "total time", "epoch", "final loss"
    rows = [
        [
            cell.row.info.hardware or "?",
            *(_COLUMNS[name](cell) or "unknown" for name in names),
            text.speedup(cell.hardware_speedup) or "-",
            ", ".join(cell.marks),
        ]
        for cell in sorted(race.cells, key=lambda cell: -(cell.hardware_speedup or 0))
    ]
    yield Table(["hardware", *names, "speedup", ""], rows, text_columns=1)
    yield Plots(race)


def _section(section: Section) -> Iterator[Block]:
    cells, first = section.cells, section.cells[0].row.info
    yield Heading(f"{first.model} on {section.hardware}")
    yield Note(" ".join(_context(section)))
    if found := findings(section):
        yield Points(found)
    if len({cell.row.topology for cell in cells if cell.strategy != "single"}) > 1:
        yield Note("Average epoch time and speedup, topology against strategy:")
        yield _grid([cell for cell in cells if cell.strategy != "single"])

    columns = {name: [show(cell) for cell in cells] for name, show in _COLUMNS.items()}
    present = {name: values for name, values in columns.items() if any(values)}
    rows = [
        [
            str(cell.row.topology),
            cell.strategy,
            *(values[index] or "-" for values in present.values()),
            ", ".join(cell.marks) if cell.row.rounds else cell.row.info.status,
        ]
        for index, cell in enumerate(cells)
    ]
    yield Table(["topology", "strategy", *present, ""], rows, text_columns=2)
    reasons = [f"{c.name}: {why}" for c in cells if (why := c.no_speedup or c.row.info.reason)]
    if absent := [name for name in columns if name not in (*present, *_ONLY_ON_REQUEST)]:
        reasons.append(f"Not measured, and so left out: {', '.join(absent)}.")
    if reasons:
        yield Points([text.plain(reason) for reason in reasons])
    yield Plots(section)


def _context(section: Section) -> Iterator[str]:
    infos = [cell.row.info for cell in section.cells]
    yield f"Work: {section.work} {section.way}".strip() + "."
    yield f"Runs: {', '.join(dict.fromkeys(cell.row.run for cell in section.cells))}."
    if len(section.every_cell) > len(section.cells):
        yield "Where a case ran more than once, this is the latest."
    if section.baseline_kind == "one-device":
        yield "Baseline: the one-device run, single at 1x1."
    else:
        yield "Baseline: each strategy's smallest run."
    if sources := dict.fromkeys(info.imported for info in infos if info.imported):
        yield f"Imported from {', '.join(sources)}, and not checked by epochbench."
    if any(info.includes_startup for info in infos):
        yield "These times include start-up."
    if any(info.preset == "quick" and info.follows_preset for info in infos):
        yield "The quick preset only checks the set-up."


def _grid(cells: Sequence[Cell]) -> Table:
    strategies = list(dict.fromkeys(cell.strategy for cell in cells))
    grid: dict[str, dict[str, str]] = {}
    for cell in cells:
        time, speedup = _COLUMNS["epoch"](cell), text.speedup(cell.speedup)
        entry = f"{time} ({speedup}x)" if speedup else time or cell.row.info.status
        entry = ", ".join([entry, *(mark for mark in cell.marks if mark in DOUBTS)])
        grid.setdefault(str(cell.row.topology), {})[cell.strategy] = entry
    rows = [
        [topology, *(row.get(s, "not run") for s in strategies)] for topology, row in grid.items()
    ]
    return Table(["topology", *strategies], rows, text_columns=1)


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
