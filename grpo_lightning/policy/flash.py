"""torch's flash attention over sequences of unequal length, for GPUs. Tensors are [tokens, heads, head size]."""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.varlen import AuxRequest, varlen_attn

from grpo_lightning._common.modes import without_cudnn_attention
from grpo_lightning._compat.torch import flash_attention
from grpo_lightning.policy.attention import Attention

LARGEST_HEAD = 256
# CUDA's limit on the dimension of a kernel's grid that counts the sequences.
MOST_SEQUENCES = 65_535
# In torch 2.11, `varlen_attn` has no `enable_gqa` (it is always on), and only the private operator takes `seqused_k`.
IS_RECENT = "seqused_k" in inspect.signature(varlen_attn).parameters


class Sequences(NamedTuple):
    """The int32 offsets of each sequence's queries and keys, followed by the total, and the longest of each."""

    query_starts: Tensor
    key_starts: Tensor
    most_queries: int
    most_keys: int


def can_flash(key: Tensor, value: Tensor) -> bool:
    size = key.shape[-1]
    fits = key.element_size() == 2 and size == value.shape[-1] and size % 8 == 0 and size <= LARGEST_HEAD
    if not (key.is_cuda and fits):
        return False
    is_on = torch.backends.cuda.is_flash_attention_available() and torch.backends.cuda.flash_sdp_enabled()
    return is_on and torch.cuda.get_device_capability(key.device) >= (8, 0)


@without_cudnn_attention()
def attend_causally(query: Tensor, key: Tensor, value: Tensor, sequences: Sequences, how: Attention) -> Any:
    """Causal attention, with gradients. The queries of a sequence belong to its last tokens."""
    options: dict[str, Any] = {"enable_gqa": True} if IS_RECENT else {}
    options |= {"scale": how.scale, "window_size": (-1 if how.window is None else how.window - 1, 0)}
    if how.sinks is None:
        return varlen_attn(query, key, value, *sequences, **options)
    output, log_mass = varlen_attn(query, key, value, *sequences, return_aux=AuxRequest(True), **options)
    log_mass = log_mass.detach().T
    if torch.is_grad_enabled():
        # The kernel's log-sum-exp has no gradient. The mean score under fixed attention weights has exactly that
        # gradient, so it is added with a value of zero.
        mean_key: Any = varlen_attn(query.detach(), key.detach(), key, *sequences, **options)
        mean_score = how.scale * (query.float() * mean_key).sum(-1)
        log_mass = log_mass + (mean_score - mean_score.detach())
    return output * (log_mass - how.sinks).sigmoid().to(output.dtype)[..., None]


@without_cudnn_attention()
def attend_to_first(
    query: Tensor, key: Tensor, value: Tensor, sequences: Sequences, lengths: Tensor, scale: float
) -> Any:
    """Each query sees the first `lengths` keys of its sequence. Also returns the log-sum-exp, [heads, tokens]."""
    if IS_RECENT:
        return varlen_attn(query, key, value, *sequences, scale=scale, seqused_k=lengths, return_aux=AuxRequest(True))
    return flash_attention(query, key, value, *sequences, 0.0, False, False, scale=scale, seqused_k=lengths)[:2]
