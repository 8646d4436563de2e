"""Selecting a device and a precision, and querying what the hardware supports."""

import ctypes
import platform
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache

import torch

from paperlib.errors import PaperlibError, get_first_line
from paperlib.utils.validation import check_choice

DeviceLike = str | torch.device | None

DTYPES = {"fp64": torch.float64, "fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_FP32_OPERATIONS = [(backend, name) for backend in ("cuda", "mkldnn") for name in ("all", "conv", "rnn", "matmul")]
_ONEDNN_CAPABILITY_OPS = {torch.bfloat16: "_is_mkldnn_bf16_supported", torch.float16: "_is_mkldnn_fp16_supported"}
_M_TRIM_THRESHOLD = -1  # The parameters of `mallopt`, from malloc.h.
_M_MMAP_THRESHOLD = -3


def resolve_device(device: DeviceLike = None) -> torch.device:
    """Return `device` if it is usable. For None, return the first available of CUDA, MPS and the CPU."""
    if device is None:
        if torch.cuda.is_available():
            return torch.device("cuda")
        return torch.device("mps" if torch.mps.is_available() else "cpu")
    try:
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise PaperlibError(f"cannot use the device {device!r}: {get_first_line(error)}") from error
    return torch.device(device)


def supports_native_bf16(device: torch.device) -> bool:
    """Return whether the hardware multiplies in bfloat16. Emulated, it is slower than float32."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            return torch.cuda.is_bf16_supported(including_emulation=False)
    # oneDNN also reports bfloat16 kernels on plain AVX-512, where it emulates them.
    return device.type == "cpu" and has_onednn_kernels(torch.bfloat16) and _has_avx512_bf16()


def has_onednn_kernels(dtype: torch.dtype) -> bool:
    """Return whether oneDNN has kernels for `dtype` on this CPU.

    The queries for 16-bit types are private to torch. If one is missing, the result is False.
    """
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype not in _ONEDNN_CAPABILITY_OPS:
        return dtype == torch.float32
    query = getattr(torch.ops.mkldnn, _ONEDNN_CAPABILITY_OPS[dtype], None)
    return query is not None and query()


def _has_avx512_bf16() -> bool:
    if hasattr(torch.cpu, "get_capabilities"):
        return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.cpu._is_avx512_bf16_supported()  # Older versions of torch have only the private query.


def resolve_precision(precision: str, device: torch.device) -> str:
    """Return a key of DTYPES. "auto" is bf16 where that is native, and fp32 elsewhere."""
    if (precision, device.type) == ("fp64", "mps"):
        raise PaperlibError("Apple's MPS has no fp64: choose the device cpu")
    if check_choice("precision", precision, ["auto", *DTYPES]) != "auto":
        return precision
    return "bf16" if supports_native_bf16(device) else "fp32"


def get_widest_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """Return `dtype`, or float32 in place of the float64 that MPS lacks."""
    return torch.float32 if (dtype, device.type) == (torch.float64, "mps") else dtype


@contextmanager
def force_ieee_float32() -> Iterator[None]:
    """Disable autocast, and TF32 and bfloat16 arithmetic on float32 tensors, in every back end.

    The precision settings are restored on exit. They are process-wide, so this is not thread-safe.
    """
    with ExitStack() as stack:
        _preserve_float32_settings(stack)
        # torch raises when it reads a legacy setting that contradicts the settings per operation.
        torch.set_float32_matmul_precision("highest")
        torch._C._set_cudnn_allow_tf32(False)
        for operation in _FP32_OPERATIONS:
            torch._C._set_fp32_precision_setter(*operation, "ieee")
        for device_type in ("cpu", "cuda", "mps"):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        yield


def _preserve_float32_settings(stack: ExitStack) -> None:
    if hasattr(torch.backends, "_get_fp32_precision_state"):
        stack.callback(torch.backends._set_fp32_precision_state, torch.backends._get_fp32_precision_state())
        return
    # torch 2.11 exposes only the values after inheritance.
    for operation in _FP32_OPERATIONS:
        stack.callback(torch._C._set_fp32_precision_setter, *operation, torch._C._get_fp32_precision_getter(*operation))
    with suppress(RuntimeError):
        stack.callback(torch._C._set_cudnn_allow_tf32, torch._C._get_cudnn_allow_tf32())
    with suppress(RuntimeError):
        stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` reports a failed allocation. On the CPU and MPS, torch raises a plain RuntimeError."""
    pattern = "DefaultCPUAllocator|std::bad_alloc|out of memory|Invalid buffer size"
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(re.search(pattern, str(error)))


def copy_to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy `tensor` to `device`. From pinned memory, the copy does not wait for a GPU's work in flight."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


@cache
def configure_allocator() -> None:
    """Have glibc keep up to 512 MB of freed memory, for the rest of this process.

    Otherwise it returns each batch's activations to the system, and faults them in again on the next.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**29)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)


def describe_device(device: torch.device) -> str:
    """Return the hardware description that a run's metadata records."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "cpu":
        return f"CPU ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads"
    return device.type
