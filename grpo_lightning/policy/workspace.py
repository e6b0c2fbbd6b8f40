"""GPU memory that is freed between two generations, and is usually allocated again at the same address."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

# cuBLAS uses its fastest kernels only for tensors whose address is a multiple of this.
ALIGNMENT = 256
# For the gaps that alignment leaves, and for small tables.
SPARE_BYTES = 2**20


class Workspace:
    """Allocates tensors inside one large block. While it is closed, it allocates ordinary tensors.

    A CUDA graph is tied to its tensors' addresses. torch's allocator reuses a freed block for the request that fits it
    best, so one large block returns at its old address, while hundreds of separate tensors would not. This only saves
    time: a graph is captured again whenever an address has changed.

    Attributes:
        addresses: The addresses of the tensors that were allocated since the workspace was opened.
    """

    def __init__(self) -> None:
        self._block: Tensor | None = None
        self._is_open, self._used = False, 0
        self.addresses: list[int] = []

    def __reduce__(self) -> Any:
        return type(self), ()

    @contextmanager
    def opened(self, expected_bytes: int, device: torch.device) -> Iterator[None]:
        """Allocate the block, and free it on exit, after which its tensors must not be used.

        If the tensors need more than `expected_bytes`, the next block is made large enough for them.
        """
        size, block = max(expected_bytes + SPARE_BYTES, self._used), self._block
        if block is None or len(block) < size or block.device != device:
            block = self._block = torch.empty(size, dtype=torch.uint8, device=device)
            self._has_storage = bool(block.data_ptr())  # A tensor subclass may have no storage.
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
