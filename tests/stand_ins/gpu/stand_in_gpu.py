"""Hands each of ATen's CUDA kernels to the CPU's, on the same memory. torch calls `install`."""

import ctypes
import threading
import warnings
from contextlib import contextmanager, nullcontext

import torch

CYCLES_PER_SECOND = 1.5e9

# These launch no kernel, so torch's own CUDA code runs.
NATIVE = {"empty", "empty_strided", "resize_", "set_", "is_set_to", "_reshape_alias"}
NATIVE |= {"record_stream", "is_pinned", "_pin_memory", "_local_scalar_dense"}
NATIVE |= {"_efficientzerotensor", "_fused_sdp_choice"}
# The host needs their result, or its size.
WAITING = {"nonzero", "equal", "masked_select", "bincount"}
WAITING |= {"_unique2", "unique_dim", "unique_consecutive"}
MATRIX_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm"}
# A number that torch wrapped in a tensor reaches Python bare, and needs another overload.
TAKE_NUMBERS = {"remainder", "fmod", "bitwise_and", "bitwise_or", "bitwise_xor"}
TAKE_CPU_INDICES = {"index", "index_put_", "_index_put_impl_"}

drawing = threading.RLock()  # DataParallel's threads share the CPU's generator
library = torch.library.Library("aten", "IMPL")


def walk(function, value):
    """Several times faster than torch's tree_map, which matters for every kernel."""
    if isinstance(value, dict):
        return {key: walk(function, part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        parts = [walk(function, part) for part in value]
        return parts if isinstance(value, list) else tuple(parts)
    return function(value)


def leaves(value):
    found = []
    walk(found.append, value)
    return found


def on_host(tensor):
    """The same memory, as a CPU tensor."""
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    storage = tensor.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), torch.device("cpu"), storage.nbytes()
    )
    view = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return view.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def on_device(tensor, device):
    copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
    on_host(copy).copy_(tensor)
    return copy


def common_device(name, args, kwargs):
    checked = leaves([args[0], *args[2:]] if name in TAKE_CPU_INDICES else [args, kwargs])
    devices = {t.device for t in checked if isinstance(t, torch.Tensor) and (t.is_cuda or t.dim())}
    if len(devices) > 1 and name != "_foreach_copy_":
        raise RuntimeError(f"Expected all tensors to be on the same device, got {devices}")
    device = next((d for d in devices if d.type == "cuda"), kwargs.get("device"))
    has_index = device is not None and device.index is not None
    return device if has_index else torch.device("cuda", torch.cuda.current_device())


@contextmanager
def drawing_from(generator):
    """Have the CPU draw what follows from this CUDA generator's state, and advance only that."""
    with drawing:
        saved, offset = torch.get_rng_state(), generator.get_offset()
        generator.set_offset(offset + 4)
        torch.default_generator.manual_seed(hash((generator.initial_seed(), offset)))
        try:
            yield
        finally:
            torch.set_rng_state(saved)


def uses_tf32(device):
    allowed = torch.backends.cuda.matmul.fp32_precision == "tf32"
    return allowed and torch.cuda.get_device_capability(device) >= (8, 0)


def to_tf32(value):
    """Round to 10 bits of mantissa, from 23."""
    if not isinstance(value, torch.Tensor) or value.dtype != torch.float32:
        return value
    return ((value.view(torch.int32) + 2**12) & -(2**13)).view(torch.float32)


def kernel(name, op):
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    cpu_kernel = op.overloadpacket if name in TAKE_NUMBERS else op

    def run(*args, **kwargs):
        device, originals = common_device(name, args, kwargs), {}

        def to_host(value):
            if isinstance(value, torch.Tensor) and value.is_cuda:
                view = on_host(value)
                originals[id(view)] = value, view
                return view
            if isinstance(value, torch.device):
                return torch.device("cpu")
            return None if isinstance(value, torch.Generator) else value

        def to_device(value):
            if not isinstance(value, torch.Tensor):
                return value
            if id(value) not in originals:
                return on_device(value, device)
            original, _ = originals[id(value)]
            if original.shape != value.shape:  # an out= that was resized
                on_host(original.resize_(value.shape)).copy_(value)
            return original

        if name in WAITING:
            torch.cuda.current_stream(device).synchronize()
        randomness = nullcontext()
        if is_random:
            given = (g for g in leaves([args, kwargs]) if isinstance(g, torch.Generator))
            randomness = drawing_from(next(given, torch.cuda.default_generators[device.index]))
        args, kwargs = walk(to_host, (args, kwargs))
        if name in MATRIX_PRODUCTS and uses_tf32(device):
            args = (*args[:-2], *map(to_tf32, args[-2:]))
        with randomness:
            return walk(to_device, cpu_kernel(*args, **kwargs))

    return run


# The CPU has no kernel for these two, which torch uses for an LSTM without cuDNN.
def lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    gates = from_input + from_hidden
    if input_bias is not None:
        gates = gates + (input_bias + hidden_bias).to(gates.dtype)
    i, f, g, o = gates.chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    new_cell = f * cell + i * g
    return o * new_cell.tanh(), new_cell, torch.cat([i, f, g, o], 1)


def lstm_cell_backward(d_hidden, d_cell, cell, new_cell, gates, has_bias):
    i, f, g, o = gates.chunk(4, 1)
    d_hidden, squashed = torch.zeros_like(cell) if d_hidden is None else d_hidden, new_cell.tanh()
    d_cell = d_hidden * o * (1 - squashed**2) + (0 if d_cell is None else d_cell)
    d_i, d_f = d_cell * g * i * (1 - i), d_cell * cell * f * (1 - f)
    d_g, d_o = d_cell * i * (1 - g**2), d_hidden * squashed * o * (1 - o)
    d_gates = torch.cat([d_i, d_f, d_g, d_o], 1)
    return d_gates, d_cell * f, d_gates.sum(0) if has_bias else None


def histc(values, *args, **kwargs):
    """The CPU's kernel takes no integers, and transformers counts each expert's tokens with it."""
    counts = torch.ops.aten.histc(on_host(values).double(), *args, **kwargs)
    return on_device(counts.to(values.dtype), values.device)


def replace_copy():
    native = torch.library.get_kernel("aten::copy_", "CUDA")

    def copy(keys, target, source, non_blocking=False):
        if target.is_cuda and source.is_cuda:
            on_host(target).copy_(on_host(source))
            return target
        return native.call_boxed(keys, target, source, non_blocking)  # with its waits

    library.impl("copy_", copy, "CUDA", with_keyset=True)


def replace_kernels():
    own = {
        "_thnn_fused_lstm_cell": lstm_cell,
        "_thnn_fused_lstm_cell_backward_impl": lstm_cell_backward,
        "histc": histc,
    }
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, full_name = qualified.partition("::")
        name, _, overload = full_name.partition(".")
        if namespace != "aten" or name in NATIVE or name == "copy_":
            continue
        if torch._C._dispatch_has_kernel_for_dispatch_key(qualified, "CUDA"):
            op = getattr(getattr(torch.ops.aten, name), overload or "default")
            if not op.is_view:
                replacement = own.get(full_name) or kernel(name, op)
                library.impl(full_name, replacement, "CUDA", allow_override=True)


def keep_busy(cycles):
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    ctypes.CDLL(None).standInKeepBusy(stream, ctypes.c_double(cycles / CYCLES_PER_SECOND))


def install():
    with warnings.catch_warnings(action="ignore"):  # of each kernel that is overridden
        replace_copy()
        replace_kernels()
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.cuda._sleep = keep_busy
