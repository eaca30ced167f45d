"""`epochbench import`."""

import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from epochbench import files, text
from epochbench.cli.runs import STORAGE, Storage, warn
from epochbench.errors import InputError
from epochbench.plan.parsers import one_of

_IF_NONE = "If the file has none."
_Text = Annotated[str | None, Option(help=_IF_NONE)]
_Count = Annotated[int | None, Option(min=1, max=99_999_999, help=_IF_NONE)]


def import_timings(
    paths: Annotated[list[Path], Argument(metavar="FILE...", help="CSV or Markdown.")],
    name: Annotated[str, Option(help="The saved run's name.")],
    column: Annotated[
        list[str] | None,
        Option(metavar="TITLE=ROLE", help="What a column holds, as in cards=devices."),
    ] = None,
    model: Annotated[str | None, Option(help=f"{_IF_NONE} Default: NAME.")] = None,
    hardware: _Text = None,
    strategy: _Text = None,
    devices_per_node: _Count = None,
    epochs: _Count = None,
    batch: _Count = None,
    batch_mode: Annotated[str | None, Option(help="global or per-device.")] = None,
    includes_startup: Annotated[
        bool, Option("--includes-startup", help="The times are of whole processes.")
    ] = False,
    decimal: Annotated[
        str | None, Option(help="The decimal mark, if it is unclear: . or ,")
    ] = None,
    storage: Storage = STORAGE,
) -> None:
    """Turn tables of timings from elsewhere into a saved run, marked as imported."""
    from epochbench.importing import document, keys, tables, timings
    from epochbench.results.storage import saved
    from epochbench.results.storage.benchmark_private import folder_in
    from epochbench.results.storage.writer import save_as_next, strict_json

    if not re.fullmatch(r"[^\\/:*?<>|\0-\x1f]{1,100}", name):
        raise InputError(r"--name needs 1 to 100 characters, and none of \ / : * ? < > |")
    if decimal not in (None, ".", ","):
        raise InputError("--decimal is either . or ,")
    options = {"model": model, "hardware": hardware, "strategy": strategy, "epochs": epochs}
    options |= {"devices_per_node": devices_per_node, "batch": batch}
    stated = [role for role, value in options.items() if value]
    found = tables.read(paths, column or [], set(stated))
    for role in stated:
        if all(role in table.columns for table in found):
            raise InputError(f"{paths[0]} has a {role} column. Remove --{role.replace('_', '-')}.")
    given = keys.Given(
        model=model or name,
        hardware=hardware or f"the hardware of {name}",
        strategy=strategy,
        devices_per_node=devices_per_node,
        epochs=epochs,
        batch=batch,
        batch_mode=batch_mode and one_of(["global", "per-device"])(batch_mode),
        decimal=decimal,
    )
    cases = timings.read(found, given)
    content = strict_json(document.build(cases, includes_startup=includes_startup))
    if len(content) > saved.LARGEST_MIB * files.MIB:
        raise InputError(f"the run would be over the limit of {saved.LARGEST_MIB} MiB. Split it.")
    path = save_as_next(folder_in(storage), name, content)

    for reading, table in {tuple(table.reading()): table for table in reversed(found)}.items():
        print(text.plain(f"The columns of {table.path}:"))
        print("\n".join(f"  {text.plain(line)}" for line in reading))
    for table in found:
        for kind, lines in table.left_out.items():
            if lines:
                listed = ", ".join(map(str, list(dict.fromkeys(lines))[:20]))
                warn(f"{table.path}: these rows were left out as {kind}: {listed}")
    for assumed in dict.fromkeys(filter(None, (keys.assumed_topology(t, given) for t in found))):
        warn(f"assumed {assumed}. If that is wrong, import again with --devices-per-node.")
    print(f"Imported {len(cases)} cases as {path}")
