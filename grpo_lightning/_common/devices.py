"""Copies to a device that do not make the host wait for it."""

from typing import Any

import torch
from torch import Tensor


def to_device(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """A list, an array or a tensor. `torch.tensor(values, device=...)` would wait until a GPU was idle."""
    return torch.as_tensor(values, dtype=dtype).to(device, non_blocking=device.type == "cuda")
