"""Reads a column's role and unit from its title."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from epochbench.errors import InputError, unknown

# By role. Of two columns for a strategy, a loss or a time, the earlier spelling is used.
_SPELLINGS = {
    "hardware": "hardware gpu machine gpu_type gpu_model gpu_name",
    "model": "model",
    "strategy": "strategy name",
    "topology": "topology",
    "nodes": "nodes nnodes node_count",
    "devices_per_node": "devices_per_node gpus_per_node gpu_per_node nproc_per_node "
    "procs_per_node ranks_per_node tasks_per_node ntasks_per_node local_world_size",
    "devices": "devices gpus workers num_workers ngpus gpu_count device_count total_gpus "
    "total_devices world_size global_world_size replicas ranks",
    "epochs": "epochs train_epochs",
    "epoch_id": "epoch_id epoch",
    "epoch_time": "epoch_time avg_epoch_time average_epoch_time mean_epoch_time time_per_epoch",
    "total_time": "total_time total train_runtime",
    "time": "time duration runtime elapsed elapsed_time wall_time",
    "cumulative_time": "cumulative_time",
    "step_time": "step_time avg_step_time time_per_step iteration_time iter_time batch_time",
    "steps_per_second": "steps_per_second",
    "samples_per_second": "samples_per_second throughput",
    "samples_per_second_per_device": "samples_per_second_per_device throughput_per_device",
    "final_loss": "final_loss loss",
    "status": "status state",
    "precision": "precision",
    "batch": "batch batch_size",
    "batch_per_device": "batch_per_device batch_size_per_device per_device_batch local_batch "
    "per_device_batch_size per_device_train_batch_size local_batch_size",
    "global_batch": "global_batch global_batch_size",
}
_ROLES = {word: role for role, words in _SPELLINGS.items() for word in words.split()}
DURATIONS = "epoch_time", "total_time", "time", "cumulative_time", "step_time"
RATES = "steps_per_second", "samples_per_second", "samples_per_second_per_device"
TIMES = *DURATIONS, *RATES  # in the order of preference
_UNUSED = "unused"

_UNITS = {
    "us": "us|µs|μs|microseconds",
    "ms": "ms|msecs?|milliseconds",
    "s": "s|secs?|seconds",
    "min": "mins?|minutes|m|mm?_ss?",
    "h": "h|hrs?|hours|hh?_mm?(?:_ss?)?",
    "d": "days",
}
_UNIT = "|".join(f"(?P<{name}>{words})" for name, words in _UNITS.items())
_STEP = "(?:step|it|iter|iteration|batch)"
# Each rewrite brings a family of titles to one spelling, as `num_gpus` to `gpus`.
_REWRITES = [
    (r"per_gpu\b", "per_device"),
    (r"^per_gpu_", "per_device_"),
    (r"^(?:num|n|no|nr|number)_(?:of_)?(?!workers$)(?=gpu|dev|node|rank|repl|epoch|train)", ""),
    (r"^(?:throughput_|speed_|train_)?(.*)_(?:per_(?:s|sec|second))(?=$|_per_)", r"\1_per_second"),
    (r"^(?:samples|images|imgs?|examples|sequences)_per_second", "samples_per_second"),
    (rf"^{_STEP}e?s?_per_second", "steps_per_second"),
    (rf"^(?:time_)?([a-zµμ]+)(?<!time)_per_{_STEP}$", r"step_time_\1"),
    (r"^(?:time_)?([a-zµμ]+)(?<!time)_per_epoch$", r"epoch_time_\1"),
]


class Column(NamedTuple):
    title: str
    word: str  # the title in one spelling, without its unit
    role: str | None
    unit: str | None = None
    is_overridden: bool = False  # by --column


Overrides = dict[str, Column]  # from --column, by `_plain` title


def read(title: str, overrides: Overrides) -> Column:
    column = _of_title(title)
    override = overrides.get(_plain(title))
    if override is None:
        return column
    unit = override.unit or column.unit
    return column._replace(role=override.role, unit=unit, is_overridden=True)


def preference(column: Column) -> int:
    return -1 if column.is_overridden else list(_ROLES).index(column.word)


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


def _plain(title: str) -> str:
    return re.sub(r"[\W_]+", "_", title[:200].lower().replace("/", " per ")).strip("_")


def _of_title(title: str) -> Column:
    word = _plain(title)
    for pattern, replacement in _REWRITES:
        word = re.sub(pattern, replacement, word)
    if word == "gpu" and re.match(r"(?i)\W*(#|n)", title):  # as in `# GPU` and `n_gpu`
        word = "gpus"
    with_unit = re.fullmatch(rf"(?:(.*?)_(?:in_)?)??(?:{_UNIT})", word)
    if not with_unit:
        return Column(title, word, _ROLES.get(word))
    if with_unit[1]:
        word = with_unit[1]
    elif word in ("seconds", "minutes", "hours"):
        word = "time"
    word = {"epoch": "epoch_time", "step": "step_time"}.get(word, word)
    role = _ROLES.get(word)
    return Column(title, word, role if role in DURATIONS else None, with_unit.lastgroup)
