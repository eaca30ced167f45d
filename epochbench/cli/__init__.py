"""The `epochbench` command. Each subcommand imports what it needs, so that --help is quick."""

import gc
import io
import sys
from typing import Any

import typer
from typer.core import TyperGroup

from epochbench import locations
from epochbench.cli import exporting, importing, machine, memory, plan, reports, runs
from epochbench.errors import CaseFailure, InputError

_GROUPS: dict[str, dict[str, Any]] = {
    "Will it fit, and what will it cost?": {
        "plan": plan.plan,
        "memory": memory.memory,
        "forecast": reports.forecast,
    },
    "Which settings are fastest? First run `pytest bench --strategy auto`.": {
        "export": exporting.export,
        "report": reports.report,
        "import": importing.import_timings,
    },
    "Is my script right, and where does it lose time? Run `pytest bench --script`.": {
        "trace": machine.trace,
        "board": machine.board,
    },
    "Is the cluster healthy, and did we get slower?": {
        "doctor": machine.doctor,
        "compare": runs.compare,
        "pin": runs.pin,
    },
    "Setting up:": {"init": machine.init, "fetch": machine.fetch},
}


class _ByQuestion(TyperGroup):
    """Lists the commands under the question that each helps to answer."""

    # Any, as these are click's classes in older releases of typer, and its own in newer ones.
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for title, names in _GROUPS.items():
            rows = [(name.ljust(width), self.commands[name].help) for name in names]
            formatter.write(f"\n{title}\n")
            with formatter.indentation():
                formatter.write_dl(rows)


app = typer.Typer(
    cls=_ByQuestion,
    help="Tools around the benchmark suite, which itself runs with `pytest bench`.",
    epilog=f"\b\nThe manual begins at {locations.MANUAL}",  # \b: never wrapped
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _commands in _GROUPS.values():
    for _name, _command in _commands.items():
        app.command(_name)(_command)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name must not crash an ASCII terminal
        sys.stdout.reconfigure(errors="backslashreplace")
    gc.set_threshold(100_000)  # reading many saved runs makes many objects and no cycles
    try:
        app()
    except (InputError, CaseFailure) as error:
        sys.exit(f"epochbench: {error}")
