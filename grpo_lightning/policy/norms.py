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
    if inputs.is_cpu and torch.is_grad_enabled():
        return _CPUNorm.apply(inputs, norm.weight, norm.variance_epsilon)
    return torch.rms_norm(inputs, norm.weight.shape, norm.weight, norm.variance_epsilon)


class _CPUNorm(torch.autograd.Function):
    """PyTorch has no fused RMS norm for a CPU, but its layer norm's backward is one but for a single term."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        outputs = inputs.square()
        scale = outputs.mean(-1, keepdim=True).add_(epsilon).rsqrt_()
        ctx.save_for_backward(inputs, weight, scale)
        return torch.mul(inputs, scale, out=outputs).mul_(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, scale = ctx.saved_tensors
        gradient, no_mean, wanted = gradient.contiguous(), torch.zeros_like(scale), ctx.needs_input_grad
        for_inputs, for_weight, _ = torch.ops.aten.native_layer_norm_backward(
            gradient, inputs, weight.shape, no_mean, scale, weight, None, [True, wanted[1], False]
        )
        # The kernel subtracts what reaches the inputs through their mean, which this norm does not take.
        with torch.autocast("cpu", enabled=False):
            through_mean = (gradient @ weight)[..., None] * scale / len(weight)
        return for_inputs.add_(through_mean), for_weight, None
