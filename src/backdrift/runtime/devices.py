"""Choose where networks run, and in what precision."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from threading import Lock

import torch
from torch import Tensor
from torch.utils import deterministic

from backdrift.runtime.errors import InputError, require, require_choice

_retention_lock = Lock()


def choose_device(name: str | torch.device | None, needs_float64: bool = False) -> torch.device:
    """Return the named device, or by default CUDA, else MPS, else the CPU.

    Args:
        name: Such as "cuda:1", or None.
        needs_float64: Whether the model has a categorical part, whose draws need float64.
    """
    require(
        not (needs_float64 and "mps" in str(name)), "MPS has no float64, which this model needs."
    )
    if name is None:
        mps = torch.backends.mps.is_available() and not needs_float64
        if not torch.cuda.is_available():
            return torch.device("mps" if mps else "cpu")
        name = "cuda"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0][:200]
        raise InputError(f"Cannot use the device {name!r}: {reason}") from error


@cache
def has_native_bfloat16(device: torch.device) -> bool:
    """Return whether the device multiplies in bfloat16 itself; emulation is about 10x slower."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Stop cuDNN from rounding the operands of float32 convolutions to TF32, its default."""
    convolution = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    previous = convolution.fp32_precision
    convolution.fp32_precision = "ieee"
    try:
        yield
    finally:
        convolution.fp32_precision = previous


def resolve_bfloat16(precision: str | None, is_supported: bool, device: torch.device | str) -> bool:
    """Follow the user's precision; without one, use bfloat16 where it is supported and native."""
    if precision is None:
        return is_supported and has_native_bfloat16(torch.device(device))
    require_choice("precision", precision, ("float32", "bfloat16"))
    return precision == "bfloat16"


@cache
def _has_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    """Stop glibc from giving back each step's memory: to fault it in again takes up to 30% longer.

    Afterwards its thresholds are the highest that it would have chosen by itself. Of nested uses,
    the outermost counts.
    """
    if not _has_glibc() or not _retention_lock.acquire(blocking=False):
        yield
        return
    libc, trim_threshold, mmap_threshold = ctypes.CDLL(None), -1, -3
    libc.mallopt(mmap_threshold, 2**25)
    libc.mallopt(trim_threshold, 2**30)
    try:
        yield
    finally:
        libc.mallopt(trim_threshold, 2**26)
        _retention_lock.release()


def is_eager_on_cpu(tensor: Tensor) -> bool:
    """Return whether code may branch on the values of `tensor`, or index by them, at no cost.

    Elsewhere that waits for the device, and breaks a compiled or captured graph. A shortcut behind
    this test must give the same result as the general path.
    """
    return tensor.is_cpu and not torch.compiler.is_compiling()


def is_asynchronous(device: torch.device) -> bool:
    """Return whether training must keep shapes static and values on the device, as graphs need."""
    return device.type in ("cuda", "meta")


@contextmanager
def use_deterministic_algorithms() -> Iterator[None]:
    """Select kernels whose result does not vary between runs. One that has none raises."""
    was_enabled = torch.are_deterministic_algorithms_enabled()
    was_warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    did_fill = deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
    torch.use_deterministic_algorithms(True)
    deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        yield
    finally:
        deterministic.fill_uninitialized_memory = did_fill  # type: ignore[attr-defined]
        torch.use_deterministic_algorithms(was_enabled, warn_only=was_warn_only)


def measure_free_memory(device: torch.device) -> int:
    """Return the bytes that torch can still allocate on a CUDA device."""
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return free_bytes + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def get_float64_device(device: torch.device | str) -> torch.device:
    """Return where to keep the float64 tables for data on `device`. MPS has no float64."""
    device = torch.device(device)
    return torch.device("cpu") if device.type == "mps" else device
