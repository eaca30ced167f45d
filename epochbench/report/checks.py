"""The report's sections on devices, links and storage."""

from collections.abc import Iterator, Sequence

from epochbench import text
from epochbench.report.blocks import Block, Heading, Note, Points, Table
from epochbench.results.check_result import CheckResult

_KINDS = {"within": "within a node", "between": "between two nodes", "whole": "over all nodes"}


def blocks(checks: Sequence[CheckResult], run: str | None = None) -> Iterator[Block]:
    ordered = sorted(checks, key=lambda check: (check.host or "", check.index or 0))
    devices = [check for check in ordered if check.kind == "device"]
    links = [check for kind in _KINDS for check in ordered if check.kind == kind]
    of_run = f", from the run {run}" if run else ""
    if devices:
        yield Heading(f"Devices{of_run}")
        yield from _devices(devices)
    if links:
        yield Heading(f"Links{of_run}")
        yield from _links(links)
    storage = sorted((check for check in ordered if check.is_storage), key=lambda c: not c.host)
    if storage:
        yield Heading(f"Storage{of_run}")
        yield from _storage(storage)


def _devices(devices: Sequence[CheckResult]) -> Iterator[Block]:
    for work in dict.fromkeys(device.work for device in devices if device.work):
        yield Note(f"Work: {work}.")
    yield _verdicts(devices, "devices")
    names = list(dict.fromkeys(name for device in devices for name in device.evidence))
    rows = [
        [
            device.name,
            device.hardware or "-",
            text.duration(device.step_seconds) if device.step_seconds else "-",
            _slowdown(device),
            *(device.evidence.get(name, "-") for name in names),
            device.status,
        ]
        for device in devices
    ]
    caption = "The time of a step of the same work on each device, against devices of its kind."
    yield Table(["device", "hardware", "step", "against peers", *names, ""], rows, 2, caption)


def _links(links: Sequence[CheckResult]) -> Iterator[Block]:
    yield _verdicts(links, "links")
    rows = [
        [
            link.name,
            text.duration(link.latency_seconds) if link.latency_seconds else "-",
            text.rate(link.bus_gb_per_second) if link.bus_gb_per_second else "-",
            _slowdown(link),
            link.status,
        ]
        for link in links
    ]
    caption = "The latency and bus bandwidth of each link, against links of its kind."
    yield Table(["link", "latency", "bus bandwidth", "against peers", ""], rows, 1, caption)
    for kind, where in _KINDS.items():
        timed = [link for link in links if link.kind == kind and link.transfers]
        if timed:
            timed.sort(key=lambda link: -(link.bus_gb_per_second or 0))
            typical = timed[(len(timed) - 1) // 2]
            whose = f", for the median node, {typical.host}" if len(timed) > 1 else ""
            yield Note(f"Time and bus bandwidth {where}{whose}:")
            yield _by_size(typical)


def _storage(parts: Sequence[CheckResult]) -> Iterator[Block]:
    for part in [part for part in parts if part.work][:1]:
        yield Note(f"Work: {part.work}, on {part.evidence.get('file system')}.")
    yield _verdicts(parts, "checks of storage")
    rows = []
    for part in parts:
        rates = [part.write_gb_per_second, part.read_gb_per_second]
        together = part.with_all_nodes
        rates += [together.write_gb_per_second, together.read_gb_per_second] if together else [0, 0]
        shown = [text.rate(rate) if rate else "-" for rate in rates]
        rows.append([part.name, *shown, _slowdown(part), part.status])
    header = [
        "storage",
        "writes",
        "reads",
        "writes with all",
        "reads with all",
        "against peers",
        "",
    ]
    yield Table(header, rows, 1, "Each node's bandwidth alone, and while all nodes use the folder.")
    for why in dict.fromkeys(part.evidence.get("reads may be cached") for part in parts):
        if why:
            yield Note(f"The reads may have come from a cache: {why}.")


def _by_size(link: CheckResult) -> Table:
    entries: dict[tuple[str, str], str] = {}
    for transfer in link.transfers:
        figures = f"{text.duration(transfer.seconds)}, {text.rate(transfer.bus_gb_per_second)}"
        entries[f"{transfer.size_bytes:,}", transfer.collective] = figures
    caption = f"Each collective {_KINDS[link.kind]}, by the size of its message."
    return Table.grid("bytes", entries, "-", caption, text_columns=0)


def _verdicts(parts: Sequence[CheckResult], what: str) -> Points:
    failed = [part for part in parts if part.status not in ("passed", "skipped")]
    passed = sum(part.status == "passed" for part in parts)
    points = [f"{passed} of {len(parts)} {what} passed."]
    points += [f"{part.status.upper()}: {text.plain(part.reason or part.name)}" for part in failed]
    for part in parts:
        if part.status == "skipped" and part.reason:
            points.append(text.plain(f"{part.reason}."))
    without_peers = {part.kind for part in parts if part.rounds and part.slowdown_percent is None}
    if without_peers - {"whole", "all-storage"}:
        points.append("Some have no peers, so only a pinned figure can fail them.")
    if "between" in without_peers:
        points.append("To find which node has the slow link, run on three or more of one kind.")
    return Points(list(dict.fromkeys(points)))


def _slowdown(part: CheckResult) -> str:
    return "-" if part.slowdown_percent is None else f"{part.slowdown_percent:+.1f}% time"
