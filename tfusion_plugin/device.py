"""Selection of the compute device and floating-point type, and process-level performance tuning."""

import ctypes
import logging
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from threadpoolctl import ThreadpoolController

from tfusion_plugin.errors import InputError

logger = logging.getLogger(__name__)

Device = str | torch.device

_HAS_ONEDNN = platform.machine() in ("x86_64", "AMD64") and torch.backends.mkldnn.is_available()
_MIN_ONEDNN_ROWS = 32
"""With fewer rows, preparing oneDNN's kernel takes longer than it saves."""
_CAST_BATCH_SIZE = 2048
"""Rows are gathered in batches of this size, to avoid a float32 copy of all of them."""

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_RETAINING_OPTIONS = {_MMAP_MAX: 0, _TRIM_THRESHOLD: 2**31 - 1}
_DEFAULT_OPTIONS = {_MMAP_MAX: 2**16, _MMAP_THRESHOLD: 2**25, _TRIM_THRESHOLD: 2**26}
"""The `mallopt` values that glibc's dynamic thresholds reach in a program with large arrays."""


def choose_device(name: Device = "auto") -> torch.device:
    """Resolve `auto`, `cpu`, `cuda` or `cuda:N`. `auto` is a GPU if there is a usable one."""
    if not (parsed := re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", str(name).strip().lower())):
        raise InputError(f"There is no device {name!r}. Use auto, cpu, cuda or cuda:N.")
    gpu_count = torch.cuda.device_count() if parsed[0] != "cpu" and torch.cuda.is_available() else 0
    if parsed[0] in ("auto", "cpu") and not gpu_count:
        return torch.device("cpu")
    if int(parsed[1] or 0) >= gpu_count:
        raise InputError(
            f"There is no device {name}: torch {torch.__version__} sees {gpu_count} GPUs, numbered "
            "from 0. Use auto or cpu."
        )
    device = torch.device(f"cuda:{int(parsed[1])}" if parsed[1] else "cuda")
    if _has_kernels(device):
        return device
    logger.warning(
        "The CPU is used: torch %s has no kernels for the GPU, whose compute capability is %d.%d. "
        "Install a build of torch for that GPU.",
        torch.__version__,
        *torch.cuda.get_device_capability(device),
    )
    return torch.device("cpu")


def _has_kernels(device: torch.device) -> bool:
    """Check torch's builds: `sm` runs on later GPUs of one major version, `compute` on all."""
    builds = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    capability = torch.cuda.get_device_capability(device)
    return not builds or any(
        (int(major), int(minor)) <= capability
        and (build_type == "compute" or int(major) == capability[0])
        for build_type, major, minor in builds
    )


def compute_inner_products(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Compute `left @ right.T` for shapes [M, D] and [N, D]. Gradients are not supported.

    On x86, large float32 products use oneDNN: torch's default, MKL, is a third as fast on AMD.
    """
    is_cpu_float32 = left.device.type == "cpu" and left.dtype == right.dtype == torch.float32
    if (
        is_cpu_float32
        and _HAS_ONEDNN
        and len(left) >= _MIN_ONEDNN_ROWS
        and len(right) >= _MIN_ONEDNN_ROWS
    ):
        return torch.ops.mkldnn._linear_pointwise(
            left.detach(), right.detach(), None, "none", [], ""
        )
    return left @ right.T


def cast_to_fast_dtype(vectors: torch.Tensor, rows: np.ndarray | None = None) -> torch.Tensor:
    """Cast `vectors` [N, D], or only their ascending `rows`, to the device's fastest dtype.

    Half precision changes a similarity by about 0.002, which is negligible in a neighbour search.
    """
    dtype = choose_fast_dtype(vectors.device)
    if rows is None or len(rows) == len(vectors):
        return vectors.to(dtype)
    result = vectors.new_empty(len(rows), vectors.shape[1], dtype=dtype)
    for start in range(0, len(rows), _CAST_BATCH_SIZE):
        result[start : start + _CAST_BATCH_SIZE] = vectors[rows[start : start + _CAST_BATCH_SIZE]]
    return result


def choose_fast_dtype(device: torch.device) -> torch.dtype:
    """Return half precision if `device` supports it natively, since emulation is slower."""
    if device.type == "cuda":
        major_version = torch.cuda.get_device_capability(device)[0]
        if major_version >= 8:
            return torch.bfloat16
        return torch.float16 if major_version == 7 else torch.float32
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit NumPy's and SciPy's BLAS to one thread, since idle ones spin and slow down torch."""
    with ThreadpoolController().select(threading_layer="pthreads").limit(limits=1):
        yield


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    """Make glibc keep freed memory, so that each batch reuses the previous batch's pages.

    By default it returns large blocks to the kernel, and the resulting page faults can take half of
    a training step on a CPU.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for option in _RETAINING_OPTIONS.items():
        libc.mallopt(*option)
    try:
        yield
    finally:
        for option in _DEFAULT_OPTIONS.items():
            libc.mallopt(*option)
        libc.malloc_trim(0)
