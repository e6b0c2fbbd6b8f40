"""CPU kernels for the operators that only CUDA has. Add any other that the code under test reaches."""

import torch

aten = torch.ops.aten
LIBRARY = torch.library.Library("aten", "IMPL")


def register():
    LIBRARY.impl("_flash_attention_forward", _flash_attention, "CPU")
    LIBRARY.impl("_flash_attention_backward", _flash_attention_backward, "CPU")
    LIBRARY.impl("_fused_rms_norm", _rms_norm, "CPU")
    LIBRARY.impl("_fused_rms_norm_backward", _rms_norm_backward, "CPU")
    LIBRARY.impl("bmm.dtype", _widening_product, "CPU")
    LIBRARY.impl("histc", _histogram, "AutogradCUDA")
    LIBRARY.impl("record_stream", lambda *_: None, "CPU")
    # A CUDA build would ask the real device which of its fused kernels to take.
    for key in ("AutogradCUDA", "CUDA"):
        LIBRARY.impl("scaled_dot_product_attention", _attention, key)


def _attention(query, key, value, mask=None, dropout=0.0, is_causal=False, **options):
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, -torch.inf)
    return aten._scaled_dot_product_attention_math(query, key, value, mask, dropout, is_causal, **options)[0]


def _histogram(values, bins=100, low=0, high=0):
    """Unlike the CPU's, it takes integers."""
    return values.cpu().float().histc(bins, low, high).to(values)


def _widening_product(left, right, dtype):
    if left.dtype == torch.bfloat16 and torch.cuda.get_device_capability() < (8, 0):
        raise RuntimeError("bgemm from BFloat16 to float needs compute capability 8.0 or higher")
    return left.to(dtype) @ right.to(dtype)


def _rms_norm(inputs, shape, weight, epsilon):
    scale = (inputs.float().square().mean(list(range(-len(shape), 0)), keepdim=True) + epsilon).rsqrt()
    return (inputs * scale * (1 if weight is None else weight)).to(inputs.dtype), scale


def _rms_norm_backward(gradient, inputs, shape, scale, weight, wanted):
    normalised, last = inputs * scale, list(range(-len(shape), 0))
    weighted = gradient if weight is None else gradient * weight
    for_inputs = (weighted - normalised * (weighted * normalised).mean(last, keepdim=True)) * scale
    return for_inputs.to(inputs.dtype), (gradient * normalised).sum_to_size(shape).to(weight) if wanted[1] else None


def _sequences(query, key, value, query_starts, key_starts, max_q, max_k, is_causal, options):
    """For each sequence: where its queries and keys are, those in fp32 with a key head per query head, and the scores.

    The checks are those of the real kernel. A sequence's queries are its last tokens.
    """
    heads, size = query.shape[1:]
    if {query.dtype, key.dtype, value.dtype} not in ({torch.float16}, {torch.bfloat16}) or size % 8 or size > 256:
        raise RuntimeError("FlashAttention takes 16-bit heads whose size is a multiple of 8, up to 256")
    if {query_starts.dtype, key_starts.dtype} != {torch.int32} or any(x.stride(-1) != 1 for x in (query, key, value)):
        raise RuntimeError("FlashAttention takes int32 offsets, and heads that are contiguous")
    table, used = options.get("block_table"), options.get("seqused_k")
    if table is not None and key.shape[1] % 256:
        raise RuntimeError("Paged KV cache block size must be divisible by 256")
    left, right = (options.get(f"window_size_{side}") for side in ("left", "right"))
    left, right = -1 if left is None else left, 0 if is_causal else -1 if right is None else right

    for row in range(len(query_starts) - 1):
        own = slice(*query_starts[row : row + 2].tolist())
        span = slice(*key_starts[row : row + 2].tolist()) if table is None else table[row].long()
        queries, length = query[own].float(), None if used is None else used[row]
        keys, values = (
            x[span].flatten(0, -3)[:length].float().repeat_interleave(heads // x.shape[-2], 1) for x in (key, value)
        )
        if len(queries) > max_q or len(keys) > max_k:
            raise RuntimeError("FlashAttention would silently skip the tokens beyond `max_q` or `max_k`")
        back = torch.arange(len(keys) - len(queries), len(keys))[:, None] - torch.arange(len(keys))
        hidden = ((back > left) & (left >= 0)) | ((-back > right) & (right >= 0))
        scores = torch.einsum("qhd,khd->hqk", queries, keys) * _scale(query, options)
        yield own, span, queries, keys, values, scores.masked_fill(hidden, -torch.inf)


def _scale(query, options):
    return options.get("scale") or query.shape[-1] ** -0.5


def _flash_attention(query, key, value, query_starts, key_starts, max_q, max_k, _, is_causal, __, **options):
    output, log_mass = torch.empty_like(query), torch.empty(query.shape[1], len(query))
    sizes = query_starts, key_starts, max_q, max_k
    for own, *_, values, scores in _sequences(query, key, value, *sizes, is_causal, options):
        output[own], log_mass[:, own] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), values), scores.logsumexp(-1)
    return output, log_mass, torch.zeros(2, dtype=torch.uint64), torch.empty(0), torch.empty(0)


def _flash_attention_backward(gradient, query, key, value, output, log_mass, *arguments, **options):
    *sizes, _, is_causal, _, _ = arguments
    for_query, for_key, for_value = map(torch.zeros_like, (query, key, value))
    for own, span, queries, keys, values, scores in _sequences(query, key, value, *sizes, is_causal, options):
        weights, upstream = (scores - log_mass[:, own, None]).exp(), gradient[own].float()
        centre = (upstream * output[own]).sum(-1).T[..., None]
        for_scores = weights * (torch.einsum("qhd,khd->hqk", upstream, values) - centre) * _scale(query, options)
        for_query[own] = torch.einsum("hqk,khd->qhd", for_scores, keys)
        for total, left, right in ((for_key, for_scores, queries), (for_value, weights, upstream)):
            total[span] = torch.einsum("hqk,qhd->khd", left, right).unflatten(1, (key.shape[1], -1)).sum(2)
    return for_query, for_key, for_value
