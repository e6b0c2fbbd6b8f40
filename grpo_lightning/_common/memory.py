"""Recognizes out-of-memory errors on any device, and retries work after them."""

import gc
from collections.abc import Callable
from typing import TypeVar

import torch

T = TypeVar("T")

# The CPU allocator, CUDA and cuBLAS report a lack of memory as a plain RuntimeError that contains one of these texts.
SIGNS = "DefaultCPUAllocator", "CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED"


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error) for sign in SIGNS)
    )


def retrying(work: Callable[[], T], shrink: Callable[[BaseException], bool]) -> T:
    """Calls `work`, and repeats it after running out of memory if `shrink` returns True, having made it smaller."""
    while True:
        try:
            return work()
        except Exception as error:
            if not (is_out_of_memory(error) and shrink(error)):
                raise
        # This must be outside the `except` block, where the error's traceback still holds the tensors.
        gc.collect()
        torch.cuda.empty_cache()
