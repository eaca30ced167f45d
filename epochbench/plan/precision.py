"""What each value of --precision means."""

from dataclasses import dataclass
from typing import Literal

Precision = Literal["fp32", "tf32", "bf16", "fp16", "bf16-native", "bf16-true"]


@dataclass(frozen=True)
class Numerics:
    number_format: Precision  # what the hardware must be able to compute in
    epsilon: float  # of that format: 2 ** -(the bits of its mantissa)
    dtype_name: str | None = None  # the torch dtype of a forward pass. None: the weights' own
    allows_tf32: bool = False
    scales_loss: bool = False  # a loss scaler then skips the steps that overflow
    is_native: bool = False  # an engine with a bf16 mode of its own uses that, and not autocast
    casts_weights: bool = False  # and so the gradients and the optimizer's state, with no autocast


NUMERICS: dict[Precision, Numerics] = {
    "fp32": Numerics("fp32", 2**-23),
    "tf32": Numerics("tf32", 2**-10, allows_tf32=True),
    "bf16": Numerics("bf16", 2**-7, "bfloat16"),
    "fp16": Numerics("fp16", 2**-10, "float16", scales_loss=True),
    "bf16-native": Numerics("bf16", 2**-7, "bfloat16", is_native=True),
    "bf16-true": Numerics("bf16", 2**-7, casts_weights=True),
}


def gpu_formats(*, is_ampere_or_newer: bool) -> tuple[Precision, ...]:
    """The number formats that an NVIDIA GPU has in hardware."""
    if is_ampere_or_newer:
        return "fp32", "fp16", "tf32", "bf16"
    return "fp32", "fp16"
