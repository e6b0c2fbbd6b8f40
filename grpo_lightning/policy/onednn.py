"""fp32 linear layers on an x86 CPU through oneDNN, which PyTorch includes but does not use for these layers.

oneDNN can reorder a weight once for many products, and unlike MKL it uses AVX-512 on AMD's processors too.
"""

from typing import Any

import torch
from torch import Tensor, nn

from grpo_lightning._common.modes import autocast_dtype
from grpo_lightning._compat.torch import onednn_linear


def suits(weight: Tensor) -> bool:
    is_usable = torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)
    is_plain = type(weight) in (Tensor, nn.Parameter) and weight.is_cpu and weight.dtype == torch.float32
    has_avx = "AVX" in torch.backends.cpu.get_cpu_capability()
    # For a weight that is not contiguous, oneDNN falls back to a loop that is a thousand times slower.
    return is_usable and is_plain and has_avx and weight.is_contiguous() and not autocast_dtype(weight)


class Linear(torch.autograd.Function):
    """A linear layer on [rows, features], with gradients. LoRA factors, if given, add `up @ down` to the weight."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, down: Any, up: Any) -> Tensor:
        narrow = None if down is None else inputs @ down.T
        is_needed = ctx.needs_input_grad[1] or ctx.needs_input_grad[3]
        ctx.save_for_backward(inputs if is_needed else None, weight, down, up, narrow)
        outputs = onednn_linear(inputs, weight, bias)
        return outputs if narrow is None else outputs.addmm_(narrow, up.T)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, down, up, narrow = ctx.saved_tensors
        for_inputs, for_weight, for_bias, for_down, for_up = ctx.needs_input_grad
        to_inputs = onednn_linear(gradient, weight.T) if for_inputs else None
        to_narrow: Any = None if up is None else gradient @ up
        if to_inputs is not None and to_narrow is not None:
            to_inputs.addmm_(to_narrow, down)
        return (
            to_inputs,
            gradient.T @ inputs if for_weight else None,
            gradient.sum(0) if for_bias else None,
            to_narrow.T @ inputs if for_down else None,
            gradient.T @ narrow if for_up else None,
        )
