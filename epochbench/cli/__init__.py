"""The `epochbench` command. Each subcommand imports what it needs, so that --help is quick."""

import gc
import io
import sys

import typer

from epochbench import locations
from epochbench.cli import exporting, importing, machine, memory, plan, reports, runs
from epochbench.errors import CaseFailure, InputError

app = typer.Typer(
    help="Tools around the benchmark suite, which itself runs with `pytest bench`.",
    epilog=f"\b\nThe manual begins at {locations.MANUAL}",  # \b: never wrapped
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _command in (machine.init, machine.fetch, machine.doctor, reports.report, reports.forecast):
    app.command()(_command)
app.command()(plan.plan)
app.command()(memory.memory)
app.command()(runs.compare)
app.command()(runs.pin)
app.command()(exporting.export)
app.command("import")(importing.import_timings)
app.command()(machine.trace)
app.command()(machine.board)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name must not crash an ASCII terminal
        sys.stdout.reconfigure(errors="backslashreplace")
    gc.set_threshold(100_000)  # reading many saved runs makes many objects and no cycles
    try:
        app()
    except (InputError, CaseFailure) as error:
        sys.exit(f"epochbench: {error}")
