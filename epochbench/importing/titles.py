"""Reads a column's role and unit from its title."""

import re
import shlex
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from epochbench.errors import InputError, unknown

# By role. Of two columns for a strategy, a loss or a time, the earlier spelling is used.
_SPELLINGS = {
    "hardware": "hardware gpu gpu_type gpu_model gpu_name device_name device_type accelerator "
    "machine instance_type system cluster platform",
    "model": "model model_name architecture arch workload",
    "strategy": "strategy parallelism parallel_strategy method name",
    "topology": "topology",
    "nodes": "nodes nnodes node_count",
    "devices_per_node": "devices_per_node gpus_per_node gpu_per_node nproc_per_node "
    "procs_per_node ranks_per_node tasks_per_node ntasks_per_node local_world_size",
    "devices": "devices gpus workers num_workers ngpus ngpu gpu_count device_count total_gpus "
    "total_devices world_size global_world_size replicas ranks",
    "device_ids": "device_ids gpu_ids cuda_visible_devices visible_devices",
    "epochs": "epochs train_epochs max_epochs",
    "epoch_id": "epoch_id epoch",
    "repeat": "repeat rep trial run run_id repetition replicate attempt seed",
    "epoch_time": "epoch_time time_per_epoch epoch_duration",
    "total_time": "total_time total train_runtime total_runtime",
    "time": "time duration runtime run_time elapsed elapsed_time wall_time walltime wall_clock "
    "wall_clock_time",
    "cumulative_time": "cumulative_time",
    "device_time": "device_time",
    "step_time": "step_time time_per_step iteration_time iter_time batch_time",
    "steps_per_second": "steps_per_second",
    "samples_per_second": "samples_per_second throughput",
    "samples_per_second_per_device": "samples_per_second_per_device throughput_per_device",
    "tokens_per_second": "tokens_per_second",
    "tokens_per_second_per_device": "tokens_per_second_per_device",
    "unit": "unit units time_unit",
    "final_loss": "final_loss loss train_loss training_loss",
    "status": "status state outcome success completed finished",
    "failed": "failed oom crashed timed_out out_of_memory",
    "exit_code": "exit_code exitcode return_code returncode rc exit_status",
    "precision": "precision dtype",
    "batch": "batch batch_size bs",
    "batch_per_device": "batch_per_device batch_size_per_device per_device_batch local_batch "
    "per_device_batch_size per_device_train_batch_size local_batch_size bs_per_device micro_batch "
    "micro_batch_size microbatch microbatch_size mbs micro_batch_size_per_device",
    "global_batch": "global_batch global_batch_size gbs global_bs effective_batch "
    "effective_batch_size total_batch total_batch_size batch_size_global batch_size_total",
    "grad_accum": "grad_accum",
    "tensor_parallel": "tensor_parallel",
    "pipeline_parallel": "pipeline_parallel",
    "setting": "setting seq_len seq_length sequence_length max_seq_len max_seq_length "
    "context_length dataset image_size resolution model_size",
}
_ROLES = {word: role for role, words in _SPELLINGS.items() for word in words.split()}
_RANKS = {word: rank for rank, word in enumerate(_ROLES)}
DURATIONS = "epoch_time", "total_time", "time", "cumulative_time", "step_time", "device_time"
WHOLE_RUN = "total_time", "time", "cumulative_time", "device_time"
RATES = tuple(role for role in _SPELLINGS if "_per_second" in role)
TIMES = *DURATIONS, *RATES  # in the order of preference
_UNUSED = "unused"

_UNITS = {
    "us": "us|µs|μs|microseconds?",
    "ms": "ms|msecs?|millis|milliseconds?",
    "s": "s|secs?|seconds?",
    "min": "mins?|minutes?|m|mm?_ss?|min_sec",
    "h": "h|hrs?|hours?|hh?_mm?(?:_ss?)?|h_min",
    "d": "days?",
}
_UNIT = "|".join(f"(?P<{name}>{words})" for name, words in _UNITS.items())
_STEP = "(?:step|it|iter|iteration|batch)"
_SAMPLES = "(?:samples?|images?|imgs?|im|examples?|ex|sequences?|seqs?|frames|sentences)"
# Each rewrite brings a family of titles to one spelling, as `num_gpus` to `gpus`.
_REWRITES = [
    (r"(?:^|_)(?:lower|higher)_is_better", ""),
    (
        r"^(?:avg|average|mean|median)_|_(?:avg|average|mean|median)(?:_of_\d+(?:_runs)?)?(?=_|$)",
        "",
    ),
    (r"^train(?:ing)?_(?=time|throughput|speed|step|epoch_)", ""),
    (r"^total_(?:train(?:ing)?|wall|elapsed)_time", "total_time"),
    (r"per_gpu(?=_|$)", "per_device"),
    (r"^(?:num|n|no|nr|number)_(?:of_)?(?!workers$)(?=gpu|dev|node|rank|repl|epoch|train)", ""),
    (r"^(?:grad(?:ient)?_)?(?:acc(?=_steps)|accum|accumulation|accumulate)(?:_.*)?$", "grad_accum"),
    (r"^(?:grad_acc|gas)$", "grad_accum"),
    (r"^(?:tp|tensor_(?:model_)?parallel(?:ism)?)(?:_size|_degree)?$", "tensor_parallel"),
    (r"^(?:pp|pipeline_(?:model_)?parallel(?:ism)?)(?:_size|_degree)?$", "pipeline_parallel"),
    (r"^(?:total_)?(?:time_)?(?:gpu|device)_(?=hours$|minutes$|seconds$)", "device_time_"),
    (r"^(?:throughput|speed)_per_device_(.+)", r"\1_per_device"),
    (r"^(?:total_|global_)?(?:throughput_|speed_|latency_|train_)?(?:in_)?(.+_per_.+)", r"\1"),
    (rf"^(?:throughput_)?({_SAMPLES}|tokens|tok)_(?:s|sec)(?=$|_per_)", r"\1_per_second"),
    (r"_per_(?:s|sec)(?=$|_per_)", "_per_second"),
    (rf"^{_SAMPLES}_per_second", "samples_per_second"),
    (r"^tok(?:en)?s?_per_second", "tokens_per_second"),
    (rf"^{_STEP}e?s?_per_second", "steps_per_second"),
    (rf"^time_per_{_STEP}(?=_|$)", "step_time"),
    (rf"^(?:time_|step_time_|speed_)?([a-zµμ]+)(?<!time)_per_{_STEP}$", r"step_time_\1"),
    (r"^(?:time_|epoch_time_)?([a-zµμ]+)(?<!time)_per_epoch$", r"epoch_time_\1"),
]


