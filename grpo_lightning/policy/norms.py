"""A stand-in for RMS norms. transformers spells one out in seven operations, and autograd adds a dozen."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from grpo_lightning._common.modes import Forwards, is_altered
from grpo_lightning._compat.torch import bare_copy
from grpo_lightning.distributed.weights import is_sharded

_is_textbook: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()


def fused_norms(model: nn.Module) -> Forwards:
    """For the norms in fp32, where the order of rounding does not show."""
    if is_sharded(model):
        return {}
    return {norm: partial(_forward, norm, norm.forward) for norm in model.modules() if _can_fuse(norm)}


def _can_fuse(norm: Any) -> bool:
    if not type(norm).__name__.endswith("RMSNorm") or not hasattr(norm, "variance_epsilon") or is_altered(norm):
        return False
    if [(name, one.dtype, one.ndim) for name, one in norm.named_parameters()] != [("weight", torch.float32, 1)]:
        return False
    if norm not in _is_textbook:
        _is_textbook[norm] = _agrees_with_the_formula(norm)
    return _is_textbook[norm]


def _agrees_with_the_formula(norm: Any) -> bool:
    """Some norms of this name add 1 to the weight, or work in groups. Small inputs show where epsilon goes."""
    weight = torch.linspace(-1, 2, len(norm.weight), dtype=torch.float32, device=norm.weight.device)
    inputs = torch.stack([weight, weight * math.sqrt(norm.variance_epsilon)])
    probe = bare_copy(norm, parameters=lambda _: weight)
    try:
        outputs = probe.forward(inputs)
        return torch.allclose(outputs, torch.rms_norm(inputs, weight.shape, weight, norm.variance_epsilon), atol=1e-5)
    except (RuntimeError, TypeError, ValueError):  # It wants other inputs, or returns more.
        return False


def _forward(norm: Any, own_forward: Callable[..., Tensor], inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if inputs.dtype != torch.float32 or args or kwargs:
        return own_forward(inputs, *args, **kwargs)
    return torch.rms_norm(inputs, norm.weight.shape, norm.weight, norm.variance_epsilon)
