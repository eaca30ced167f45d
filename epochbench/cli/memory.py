"""`epochbench memory`."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from epochbench import text
from epochbench.cli import settings as suite
from epochbench.errors import InputError
from epochbench.plan import cards

if TYPE_CHECKING:
    from epochbench.planner.local import Row


@suite.takes_settings(hidden=("--epochs", "--steps", "--seed", "--threads", "--compile"))
def memory(hardware: suite.Hardware = None, form: suite.Form = "terminal", **typed: object) -> None:
    """Forecast each case's peak memory and whether it fits, with no GPU."""
    from epochbench.planner import local

    as_json = suite.is_json(form)
    given = suite.read(typed)
    with local.opened(given, None if hardware is None else cards.find(hardware)) as planner:
        rows = planner.rows(planner.cases(given))
    print(json.dumps(list(map(_record, rows)), indent=2) if as_json else "\n".join(_lines(rows)))
    if not any(row.estimate for row in rows):
        raise InputError("no case could be forecast.")


def _record(row: "Row") -> dict[str, Any]:
    case, found = row.case, row.estimate
    about = {"id": case.id, **case.settings(), "hardware": row.target.hardware}
    about |= {"memory_capacity_bytes": row.target.capacity_bytes, "reason": row.reason}
    if not found:
        return about | {"peak_memory_bytes": None, "fits": None}
    return about | {
        "peak_memory_bytes": found.peak_bytes,
        **{f"{kind}_bytes": size for kind, size in found.parts.items()},
        "needed_bytes": found.needed_bytes,
        "fits": found.fits,
        "largest_batch": found.largest_batch,
        "sent_bytes": found.sent_bytes,
        "method": "arithmetic",
    }


def _lines(rows: Sequence["Row"]) -> Iterator[str]:
    tables: defaultdict[str, list[Row]] = defaultdict(list)
    for row in rows:
        case = row.case
        settings = [f"{case.batch_mode} batch", *case.phrases("work", "method").values()]
        if case.recipe.takes_context:
            settings.insert(0, case.preset)
        tables[f"{case.model.name} on {row.target.hardware}: {', '.join(settings)}"].append(row)
    for title, found in tables.items():
        yield text.plain(title)
        if lines := [_cells(row) for row in found if row.estimate]:
            yield from text.table(
                list(lines[0]), [[*one.values()] for one in lines], text_columns=2
            )
        for row in (row for row in found if row.reason):
            yield text.plain(f"- {row.case.strategy.name} at {row.case.topology}: {row.reason}")
        yield ""
    yield "These are forecasts for one device, not measurements."
    yield 'The parts are those at the peak. "buffers" includes the engine\'s temporary copies.'
    if any(row.case.device == "cuda" for row in rows):
        yield '"needs" adds CUDA\'s context and fragmentation.'


def _cells(row: "Row") -> dict[str, str]:
    case, found = row.case, row.estimate
    assert found
    verdict = "fits" if found.fits else "does not fit"
    return {
        "strategy": case.strategy.name,
        "topology": str(case.topology),
        "batch": str(case.batch),
        **{kind.replace("_", " "): text.size(size) for kind, size in found.parts.items()},
        "peak": text.size(found.peak_bytes),
        **({"needs": text.size(found.needed_bytes)} if case.device == "cuda" else {}),
        "largest batch": str(found.largest_batch or "none"),
        "sent a step": text.size(found.sent_bytes),
        "": f"{verdict} in {text.size(found.capacity_bytes)}",
    }