class Column(NamedTuple):
    title: str
    word: str  # the title in one spelling, without its unit
    role: str | None
    unit: str | None = None
    is_overridden: bool = False  # by --column
    rounds: int = 1  # the steps or epochs that a figure is for, as in `s per 100 steps`


Overrides = dict[str, Column]  # from --column, by `_plain` title


def read(title: str, overrides: Overrides) -> Column:
    column = _of_title(title)
    override = overrides.get(_plain(title))
    if override is None:
        return column
    unit = override.unit or column.unit
    return column._replace(role=override.role, unit=unit, is_overridden=True)


def option(column: Column, role: str) -> str:
    return f"--column {shlex.quote(f'{column.title}={role}')}"


def unclear(column: Column, why: str, *roles: str) -> InputError:
    options = " or ".join(option(column, role) for role in roles)
    return InputError(f"the column {column.title!r} {why}. Say what it holds with {options}.")


def preference(column: Column) -> int:
    return -1 if column.is_overridden else _RANKS.get(column.word, len(_RANKS))


def parse_overrides(options: Sequence[str]) -> Overrides:
    overrides = {}
    for option in options:
        title, _, role = (part.strip() for part in option.rpartition("="))
        if not title:
            raise InputError(f"--column {option!r}: write TITLE=ROLE, such as cards=devices.")
        column = _of_title(role)
        if not column.role and role != _UNUSED:
            raise unknown("role", role, [*_SPELLINGS, _UNUSED])
        overrides[_plain(title)] = column._replace(title=title)
    return overrides


def not_among(overrides: Overrides, header: Sequence[str]) -> list[str]:
    return [column.title for key, column in overrides.items() if key not in map(_plain, header)]


def unit(text: str) -> str | None:
    """The unit of time that the text is, such as `min` for `Minutes`."""
    match = re.fullmatch(_UNIT, _plain(text))
    return match.lastgroup if match else None


def _plain(title: str) -> str:
    return re.sub(r"[\W_]+", "_", title[:200].lower().replace("/", " per ")).strip("_")


@lru_cache(maxsize=4096)
def _of_title(title: str) -> Column:
    without_spread = re.sub(r"(?:±|\+/-) ?[^\s()\[\],]*", "", title[:200])
    word = _plain(re.sub("(?<=[a-z]{3})(?=[A-Z][a-z])", " ", without_spread))  # as in EpochTime
    several = re.search(r"_(?:per|for)_([1-9]\d{0,5})_(step|iteration|iter|batch|epoch)e?s", word)
    if several:
        for_one = _of_title(word.replace(several[0], f"_per_{several[2]}"))
        return for_one._replace(title=title, rounds=int(several[1]))
    for pattern, replacement in _REWRITES:
        word = re.sub(pattern, replacement, word)
    if word == "gpu" and re.match(r"(?i)\W*(#|n)", title):  # as in `# GPU` and `n_gpu`
        word = "gpus"
    word = {"gpu_s": "gpus", "node_s": "nodes"}.get(word, word)
    with_unit = re.fullmatch(rf"(?:(.*?)_(?:in_)?)??(?:{_UNIT})", word)
    if not with_unit or word.endswith("_per_second"):
        return Column(title, word, _ROLES.get(word))
    if with_unit[1]:
        word = with_unit[1]
    elif word in ("seconds", "minutes", "hours"):
        word = "time"
    word = {"epoch": "epoch_time", "step": "step_time", "iter": "step_time"}.get(word, word)
    role = _ROLES.get(word)
    return Column(title, word, role if role in DURATIONS else None, with_unit.lastgroup)
