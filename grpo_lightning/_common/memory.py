"""Running out of memory, on any device."""

import gc
from collections.abc import Callable
from typing import TypeVar

import torch

T = TypeVar("T")

# In the plain RuntimeErrors of a CPU, of CUDA itself and of cuBLAS.
SIGNS = "DefaultCPUAllocator", "CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED"


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error) for sign in SIGNS)
    )


def retrying(work: Callable[[], T], shrink: Callable[[BaseException], bool]) -> T:
    """Do `work` again whenever memory runs out, for as long as `shrink` can make it smaller."""
    while True:
        try:
            return work()
        except Exception as error:
            if not (is_out_of_memory(error) and shrink(error)):
                raise
        # Only out here are the tensors free that the error's frames held.
        gc.collect()
        torch.cuda.empty_cache()
