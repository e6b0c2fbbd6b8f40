"""A faster replacement for RMS norms, which take seven operations in transformers and a dozen more in autograd."""

import math
from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from grpo_lightning._common.modes import Forwards, is_altered, without_autocast
from grpo_lightning._compat.torch import bare_copy, has_fused_rms_norm
from grpo_lightning.distributed.weights import is_sharded

_is_textbook: dict[Hashable, bool] = {}


def fused_norms(model: nn.Module) -> Forwards:
    """Replacements for the model's standard RMS norms: on a GPU in fp32 or 16 bits, and elsewhere in fp32 only."""
    if is_sharded(model):
        return {}
    return {norm: partial(_forward, norm, norm.forward) for norm in model.modules() if _can_fuse(norm)}


def _can_fuse(norm: Any) -> bool:
    if not type(norm).__name__.endswith("RMSNorm") or not hasattr(norm, "variance_epsilon") or is_altered(norm):
        return False
    if [(name, one.ndim) for name, one in norm.named_parameters()] != [("weight", 1)] or not _suits(norm.weight):
        return False
    # The result is cached by class and settings, because each gather of a sharded model makes new norm objects.
    settings = [item for item in vars(norm).items() if isinstance(item[1], int | float | str)]
    if (kind := (type(norm), len(norm.weight), *settings)) not in _is_textbook:
        _is_textbook[kind] = _agrees_with_the_formula(norm)
    return _is_textbook[kind]


def _suits(tensor: Tensor) -> bool:
    return tensor.dtype == torch.float32 or (tensor.is_cuda and tensor.element_size() == 2)


def _agrees_with_the_formula(norm: Any) -> bool:
    """Test the norm, because some RMSNorms add 1 to the weight or work in groups. A tiny input tests epsilon's use."""
    weight = torch.linspace(-1, 2, len(norm.weight), dtype=torch.float32, device=norm.weight.device)
    inputs = torch.stack([weight, weight * math.sqrt(norm.variance_epsilon)])
    probe = bare_copy(norm, parameters=lambda _: weight)
    try:
        outputs = probe.forward(inputs)
        return torch.allclose(outputs, torch.rms_norm(inputs, weight.shape, weight, norm.variance_epsilon), atol=1e-5)
    except (RuntimeError, TypeError, ValueError):  # This norm takes other inputs, or returns more than a tensor.
        return False


def _forward(norm: Any, own_forward: Callable[..., Tensor], inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if not _suits(inputs) or args or kwargs:
        return own_forward(inputs, *args, **kwargs)
    dtype, device = torch.promote_types(inputs.dtype, norm.weight.dtype), inputs.device.type
    with without_autocast(device):  # Autocast would convert everything to fp32.
        if has_fused_rms_norm(device):
            return torch.rms_norm(inputs.to(dtype), norm.weight.shape, norm.weight.to(dtype), norm.variance_epsilon)
        arguments = inputs, norm.weight, norm.variance_epsilon, dtype
        return _Norm.apply(*arguments) if torch.is_grad_enabled() else _spelled_out(*arguments)[0]


def _spelled_out(inputs: Tensor, weight: Tensor, epsilon: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """RMS norm in four operations, for devices with no fused kernel. Also returns the RMS times sqrt(width)."""
    root, device = math.sqrt(inputs.shape[-1]), inputs.device
    length = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True, dtype=torch.float32)
    length.hypot_(_constant(root * math.sqrt(epsilon), device))
    scales = torch.addcdiv(_constant(0.0, device), weight, length, value=root)
    outputs = scales if dtype == scales.dtype else torch.empty_like(scales, dtype=dtype)
    return torch.mul(inputs, scales, out=outputs), length


class _Norm(torch.autograd.Function):
    """`_spelled_out` with gradients. The only large tensor that it saves for the backward pass is its input."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, epsilon: float, dtype: torch.dtype) -> Tensor:
        outputs, length = _spelled_out(inputs, weight, epsilon, dtype)
        ctx.save_for_backward(inputs, weight, length)
        return outputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, length = ctx.saved_tensors
        scaled = gradient * (math.sqrt(len(weight)) / length)
        products = scaled * inputs
        for_weight = products.sum_to_size(weight.shape) if ctx.needs_input_grad[1] else None
        along_inputs = (products * weight).sum(-1, keepdim=True) / length.square()
        return scaled.mul_(weight).addcmul_(inputs, along_inputs, value=-1), for_weight, None, None


@cache
def _constant(value: float, device: torch.device) -> Tensor:
    return torch.full((), value, dtype=torch.float32, device=device)
