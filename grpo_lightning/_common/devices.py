"""Copies data to a device without making the CPU wait for that device."""

from typing import Any

import torch
from torch import Tensor


def to_device(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Copies a list, array or tensor. Unlike `torch.tensor(values, device=...)`, it does not wait for an idle GPU."""
    return torch.as_tensor(values, dtype=dtype).to(device, non_blocking=device.type == "cuda")
