"""The settings from which each rank builds its profiler."""

import re
import shlex
import shutil
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, ValidationError, model_validator

from epochbench import files
from epochbench.errors import InputError, unknown
from epochbench.plan.parsers import Option, any_path, index, list_of
from epochbench.record import Record, first_problem

Detail = Literal["shapes", "memory", "stacks", "flops", "modules"]

# The profiler keeps a cycle in memory, and ten steps with stacks can be gigabytes. The pass also
# measures one step's trace before it starts, which catches a large model within these limits.
MOST_ACTIVE_STEPS = 200
MOST_RECORDED_STEPS = 2_000
MOST_STEPS = 100_000


class Schedule(Record):
    """As in torch.profiler.schedule, but it always ends."""

    skip_first: int = Field(0, ge=0)
    wait: int = Field(2, ge=0)
    warmup: int = Field(1, ge=0)
    active: int = Field(3, ge=1)
    repeat: int = Field(1, ge=0)

    @classmethod
    def parse(cls, text: str) -> Self:
        values: dict[str, int] = {}
        for part in filter(None, re.split(r"[,;\s]+", re.sub(r"\s*=\s*", "=", text))):
            if not (match := re.fullmatch(r"([\w-]+)=(\d{1,12})", part)):
                raise InputError(f"{part!r} is not of the form wait=2,warmup=1,active=3,repeat=1.")
            key = match[1].lower().replace("-", "_")
            if key not in cls.model_fields:
                raise unknown("key", key, cls.model_fields)
            if key in values:
                raise InputError(f"{key} is given twice. Keep one.")
            values[key] = int(match[2])
        try:
            return cls(**values)
        except ValidationError as error:
            raise InputError(f"{first_problem(error)}.") from None

    @property
    def steps(self) -> int:
        return self.skip_first + (self.wait + self.warmup + self.active) * self.repeat

    def opens_cycle(self, step: int) -> bool:
        done = step - self.skip_first
        return done >= 0 and done % (self.wait + self.warmup + self.active) == 0

    @model_validator(mode="after")
    def _is_bounded(self) -> Self:
        if self.repeat == 0:
            raise InputError("repeat=0 means for ever, which would fill the disk. Use 1 or more.")
        if self.active > MOST_ACTIVE_STEPS or self.active * self.repeat > MOST_RECORDED_STEPS:
            raise InputError(
                f"this would fill memory or disk. The limits are {MOST_ACTIVE_STEPS} active steps "
                f"a cycle and {MOST_RECORDED_STEPS:,} in all."
            )
        if self.steps > MOST_STEPS:
            raise InputError(f"this takes {self.steps:,} steps, and the limit is {MOST_STEPS:,}.")
        return self


class Handler(Record):
    """A user's function, called with the torch profiler at the end of each cycle."""

    path: Path
    function: str

    @classmethod
    def parse(cls, text: str) -> Self:
        file, _, function = text.strip().rpartition(":")
        if not file or not function.isidentifier():
            raise InputError(f"{text!r} is not of the form file.py:function.")
        path = Path(file).expanduser().resolve()
        if not path.is_file():
            raise InputError(f"there is no file {path}. Check the path.")
        if function not in files.decode(files.read_bytes(path, limit_mib=64), errors="replace"):
            raise InputError(f"{path} defines no function {function}.")
        return cls(path=path, function=function)


def _details(text: str) -> frozenset[str]:
    names = {name for name in re.split(r"[,\s]+", text.lower()) if name} - {"none"}
    for name in names - set(get_args(Detail)):
        raise unknown("detail", name, [*get_args(Detail), "none"])
    return frozenset(names)


def _nsys_arguments(text: str) -> tuple[str, ...]:
    try:
        return tuple(shlex.split(text))
    except ValueError as error:
        raise InputError(f"{text!r}: {error}.") from None


class Profiler(Record):
    # fmt: off
    trace: Annotated[bool, Option(
        None, bool, "Trace a few steps of each case with torch.profiler", flags=("--profiling",),
    )] = False
    schedule: Annotated[Schedule, Option(
        "STEPS", Schedule.parse, "As in torch.profiler.schedule. The pass takes that many steps",
        "skip_first=0,wait=2,warmup=1,active=3,repeat=1", ("--prof-schedule",))] = Schedule()
    details: Annotated[frozenset[Detail], Option(
        "LIST", _details, "shapes, memory, stacks, flops, modules (with stacks), or none", "memory",
        ("--prof-with",))] = frozenset({"memory"})
    ranks: Annotated[frozenset[int] | None, Option(
        "LIST", list_of(index), "The ranks to profile", "all", ("--prof-ranks",))] = None
    handler: Annotated[Handler | None, Option(
        "FILE:FUNCTION", Handler.parse, "Call this with the torch profiler after each cycle",
        flags=("--prof-handler",))] = None
    folder: Annotated[Path | None, Option(
        "DIR", any_path, "Write to DIR/RUN/CASE", "the case's profile folder",
        ("--prof-dir", "--prof_dir"))] = None
    tensorboard: Annotated[bool, Option(
        None, bool, "Also write the traces in TensorBoard's layout", flags=("--ptensorboard",),
    )] = False
    memory_debug: Annotated[bool, Option(
        None, bool, "Log memory after forward, backward and the optimizer step")] = False
    # Its extra arguments, or None for no such pass. `nsys_args` is only the option for them.
    nsys: Annotated[tuple[str, ...] | None, Option(
        None, lambda _: (), "Run one more pass under Nsight Systems. It needs no root")] = None
    nsys_args: Annotated[tuple[str, ...], Option(
        "ARGS", _nsys_arguments, "As in --nsys-args='--trace=cuda,nvtx,osrt'. Implies --nsys",
        "none")] = ()
    # fmt: on

    @classmethod
    def from_options(cls, given: dict[str, Any]) -> Self:
        if "nsys_args" in given:
            given["nsys"] = given.pop("nsys_args")
        if "nsys" in given:
            nsys_command((), Path())  # raises now, before any training, if there is no nsys
        # Beside --nsys or --memory-debug, a schedule, ranks and a folder are for that pass.
        passes = given.keys() & {"nsys", "memory_debug"}
        others = given.keys() - (passes and {*passes, "schedule", "ranks", "folder"})
        return cls(**given | {"trace": bool(others)})

    @property
    def is_on(self) -> bool:
        return self.trace or self.memory_debug or self.nsys is not None

    def covers(self, rank: int) -> bool:
        return self.ranks is None or rank in self.ranks


def nsys_command(extra: tuple[str, ...], output: Path) -> tuple[str, ...]:
    """What goes in front of a rank's command. Sampling is off, as it would need root."""
    if not (nsys := shutil.which("nsys")):
        raise InputError(
            "--nsys: nsys is not on PATH. Install Nsight Systems, or load your cluster's module."
        )
    ours = {
        ("--trace", "-t"): "cuda,nvtx",
        ("--sample", "-s"): "none",
        ("--cpuctxsw",): "none",
        ("--force-overwrite", "-f"): "true",
        ("--output", "-o"): str(output).replace("%", "%%"),
    }
    given = {argument.partition("=")[0] for argument in extra}
    defaults = [f"{names[0]}={value}" for names, value in ours.items() if not given & set(names)]
    return nsys, "profile", *defaults, *extra
