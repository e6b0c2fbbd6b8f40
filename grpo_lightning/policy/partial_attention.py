"""Attention to one part of the keys at a time, so that all completions of a prompt can share the prompt's keys.

The parts can be combined exactly, given the log of each part's softmax denominator. That denominator is its "mass".
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from grpo_lightning._compat.torch import cpu_attention, cpu_attention_backward

# Added to the score of a masked key. It is finite, so that a fully masked part gets zero mass instead of NaN.
HIDDEN = -1e30


class Part(NamedTuple):
    """`output` is [batch, heads, queries, head size], and `log_mass` [batch, heads, queries]."""

    output: Tensor
    log_mass: Tensor


def has_cpu_kernel(query: Tensor, value: Tensor) -> bool:
    return query.is_cpu and query.shape[-1] == value.shape[-1]


def attend_part(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Part:
    """Attend to one part of the keys, without gradients. `mask` is fp32, and is added to the scores."""
    if has_cpu_kernel(query, value) and query.dtype != torch.float64:
        return Part(*cpu_attention(query, key, value, attn_mask=mask, scale=scale))
    scores = torch.add(mask, _scores(query, key), alpha=scale)
    return Part(scores.softmax(-1).to(value.dtype) @ value, scores.logsumexp(-1))


def combined(first: Part, second: Part) -> Tensor:
    share = torch.sigmoid(second.log_mass - first.log_mass, out=first.output.new_empty(first.log_mass.shape))
    return first.output.lerp(second.output, share[..., None])


def _scores(query: Tensor, keys: Tensor) -> Tensor:
    """Attention scores in fp32, as in fused kernels. Large scores would lose too much precision in 16 bits."""
    if query.is_cuda and _multiplies_into_fp32(query):
        flat = torch.bmm(query.flatten(0, 1), keys.flatten(0, 1).mT, out_dtype=torch.float32)
        return flat.unflatten(0, query.shape[:2])
    return query.float() @ keys.float().mT


def _multiplies_into_fp32(query: Tensor) -> bool:
    """Whether cuBLAS can give an fp32 product of this dtype. For bf16 that takes an Ampere or later GPU."""
    if query.dtype == torch.bfloat16:
        return torch.cuda.get_device_capability(query.device) >= (8, 0)
    return query.dtype == torch.float16


class Block(NamedTuple):
    """A causal block: the n-th query attends to the first n keys, or to all of the keys if there are fewer."""

    queries: slice
    keys: slice


class BlockAttention(torch.autograd.Function):
    """Attention that is a union of blocks, on a CPU, with gradients. It needs no mask, and copies no key."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, blocks: Sequence[Block], scale: float) -> Tensor:
        output = torch.zeros_like(query)
        log_mass = torch.full(query.shape[:3], HIDDEN, dtype=torch.promote_types(query.dtype, torch.float32))
        for queries, keys in blocks:
            inputs = query[:, :, queries], key[:, :, keys], value[:, :, keys]
            part, so_far = Part(*cpu_attention(*inputs, is_causal=True, scale=scale)), log_mass[:, :, queries]
            share = (part.log_mass - so_far).sigmoid_()
            output[:, :, queries].lerp_(part.output, share[..., None].to(output.dtype))
            so_far.copy_(so_far.logaddexp(part.log_mass))
        ctx.save_for_backward(query, key, value, output, log_mass)
        ctx.blocks, ctx.scale = blocks, scale
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, log_mass = ctx.saved_tensors
        totals = [torch.zeros_like(tensor) for tensor in (query, key, value)]
        for queries, keys in ctx.blocks:
            # Given the combined output and mass, the kernel returns this block's share of each gradient.
            inputs = query[:, :, queries], key[:, :, keys], value[:, :, keys]
            results = output[:, :, queries], log_mass[:, :, queries]
            shares = cpu_attention_backward(gradient[:, :, queries], *inputs, *results, 0.0, True, scale=ctx.scale)
            for total, tokens, share in zip(totals, (queries, keys, keys), shares, strict=True):
                total[:, :, tokens] += share
        return *totals, None, None
