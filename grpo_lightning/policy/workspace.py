"""Memory that is given back between two generations, and usually returns at the same address."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

# cuBLAS takes its fastest kernels only for tensors that start at such a multiple.
ALIGNMENT = 256
# For the gaps that alignment leaves, and for small tables.
SPARE_BYTES = 2**20


class Workspace:
    """Hands out parts of one block. While it is closed, it hands out ordinary tensors.

    A CUDA graph holds addresses. torch's allocator keeps a freed block for the next request that fits it best, so one
    large block comes back where it was, as hundreds of separate tensors would not. Nothing relies on that: a graph is
    captured again whenever an address has changed.

    Attributes:
        addresses: Those of the tensors that it has handed out since it was opened.
    """

    def __init__(self) -> None:
        self._block: Tensor | None = None
        self._is_open, self._used = False, 0
        self.addresses: list[int] = []

    def __reduce__(self) -> Any:
        return type(self), ()

    @contextmanager
    def opened(self, expected_bytes: int, device: torch.device) -> Iterator[None]:
        """Its tensors must not be touched afterwards. If they need more than expected, the next block is that large."""
        size, block = max(expected_bytes + SPARE_BYTES, self._used), self._block
        if block is None or len(block) < size or block.device != device:
            block = self._block = torch.empty(size, dtype=torch.uint8, device=device)
            self._has_storage = bool(block.data_ptr())  # A tensor subclass may have none of its own.
        elif self._has_storage:
            block.untyped_storage().resize_(len(block))
        self._is_open, self._used, self.addresses = True, 0, []
        try:
            yield
        finally:
            self._is_open = False
            if self._has_storage:
                block.untyped_storage().resize_(0)

    def zeros(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        return self._empty(shape, dtype, device).zero_()

    def keep(self, tensor: Tensor) -> Tensor:
        return self._empty(tensor.shape, tensor.dtype, tensor.device).copy_(tensor) if self._is_open else tensor

    def _empty(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        if not self._is_open or self._block is None:
            return torch.empty(*shape, dtype=dtype, device=device)
        start = ALIGNMENT * math.ceil(self._used / ALIGNMENT)
        self._used = start + math.prod(shape) * dtype.itemsize
        if self._used <= len(self._block):
            tensor = self._block[start : self._used].view(dtype).view(tuple(shape))
        else:
            tensor = torch.empty(tuple(shape), dtype=dtype, device=device)
        self.addresses.append(tensor.data_ptr())
        return tensor
