"""Recognises the names of strategies, models and hardware."""

import re

_STRATEGIES = {
    r"(single|one)(_gpu|_device|_process)?|baseline": "single",
    r"dp|(nn\.)?data_?parallel": "dataparallel",
    r"((py)?torch_)?(ddp|distributed_?data_?parallel)": "ddp",
    r"(?:deepspeed_|ds_)?(?:zero_stage|zero|stage)_?([123])(_offload)?": r"deepspeed_zero\1\2",
    r"(fsdp|hsdp|horovod)": r"\1",
}
_STRATEGY = re.compile(
    r"(?<![a-z])(ddp|dp|fsdp2?|hsdp|horovod|deepspeed|zero[-_ ]?\d|data[-_ ]?parallel|megatron)"
    r"(?![a-z])"
)
# These two lists only spare the user a --column. No figure depends on a name being in them.
_MODEL = re.compile(
    r"(?<![a-z])(?:(?:res|dense|mobile|efficient|alex|u|le)net|resnext|convnext|vgg|vit|swin|deit"
    r"|(?:ro|distil|al|de)?berta?|gpt|llama|mistral|mixtral|qwen|gemma|falcon|t5|bart|yolo(?:v\d)?"
    r"|whisper|inception|lstm|transformer)(?![a-z])"
    r"(?:[-_ ]?(?:\d+(?:\.\d)?[bm]|tiny|small|base|medium|large|xl)(?![a-z\d])"
    r"|[-_]?(?:\d+|[sblh])(?![a-z\d]| ?gpu)){0,2}"
)
_HARDWARE = re.compile(
    r"(?<![a-wyz\d])(?:[ahvpb][12]00|[ah]800|g[hb]200|a[134]0g?|a[456]000|l40?s?|t4|k80|mi\d{3}x?"
    r"|[rg]tx[-_ ]?a?\d{4}|[2-5]0[6-9]0(?= ?ti)|[345]090|tpu(?:[-_ ]?v\d)?|gaudi ?\d?|xeon|epyc)"
    r"(?![a-z\d])"
)


def strategy(text: str, *, names_stages: bool = False) -> str:
    """epochbench's name for it, or the text as it is."""
    word = re.sub(r"[\s_()-]+", "_", text.lower().rstrip(".")).strip("_")
    if word == "deepspeed":  # beside other stages, this is Lightning's name for stage 2
        return "deepspeed_zero2" if names_stages else word
    for pattern, name in _STRATEGIES.items():
        match = re.fullmatch(pattern, word)
        if match:
            return match.expand(name)
    return text


def is_strategy(text: str) -> bool:
    names_nothing_else = not (models_in(text) or hardware_in(text))
    is_named = strategy(text.upper()) != text.upper() or _STRATEGY.search(text[:200].lower())
    return bool(is_named) and names_nothing_else and len(text.split()) <= 4


def models_in(text: str) -> frozenset[str]:
    return _found(_MODEL, text)


def hardware_in(text: str) -> frozenset[str]:
    return _found(_HARDWARE, text)


def _found(pattern: re.Pattern[str], text: str) -> frozenset[str]:
    return frozenset(re.sub("[-_ ]", "", name) for name in pattern.findall(text[:500].lower()))


def role_of(values: set[str]) -> str | None:
    """What a column holds, if each of its values is a name of one kind."""
    if not values or any(len(value.split()) > 5 for value in values):
        return None
    if all(map(is_strategy, values)):
        return "strategy"
    if any(_STRATEGY.search(value.lower()) for value in values):
        return None  # a run's name, such as resnet50-ddp-4
    if all(map(models_in, values)):
        return "model"
    if all(map(hardware_in, values)) and not any(map(models_in, values)):
        return "hardware"
    return None
