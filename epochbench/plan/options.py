"""All that a run was asked for: its cases' settings, and the options declared here."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field

from epochbench.errors import InputError
from epochbench.plan import parsers as parse
from epochbench.plan import variants
from epochbench.plan.parsers import Option
from epochbench.plan.profiler import Profiler
from epochbench.plan.script import Script, parse_each
from epochbench.plan.script import parse as parse_scripts
from epochbench.plan.settings import OPTIONAL, Settings
from epochbench.record import Record, declared


# fmt: off
class _Scripts(Record):
    script: Annotated[list[Script] | None, Option(
        "COMMAND", list, 'Time and check a script as it is: "train.py --lr 3e-4". '
        "Give it again for another", repeats=True)] = None
    vary: Annotated[None, Option(  # `read` moves its values into the scripts, which mask secrets
        "NAME=A,B", variants.parse, "Fill {NAME} in the script's command with each value, and "
        "rank them. Give it again for another name", repeats=True)] = None
    allow_writes: Annotated[list[Path] | None, Option(
        "PATH", parse.existing_paths, "Let a script change this file or folder for real. "
        "Give it again for another", repeats=True)] = None


class _Assertions(Record):
    min_speedup: Annotated[float | None, Option(
        "X", parse.amount, "Fail a case whose speedup is lower")] = None
    max_epoch_seconds: Annotated[float | None, Option(
        "S", parse.positive, "Fail a case whose average epoch is longer")] = None
    expectations: Annotated[Path | None, Option(
        "FILE", parse.existing_path, "Bounds by hardware and case, up to 1 MiB",
        "expectations.toml beside the test")] = None
    require_expectations: Annotated[bool, Option(
        None, bool, "For CI: refuse to run a case that has no entry in that file")] = False
    require_verified: Annotated[bool, Option(
        None, bool, "Fail a case that is approximate or not verified")] = False


class _Acceptance(Record):
    device_seconds: Annotated[float | None, Option(
        "S", parse.positive, "How long the devices work", "120 on CUDA, 10 on CPU")] = None
    device_tolerance: Annotated[float, Option(
        "PERCENT", parse.percent, "How much slower than its peers a device may be")] = 10
    link_tolerance: Annotated[float, Option(
        "PERCENT", parse.percent, "How much slower than its peers a link may be")] = 50
    storage_size: Annotated[int, Option(
        "SIZE", parse.memory, "How much each node writes and reads", "1GiB")] = 2**30
    storage_tolerance: Annotated[float, Option(
        "PERCENT", parse.percent, "How much slower than its peers a node's storage may be")] = 50


class _Checkpoints(Record):
    checkpoint_dir: Annotated[Path | None, Option(
        "DIR", parse.existing_path, "A folder on the file system to try. All nodes must see it",
        "the results folder")] = None
    script_resume: Annotated[list[Script] | None, Option(
        "COMMAND", parse_each, 'The command that resumes --script: "train.py --restore". Give one '
        "for each", "the same command", repeats=True)] = None


class _Running(Record):
    repeats: Annotated[int, Option(
        "N", parse.count, "Time each case N times, in fresh processes")] = 1
    trials: Annotated[int, Option(
        "N", parse.count, "The most trials in a search of --strategy auto")] = 16
    peak_tflops: Annotated[float | None, Option(
        "X", parse.positive, "One device's dense peak, for MFU", "published or measured")] = None
    results_dir: Annotated[Path, Option(
        "DIR", parse.any_path, "For each case's result and logs. All nodes must see it", "results",
    )] = Field(default_factory=lambda: Path("results").resolve())
    resume: Annotated[bool, Option(
        None, bool, "Run only the cases that the --benchmark-save run still lacks")] = False
    case_timeout: Annotated[float | None, Option(
        "S", parse.positive, "Stop a case after this many seconds")] = None
    hang_timeout: Annotated[float, Option(
        "S", parse.positive, "Stop a case that makes no progress for this many seconds")] = 60
    cold_start: Annotated[bool, Option(
        None, bool, "Start each rank in a new interpreter, for libraries that cannot fork")] = False
# fmt: on


class Options(_Scripts, _Assertions, _Acceptance, _Checkpoints, _Running):
    settings: dict[str, Any] = Field(default_factory=dict)  # those that were given
    profiler: Profiler = Profiler()

    @classmethod
    def read(cls, typed: Callable[[str], object]) -> Self:
        """`typed` gives what the command line has for a flag, or None."""
        given: dict[str, Any] = {}
        for model in _DECLARATIONS:
            for name in declared(model, Option):
                if (value := read_one(model, name, typed)) is not None:
                    given[name] = value
        settings = {name: given.pop(name) for name in Settings.model_fields if name in given}
        if "script" in given and (stray := sorted(settings.keys() - _OF_SCRIPTS)):
            raise InputError(
                f"--{stray[0].replace('_', '-')} cannot be used with --script, as a script chooses "
                "that itself. Remove it, or pass the script its own option inside the quotes."
            )
        for name in ("allow_writes", "vary"):
            if name in given and "script" not in given:
                raise InputError(f"--{name.replace('_', '-')} applies only to --script. Remove it.")
        if "script" in given:
            given["script"] = _scripts(given["script"], given.pop("vary", {}))
        resumes = given.get("script_resume")
        if resumes and len(resumes) != len(given.get("script", ())):
            raise InputError(
                "give --script-resume once for each --script, in the same order, and no --vary."
            )
        profiling = {name: given.pop(name) for name in Profiler.model_fields if name in given}
        scripts = (source.script for source in given.get("script", ()))
        if profiling.keys() & {"nsys", "nsys_args"} and any(script.secrets for script in scripts):
            raise InputError(
                "--nsys would store the secret in --script's arguments, as its report holds the "
                "node's command lines. Have the script read the secret from a file."
            )
        return cls(settings=settings, profiler=Profiler.from_options(profiling), **given)


_OF_SCRIPTS = {"device", "topology", "threads", "steps", "memory_limit"}  # the settings that apply
_DECLARATIONS = _Scripts, Settings, _Assertions, _Acceptance, _Checkpoints, Profiler, _Running

# The groups of `pytest --help` and of docs/usage.md. A group has the flags that it names, and all
# options of the classes that it names, except those whose flags another group names.
_GROUPS: dict[str, tuple[str | type[Record], ...]] = {
    "what most runs need (a comma LIST adds an axis)": (
        "--model", "--strategy", "--topology", "--preset", "--steps",
    ),
    "will it fit? (see also `epochbench plan`)": (
        "--batch", "--memory-limit", "--grad-accum", "--activation-checkpointing",
    ),
    "which settings are fastest? (see also --strategy auto)": (
        "--trials", "--precision", "--compile", "--deepspeed-config",
    ),
    "is my script right? (it runs as it is)": (_Scripts, "--script-resume"),
    "where does it lose time? (a pass of its own, after the timed epochs)": (
        Profiler, "--peak-tflops",
    ),
    "is the cluster healthy? (bench/test_devices.py and the tests beside it)": (
        _Acceptance, _Checkpoints,
    ),
    "did we get slower? (see also `epochbench compare` and `epochbench pin`)": (
        "--repeats", _Assertions,
    ),
    "other settings of a case": (Settings,),
    "running": (_Running,),
}  # fmt: skip


def _scripts(commands: list[str], axes: variants.Axes) -> list[Script]:
    try:
        return parse_scripts(commands, axes)
    except InputError as error:
        raise InputError(f"--script: {error}") from None


# An option's flags, its declaration, and its default in words.
Described = tuple[tuple[str, ...], Option, str | None]


def groups() -> dict[str, list[Described]]:
    """Every option, under the title of the question that it helps to answer."""
    by_flag = {option[0][0]: option for model in _DECLARATIONS for option in options_of(model)}
    named = {member for members in _GROUPS.values() for member in members}
    grouped: dict[str, list[Described]] = {title: [] for title in _GROUPS}
    for title, members in _GROUPS.items():
        for member in members:
            if isinstance(member, str):
                grouped[title].append(by_flag[member])
            else:
                grouped[title] += [each for each in options_of(member) if each[0][0] not in named]
    return grouped


def options_of(model: type[Record]) -> list[Described]:
    found = declared(model, Option)
    return [
        (found[name].flags_for(name), found[name], _default(model, name, found[name]))
        for name in sorted(found, key=lambda name: name in OPTIONAL)
    ]


def _default(model: type[Record], name: str, option: Option) -> str | None:
    value = model.model_fields[name].default
    return option.default or (str(value) if option.metavar and value is not None else None)


def read_one(model: type[Record], name: str, typed: Callable[[str], object]) -> Any:
    option = declared(model, Option)[name]
    flag = option.flags_for(name)[0]
    try:
        return None if (text := typed(flag)) is None else option.parse(text)
    except InputError as error:
        raise InputError(f"{flag}: {error}") from None
