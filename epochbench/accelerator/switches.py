"""torch's global switches that change the precision of its arithmetic."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from epochbench.plan.precision import NUMERICS, Precision

Reader = Callable[[], object]

_backends: Any = torch.backends  # torch declares few of these attributes


def set_precision(precision: Precision) -> None:
    """Through both of torch's interfaces, as the older one raises where the two disagree."""
    tf32 = NUMERICS[precision].allows_tf32
    cublas, mkldnn = _backends.cuda.matmul, _backends.mkldnn
    for inheriting in (_backends, _backends.cudnn, mkldnn, mkldnn.conv, mkldnn.rnn):
        inheriting.fp32_precision = "none"
    torch.set_float32_matmul_precision("high" if tf32 else "highest")
    _backends.cudnn.allow_tf32 = tf32  # torch's default is on
    # The rest are torch's defaults.
    cublas.allow_fp16_accumulation = False
    cublas.allow_fp16_reduced_precision_reduction = True
    cublas.allow_bf16_reduced_precision_reduction = True
    for device_type in ("cpu", "cuda"):
        torch.set_autocast_enabled(device_type, False)  # the objective turns it on for its pass


def _fp32_mode(operator: Any) -> Reader:
    return lambda: operator.fp32_precision.replace("none", "ieee")


def _cublas(name: str) -> Reader:
    return partial(getattr, _backends.cuda.matmul, name)


ON_CPU: dict[str, Reader] = {
    "matrix products": _fp32_mode(_backends.mkldnn.matmul),
    "convolutions": _fp32_mode(_backends.mkldnn.conv),
    "recurrent layers": _fp32_mode(_backends.mkldnn.rnn),
    "autocast": partial(torch.is_autocast_enabled, "cpu"),
}
ON_CUDA: dict[str, Reader] = {
    "matrix products": _fp32_mode(_backends.cuda.matmul),
    "convolutions": _fp32_mode(_backends.cudnn.conv),
    "recurrent layers": _fp32_mode(_backends.cudnn.rnn),
    "fp16 accumulation": _cublas("allow_fp16_accumulation"),
    "fp16 reductions": _cublas("allow_fp16_reduced_precision_reduction"),
    "bf16 reductions": _cublas("allow_bf16_reduced_precision_reduction"),
    "autocast": partial(torch.is_autocast_enabled, "cuda"),
}
