"""The command-line options: their help, their defaults, and how each is read."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import pytest

from epochbench import locations
from epochbench.errors import InputError
from epochbench.launch.launcher import DEFAULT_HANG_SECONDS
from epochbench.plan import options as parse
from epochbench.plan import profiler
from epochbench.plan.case import BatchMode, Device, Precision
from epochbench.plan.options import Options, list_of, one_of
from epochbench.plan.source import find_model, find_strategy, names_in
from epochbench.plan.topology import Topology
from epochbench.workload import Preset

_STRATEGIES = "single,dataparallel,ddp,fsdp,deepspeed_zero1,deepspeed_zero2,deepspeed_zero3"


@dataclass(frozen=True)
class _Option:
    flag: str
    metavar: str | None  # None: a switch
    read: Callable[[Any], object]
    help: str
    default: str | None = None
    alias: str | None = None

    @property
    def name(self) -> str:
        return self.flag.removeprefix("--").replace("-", "_")


def _names(folder: Path) -> str:
    return ", ".join(names_in(folder)) + ", or the path of a Python file"


# fmt: off
_GROUPS = {
    "epochbench: the cases (a comma LIST adds an axis)": [
        _Option("--model", "LIST", parse.sources(find_model),
                f"{_names(locations.MODELS)}. Default: all built-in models."),
        _Option("--strategy", "LIST", parse.sources(find_strategy),
                f"{_names(locations.STRATEGIES)}. Default: {_STRATEGIES.replace(',', ', ')}.",
                _STRATEGIES),
        _Option("--device", "LIST", list_of(one_of(get_args(Device))),
                "cpu, cuda. Default: cuda where there is a GPU."),
        _Option("--topology", "LIST", list_of(Topology.parse),
                "NxD, for N nodes with D devices each. Default: doubling up to the allocation."),
        _Option("--epochs", "LIST", list_of(parse.count), "Default: the workload's."),
        _Option("--batch", "LIST", list_of(parse.batch),
                "Numbers, or max: the largest that fits. Default: the workload's."),
        _Option("--precision", "LIST", list_of(one_of(get_args(Precision))),
                "fp32, tf32, bf16, fp16. Default: fp32.", "fp32"),
        _Option("--grad-accum", "LIST", list_of(parse.count),
                "Take each step's batch in this many parts. Default: 1.", "1"),
        _Option("--seed", "LIST", list_of(lambda text: parse.count(text, least=0)),
                "For the weights, the order of samples and dropout. Default: 0.", "0"),
    ],
    "epochbench: the work": [
        _Option("--preset", "NAME", one_of(get_args(Preset)),
                "quick, standard or full. Default: quick on CPU, standard on CUDA."),
        _Option("--batch-mode", "MODE", one_of(get_args(BatchMode)),
                "global or per-device. Default: global for quick, else per-device."),
        _Option("--steps", "N", parse.count, "Cut an epoch to N of the baseline's steps."),
        _Option("--threads", "N", parse.count,
                "Threads a rank. Default: a node's cores over its most ranks."),
        _Option("--memory-limit", "SIZE", parse.memory,
                "Hold each device to this much, such as 16GiB."),
        _Option("--data", "PATH", parse.existing_path, "Real data. Default: generated data."),
        _Option("--tokenizer", "DIR", parse.existing_path,
                "A folder with the tokenizer and weights for bert_qa on --data."),
        _Option("--activation-checkpointing", None, bool,
                "Recompute each block's activations in the backward pass."),
        _Option("--compile", None, bool, "Train through torch.compile."),
        _Option("--deepspeed-config", "FILE", parse.json_object,
                "DeepSpeed JSON to lay over epochbench's own."),
    ],
    "epochbench: what is asserted": [
        _Option("--min-speedup", "X", parse.amount, "The least speedup over the baseline."),
        _Option("--max-epoch-seconds", "S", parse.positive, "The longest average epoch."),
        _Option("--expectations", "FILE", parse.existing_path,
                "Bounds by hardware. Default: expectations.toml beside the test."),
        _Option("--require-expectations", None, bool,
                "For CI: refuse to run a case that no entry of that file covers."),
    ],
    "epochbench: accepting a cluster (bench/test_devices.py, bench/test_links.py)": [
        _Option("--device-seconds", "S", parse.positive,
                "How long the devices work. Default: 120 on CUDA, 10 on CPU."),
        _Option("--device-tolerance", "PERCENT", parse.percent,
                "How much longer than its peers a device may take. Default: 10.", "10"),
        _Option("--link-tolerance", "PERCENT", parse.percent,
                "How much longer than its peers a link may take. Default: 50.", "50"),
    ],
    "epochbench: profiling (a pass of its own, after the timed epochs)": [
        _Option("--profiling", None, bool, "Trace a few steps of each case with torch.profiler."),
        _Option("--prof-schedule", "STEPS", profiler.Schedule.parse,
                "Default: skip_first=0,wait=2,warmup=1,active=3,repeat=1."),
        _Option("--prof-with", "LIST", profiler.details,
                "shapes, memory, stacks, flops, modules, or none. Default: memory."),
        _Option("--prof-ranks", "LIST", list_of(lambda text: parse.count(text, least=0)),
                "The ranks to profile. Default: all."),
        _Option("--prof-handler", "FILE:FUNCTION", profiler.Handler.parse,
                "Call this with the profiler after each cycle."),
        _Option("--prof-dir", "DIR", parse.any_path,
                "Write to DIR/RUN/CASE. Default: the case's profile folder.", alias="--prof_dir"),
        _Option("--ptensorboard", None, bool, "Also write the traces in TensorBoard's layout."),
        _Option("--memory-debug", None, bool, "Log memory after each phase of a step."),
        _Option("--nsys", None, bool, "Run a pass under Nsight Systems."),
        _Option("--nsys-args", "ARGS", profiler.nsys_arguments,
                "For `nsys profile`, as in --nsys-args='--trace=cuda,nvtx,osrt'. Implies --nsys."),
        _Option("--peak-tflops", "X", parse.positive, "One device's dense peak, for MFU."),
    ],
    "epochbench: running": [
        _Option("--repeats", "N", parse.count,
                "Time each case N times in fresh processes. Default: 1.", "1"),
        _Option("--results-dir", "DIR", parse.any_path,
                "For each case's result and logs. All nodes must see it. Default: results.",
                "results"),
        _Option("--resume", None, bool, "Run only what the --benchmark-save run still lacks."),
        _Option("--case-timeout", "S", parse.positive, "End a case after this many seconds."),
        _Option("--hang-timeout", "S", parse.positive,
                f"End a case whose steps stop for this long. Default: {DEFAULT_HANG_SECONDS}.",
                str(DEFAULT_HANG_SECONDS)),
        _Option("--cold-start", None, bool,
                "Start each rank in a new interpreter, for libraries that cannot be forked."),
    ],
}
# fmt: on
_OPTIONS = {option.name: option for group in _GROUPS.values() for option in group}


def declare(parser: pytest.Parser) -> None:
    for title, options in _GROUPS.items():
        group = parser.getgroup(title)
        for option in options:
            takes: dict[str, Any] = (
                {"metavar": option.metavar} if option.metavar else {"action": "store_true"}
            )
            flags = filter(None, [option.flag, option.alias])
            group.addoption(*flags, dest=f"epochbench_{option.name}", help=option.help, **takes)


def read_one(config: pytest.Config, name: str) -> Any:
    option = _OPTIONS[name]
    given = config.getoption(f"epochbench_{name}")
    text = option.default if given is None else given
    try:
        return None if text is None else option.read(text)
    except InputError as error:
        raise InputError(f"{option.flag}: {error}") from None


def read(config: pytest.Config) -> Options:
    values = {name: read_one(config, name) for name in _OPTIONS}
    profiling = _take_profiler(values)
    return Options(profiler=profiling, **values)


def _take_profiler(values: dict[str, Any]) -> profiler.Profiler:
    fields = {
        "prof_schedule": "schedule",
        "prof_with": "details",
        "prof_ranks": "ranks",
        "prof_handler": "handler",
        "prof_dir": "folder",
    }
    given = {
        field: value for name, field in fields.items() if (value := values.pop(name)) is not None
    }
    switches = ("profiling", "ptensorboard", "memory_debug", "nsys")
    asked, tensorboard, memory_debug, nsys = (bool(values.pop(name)) for name in switches)
    if (extra := values.pop("nsys_args")) is not None or nsys:
        given["nsys"] = extra or ()
        profiler.nsys_command((), Path())  # raises now, before any training, if there is no nsys
    # Beside --nsys or --memory-debug, a schedule, ranks and a folder are for that pass.
    shared = {"schedule", "ranks", "folder", "nsys"} if memory_debug or "nsys" in given else set()
    trace = asked or tensorboard or bool(given.keys() - shared)
    return profiler.Profiler(
        trace=trace, tensorboard=tensorboard, memory_debug=memory_debug, **given
    )
