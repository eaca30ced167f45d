"""`epochbench export`. It needs no torch."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from epochbench.cli.runs import RUN, STORAGE, Storage, warn
from epochbench.errors import InputError


def export(
    run: Annotated[str, Argument(help=RUN)],
    to: Annotated[
        str, Option(metavar="TARGET", help="trainer, accelerate, deepspeed, lightning or fabric.")
    ],
    case: Annotated[
        str | None,
        Option(help="A case's id or strategy. Default: auto, or the fastest verified case."),
    ] = None,
    output: Annotated[Path | None, Option(help="The file to write to.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace that file.")] = False,
    storage: Storage = STORAGE,
) -> None:
    """Write a verified case's settings as the config of your own trainer."""
    from epochbench import exporting, files
    from epochbench.plan.parsers import one_of
    from epochbench.results.storage import saved

    target = one_of(list(exporting.TARGETS))(to)
    record = exporting.select(saved.read(saved.find(run, storage)).records, case)
    config, notes = exporting.export(record, target)
    if output and output.is_file() and not overwrite:
        raise InputError(f"{output} exists. Name another file, or add --overwrite.")
    if output:
        files.write_anywhere(output, config.encode())
    else:
        print(config, end="", flush=True)
    for note in notes:
        warn(note)
