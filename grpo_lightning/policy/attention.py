"""Hands a model's attention over to a `Layout`, which knows which tokens of a flat batch form a sequence."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from grpo_lightning._common.modes import without_autocast
from grpo_lightning.policy.recurrent import Mixer

IMPLEMENTATION = "grpo_lightning"
# This implementation also asks for each layer's mask. Only the mask tells whether attention in an image is two-way.
WITH_MASKS = "grpo_lightning_with_masks"

# Keywords that do not change what attention computes. Any other keyword (a cap on the scores, a bias, a sparse index)
# rules out the fast path, because it may change the result only at lengths that the check does not reach.
INERT_KEYWORDS = frozenset({"position_ids", "cache_position", "return_dict", "deterministic", "output_router_logits"})


class Unsupported(Exception):
    """The model does something that the fast path does not reproduce."""


class Attention(NamedTuple):
    """The settings of one attention layer.

    Attributes:
        window: The most tokens that a token attends to, itself included.
        sinks: For each head, the score of an extra key that every token attends to, and whose value is zero.
        looks_ahead: Whether the tokens of an image attend to each other in both directions.
    """

    scale: float
    window: int | None = None
    sinks: Tensor | None = None
    looks_ahead: bool = False


class Layout(ABC):
    """Computes attention and recurrent layers for the tokens of one forward pass.

    It is passed to the model as a keyword, so that layers still get it when gradient checkpointing recomputes them.
    """

    @abstractmethod
    def attend(self, query: Tensor, key: Tensor, value: Tensor, how: Attention) -> Tensor:
        """Attention on tensors of shape [batch, heads, tokens, head size]. Keys and values may have fewer heads."""

    @abstractmethod
    def mix(self, mixer: Mixer, inputs: Tensor) -> Tensor:
        """Run a recurrent layer. Inputs and outputs are [batch, tokens, width]."""


def _attend_by_layout(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    *,
    layout: Layout | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    s_aux: Tensor | None = None,
    is_causal: bool | None = None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    if layout is None:
        raise Unsupported("its layers do not pass keyword arguments on to their attention function")
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    looks_ahead = attention_mask is not None and attention_mask.dtype == torch.bool and attention_mask.shape[-1] == 1
    if (attention_mask is not None and not looks_ahead) or not is_causal:
        raise Unsupported("its attention uses a custom mask")
    for name in keywords.keys() - INERT_KEYWORDS:
        if isinstance(keywords[name], Tensor) or keywords[name]:
            raise Unsupported(f"its attention uses `{name}`")

    how = Attention(query.shape[-1] ** -0.5 if scaling is None else scaling, sliding_window, s_aux, looks_ahead)
    # Under autocast, rotary embeddings leave queries and keys in fp32 beside 16-bit values.
    with without_autocast(query.device.type):
        output = layout.attend(query.to(value.dtype), key.to(value.dtype), value, how)
    return output.transpose(1, 2).contiguous(), None


def _sees_next(*, mask_function: Callable[..., Tensor], q_length: int, device: torch.device, **_: Any) -> Tensor | None:
    """Replaces the mask with a flag [1, 1, tokens, 1] for each token that sees the next token. None if none does."""
    queries = torch.arange(q_length, device=device)
    first = torch.zeros_like(queries)
    sees_next = mask_function(first, first, queries, (queries + 1).clamp(max=q_length - 1)) & (queries < q_length - 1)
    return sees_next.view(1, 1, -1, 1) if sees_next.any() else None


AttentionInterface.register(IMPLEMENTATION, _attend_by_layout)
AttentionInterface.register(WITH_MASKS, _attend_by_layout)
AttentionMaskInterface.register(WITH_MASKS, _sees_next)
