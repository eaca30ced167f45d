"""Decides what becomes of a column whose title is not known.

It is left out only where that cannot change what a row means. Otherwise it is used or refused.
"""

import re
from collections.abc import Sequence

from epochbench.importing import captions, cells, names, sizes, statuses, titles
from epochbench.importing.titles import Column, unclear


def _words(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?:^|_)(?:{pattern})(?:_|$)")


# What a run produced, and what does not bear on its speed.
_RESULT = _words(
    r"speed_?up|efficiency|eff|scaling|ratio|relative|vs|mem|memory|v?ram|[gm]i?b|rss|cost|price|usd"
    r"|eur|acc|accuracy|top_?[15]|f1|bleu|ppl|perplexity|loss|score|std|stdev|stddev|sd|sem|var|ci"
    r"|min|max|p\d\d|util|utili[sz]ation|mfu|hfu|t?flops?|flos|power|watts?|energy|k?wh|temp"
    r"|temperature|time|duration|latency|overhead|throughput|per_second|hours|lr|learning_rate"
    r"|per_epoch|runs|repeats|trials"
)
_LABEL = _words(
    r"id|jobid|job|jobname|uuid|index|idx|row|unnamed|date|day|timestamp|created|start|started|end"
    r"|submit|user|author|owner|who|commit|sha|log|logs|url|link|path|file|nodelist|name|no|nr"
)
_NOTE = _words(r"notes?|comments?|remarks?|description|details|info|observations?")
_HOST = _words(r"host|hostname|node|server")
_VERSION = _words(r"version|torch|pytorch|cuda|nccl|python|driver|ids|visible")
_MAY_SCALE = _words(r"accum\w*|micro_?batches|units?|scale|multiplier|per|basis|metric|measure")
_OTHER_COUNT = _words(
    r"cpus?|cores|threads|layers|heads|classes|warm_?up|iters|iterations|mem|memory|v?ram|gi?b|runs"
    r"|repeats|trials|steps"
)
_SWITCHES = "true", "false", "yes", "no", "on", "off"
_PRECISION = re.compile(r"(?i)(?:b?fp?|tf|b?float|int)(?:8|16|32|64)(?:-\w+)?")
_DATE = re.compile(r"\d{1,4}[-./]\d{1,2}[-./]\d{1,4}(?:[ T].*)?")


def role_by_values(column: Column, column_cells: Sequence[str]) -> str | None:
    """As `network` holds models if it holds resnet50 and vit_l."""
    values = {cell for cell in column_cells if not cells.is_missing(cell)}
    is_complete = all(column_cells)
    if not values or _NOTE.search(column.word) or _LABEL.search(column.word):
        return None
    if all(titles.unit(value) or _is_measure(value) for value in values):
        return None if _RESULT.search(column.word) else "unit"
    if all(len(value) > 3 or value.lower() in ("ok", "oom") for value in values):
        endings = [statuses.read(value) for value in values]
        is_boolean = any(value.lower() in ("true", "false") for value in values)
        if all(endings) and not is_boolean and not all(map(names.is_strategy, values)):
            return "status"
    if not is_complete:
        return None
    if all(map(_PRECISION.fullmatch, values)):
        return "precision"
    if _RESULT.search(column.word):
        return None
    rests = {sizes.find(value).rest for value in values} - {""}
    return names.role_of(rests) if rests else "topology"


def _is_measure(value: str) -> bool:
    return "/" in value and titles.read(value, {}).role in titles.TIMES


def shows_decimal_mark(column: Column) -> bool:
    return not _VERSION.search(column.word)


