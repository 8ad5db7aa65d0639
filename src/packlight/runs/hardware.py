"""Choices that depend on the machine."""

import ctypes
import os
import platform
from typing import Any

import torch

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h.


def has_bfloat16() -> bool:
    """Whether this CPU has bfloat16 instructions. Without them, bfloat16 is slower than float32."""
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def gpu_has_bfloat16() -> bool:
    """NVIDIA's have the instructions from Ampere on. Earlier ones emulate them, slowly."""
    return torch.cuda.is_bf16_supported(including_emulation=False)


def default_precision(accelerator: Any) -> str:
    """Mixed on a CPU or a CUDA device that has the instructions, and elsewhere float32."""
    if accelerator in ("auto", "gpu", "cuda") and torch.cuda.device_count():
        faster = gpu_has_bfloat16()
    else:
        on_cpu = accelerator == "cpu" or (accelerator == "auto" and not torch.backends.mps.is_available())
        faster = on_cpu and has_bfloat16()
    return "bf16-mixed" if faster else "32-true"


def keep_freed_memory() -> None:
    """Stop glibc from handing activations back to the system after each step, only to fault them in again."""
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_THRESHOLD, 32 << 20)  # Larger blocks stay apart, or they would fragment the heap.
        mallopt(_TRIM_THRESHOLD, 1 << 30)


def visible_gpus() -> list[str]:
    """This process's GPUs, each as CUDA_VISIBLE_DEVICES would name it."""
    count, named = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return [name.strip() for name in named.split(",")][:count] if named else list(map(str, range(count)))
