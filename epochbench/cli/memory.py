"""`epochbench memory`."""

import inspect
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from epochbench import text
from epochbench.errors import InputError
from epochbench.plan.options import Options, options_of
from epochbench.plan.parsers import one_of
from epochbench.plan.settings import Settings

if TYPE_CHECKING:
    from epochbench.runner.memory import Row

_WITHOUT_EFFECT = "--epochs", "--steps", "--seed", "--threads", "--compile"


def memory(
    hardware: Annotated[
        str | None,
        Option(metavar="GPU", help="As in a100-80gb, t4 or 48GiB. Default: this machine's device."),
    ] = None,
    form: Annotated[str, Option("--format", help="terminal or json.")] = "terminal",
    **settings: object,
) -> None:
    """Forecast each case's peak memory and whether it fits, with no GPU."""
    from epochbench.runner.memory import cards, forecast

    as_json = one_of(["terminal", "json"])(form) == "json"
    options = Options.read(lambda flag: settings.get(_name(flag)) or None)
    if options.settings.get("compile"):
        raise InputError("compiled code cannot be traced. Remove --compile, for an upper bound.")
    rows = forecast(options.settings, None if hardware is None else cards.find(hardware))
    print(json.dumps(list(map(_record, rows)), indent=2) if as_json else "\n".join(_lines(rows)))
    if not any(row.forecast for row in rows):
        raise InputError("no case could be forecast.")


def _name(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_")


def _with_the_suites_options() -> inspect.Signature:
    *own, _ = inspect.signature(memory).parameters.values()
    for flags, option, _ in options_of(Settings):
        is_hidden = flags[0] in _WITHOUT_EFFECT
        declared = Option(*flags, metavar=option.metavar, help=f"{option.help}.", hidden=is_hidden)
        kind, default = (str | None, None) if option.metavar else (bool, False)
        annotation = Annotated[kind, declared]  # type: ignore[valid-type]
        own.append(own[0].replace(name=_name(flags[0]), annotation=annotation, default=default))
    return inspect.Signature(own)


memory.__signature__ = _with_the_suites_options()  # type: ignore[attr-defined]
memory.__annotations__ = {n: p.annotation for n, p in inspect.signature(memory).parameters.items()}


def _record(row: "Row") -> dict[str, Any]:
    case, found = row.case, row.forecast
    about = {"id": case.id, **case.settings(), "hardware": row.hardware}
    about |= {"memory_capacity_bytes": row.capacity_bytes, "reason": row.reason}
    if not found:
        return about | {"peak_memory_bytes": None, "fits": None}
    return about | {
        "peak_memory_bytes": sum(found.parts.values()),
        **{f"{kind}_bytes": size for kind, size in found.parts.items()},
        "needed_bytes": found.needed_bytes,
        "fits": found.needed_bytes <= row.capacity_bytes,
        "largest_batch": found.largest_batch,
        "sent_bytes": found.sent_bytes,
        "method": found.method,
    }


def _lines(rows: Sequence["Row"]) -> Iterator[str]:
    tables: defaultdict[str, list[Row]] = defaultdict(list)
    for row in rows:
        case = row.case
        settings = [f"{case.batch_mode} batch", *case.phrases("work", "method").values()]
        if case.recipe.takes_context:
            settings.insert(0, case.preset)
        tables[f"{case.model.name} on {row.hardware}: {', '.join(settings)}"].append(row)
    for title, found in tables.items():
        yield text.plain(title)
        if lines := [_cells(row) for row in found if row.forecast]:
            yield from text.table(
                list(lines[0]), [[*one.values()] for one in lines], text_columns=2
            )
        for row in (row for row in found if row.reason):
            yield text.plain(f"- {row.case.strategy.name} at {row.case.topology}: {row.reason}")
        yield ""
    worked_out = (r for r in rows if r.forecast and r.forecast.method == "arithmetic")
    if names := dict.fromkeys(row.case.strategy.name for row in worked_out):
        yield text.plain(
            f"{', '.join(names)}: worked out by arithmetic from one process's step, as the engine "
            "cannot run on fake tensors."
        )
    yield "These are forecasts for one device, not measurements."
    if any(row.case.device == "cuda" for row in rows):
        yield '"needs" adds CUDA\'s context and fragmentation. No real GPU has checked these yet.'


def _cells(row: "Row") -> dict[str, str]:
    case, found = row.case, row.forecast
    assert found
    verdict = "fits" if found.needed_bytes <= row.capacity_bytes else "does not fit"
    return {
        "strategy": case.strategy.name,
        "topology": str(case.topology),
        "batch": str(case.batch),
        **{kind.replace("_", " "): text.size(size) for kind, size in found.parts.items()},
        "peak": text.size(sum(found.parts.values())),
        **({"needs": text.size(found.needed_bytes)} if case.device == "cuda" else {}),
        "largest batch": str(found.largest_batch or "none"),
        "sent a step": text.size(found.sent_bytes),
        "": f"{verdict} in {text.size(row.capacity_bytes)}",
    }