def is_result(column: Column, column_cells: Sequence[str]) -> bool:
    """Whether it may differ between two repeats of one run."""
    values = {cell for cell in column_cells if not cells.is_missing(cell)}
    if not values:
        return True
    if _LABEL.search(column.word) and not column.word.endswith("name"):
        return True
    if all(map(_DATE.fullmatch, values)) and not _VERSION.search(column.word):
        return True
    if _is_row_number(column_cells) and _is_untitled(column):
        return True
    figures = {value for value in values if cells.is_figure(value)}
    if not figures or not all(map(statuses.read, values - figures)):
        return False
    if _RESULT.search(column.word) or (column.unit and column.word != column.title.lower()):
        return not re.search(r"len|steps|tokens$|size|limit|cap|bucket", column.word)
    # A setting is a whole number, or as round as 0.5.
    is_uneven = (
        not re.fullmatch(r"\d+ ?[a-zA-Z]*", value) and len(re.sub(r"\D", "", value).strip("0")) > 2
        for value in figures
    )
    is_size = any(re.fullmatch(r"[\d.]+ ?[BMK]", value, re.IGNORECASE) for value in values)
    is_measured = any(is_uneven) and len(values) > len(column_cells) / 2 and not is_size
    return is_measured and not _VERSION.search(column.word)


def require_harmless(column: Column, column_cells: Sequence[str], roles: Sequence[str]) -> None:
    """`roles` are those of the table's other columns."""
    values = list(dict.fromkeys(cell for cell in column_cells if not cells.is_missing(cell)))
    shown = ", ".join(repr(value[:30]) for value in values[:3])
    is_note = _NOTE.search(column.word) or _LABEL.search(column.word)
    if not values:
        return
    if _MAY_SCALE.search(column.word) and not _RESULT.search(column.word) and values != ["1"]:
        why = f"may scale the figures, as it holds {shown}"
        raise unclear(column, why, "unit", "grad_accum", "unused")
    # Even where it never varies, a small count may multiply the batch or divide the devices.
    is_small_count = len(values) == 1 and values[0].isdecimal() and 1 < int(values[0][:3]) <= 64
    counted = re.sub(r"^(?:n|num|peak|gpu)_|_(?:gi?b|per_\w+)$|(?<=warmup)_steps", "", column.word)
    derives_batch = "batch_per_device" in roles and "global_batch" not in roles
    if is_small_count and derives_batch and not (is_note or _OTHER_COUNT.fullmatch(counted)):
        why = f"may change the global batch, as it holds {shown}"
        raise unclear(column, why, "grad_accum", "tensor_parallel", "unused")
    for role, found_in in ("model", names.models_in), ("hardware", names.hardware_in):
        mentions = {found_in(cell) for cell in column_cells if not cell.isdigit()}
        if not any(mentions) or len(mentions) == 1:
            continue
        if role not in roles or _NOTE.search(column.word):
            raise unclear(
                column, f"names a {role} in some rows: {shown}", role, "setting", "unused"
            )
    if is_note and captions.read(values).units - {"s"}:
        raise unclear(column, f"may give a unit: {shown}", "unit", "unused")

    is_constant = len(values) == 1 and len(set(column_cells)) == 1
    is_node_name = _HOST.search(column.word) and "hardware" in roles
    if not (is_constant or is_node_name or is_note or is_result(column, column_cells)):
        why = f"tells rows apart, as it holds {shown}"
        raise unclear(column, why, *_likely_roles(values, roles), "setting", "unused")


def _likely_roles(values: Sequence[str], taken: Sequence[str]) -> list[str]:
    if all(value.isdigit() for value in values):
        likely = [] if "0" in values else ["epochs", "grad_accum"]
    elif all(cells.is_figure(value) or value.lower() in _SWITCHES for value in values):
        likely = []
    else:
        likely = ["model", "hardware", "strategy"]
    return [role for role in likely if role not in taken]


def _is_untitled(column: Column) -> bool:
    return column.word in ("", "column_1")


def _is_row_number(column_cells: Sequence[str]) -> bool:
    numbers = [int(cell) for cell in column_cells if re.fullmatch(r"[0-9]{1,9}", cell)]
    return len(set(numbers)) == len(column_cells)
