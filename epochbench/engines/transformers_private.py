"""Our use of transformers' private parts. Tested from transformers 4.52.1."""

from typing import Any


def unused_on_purpose(network: Any) -> list[str]:
    """Patterns of stored names that it has no use for, such as a head for speculative decoding."""
    return list(network._keys_to_ignore_on_load_unexpected or ())


def attention_implementation(config: Any) -> str:
    return str(config._attn_implementation)
