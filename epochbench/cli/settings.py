"""Gives a command the suite's settings as options."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any

from typer import Option

from epochbench.plan.options import Options, options_of
from epochbench.plan.parsers import one_of
from epochbench.plan.settings import Settings

Command = Callable[..., None]
Hardware = Annotated[
    str | None,
    Option(metavar="GPU", help="As in a100-80gb, t4 or 48GiB. Default: this machine's device."),
]
Form = Annotated[str, Option("--format", help="terminal or json.")]


def takes_settings(*, hidden: Collection[str]) -> Callable[[Command], Command]:
    """They take the place of the command's `**typed`."""

    def add(command: Command) -> Command:
        *parameters, _ = inspect.signature(command).parameters.values()
        for flags, option, _default in options_of(Settings):
            declared = Option(
                *flags, metavar=option.metavar, help=f"{option.help}.", hidden=flags[0] in hidden
            )
            kind, default = (str | None, None) if option.metavar else (bool, False)
            annotation = Annotated[kind, declared]  # type: ignore[valid-type]
            parameters.append(
                parameters[0].replace(name=_name(flags[0]), annotation=annotation, default=default)
            )
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {each.name: each.annotation for each in parameters}
        return command

    return add


def read(typed: Mapping[str, object]) -> dict[str, Any]:
    return Options.read(lambda flag: typed.get(_name(flag)) or None).settings


def is_json(form: str) -> bool:
    return one_of(["terminal", "json"])(form) == "json"


def _name(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_")
