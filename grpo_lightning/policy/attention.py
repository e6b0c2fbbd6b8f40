"""Routes a model's attention to a layout, an object that knows which tokens of a flat batch belong together."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

from grpo_lightning._common.modes import without_autocast

IMPLEMENTATION = "grpo_lightning"

# Keywords that reach an attention function without asking anything of it. Any other (a cap on the scores, sinks, a
# bias, a sparse index) may change the result only at lengths that no check reaches, so it rules the fast path out.
INERT_KEYWORDS = frozenset({"position_ids", "cache_position", "return_dict", "deterministic", "output_router_logits"})


class Unsupported(Exception):
    """The model does something that the fast path does not reproduce."""


class Layout(ABC):
    """Computes attention for one forward pass. It travels as a keyword, so recomputed layers find it again."""

    @abstractmethod
    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        """Attention of one layer, in which a token sees at most `window` tokens, itself included.

        Inputs and result are [batch, heads, tokens, head size]. Keys and values may have fewer heads.
        """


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
    is_causal: bool | None = None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    if layout is None:
        raise Unsupported("its layers do not pass keywords on to their attention")
    if attention_mask is not None or not (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        raise Unsupported("its attention has a mask of its own")
    for name in keywords.keys() - INERT_KEYWORDS:
        if isinstance(keywords[name], Tensor) or keywords[name]:
            raise Unsupported(f"its attention uses `{name}`")

    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    # Under autocast, rotary embeddings leave queries and keys in fp32 beside 16-bit values.
    with without_autocast(query.device.type):
        output = layout.attend(query.to(value.dtype), key.to(value.dtype), value, scale, sliding_window)
    return output.transpose(1, 2).contiguous(), None


AttentionInterface.register(IMPLEMENTATION, _attend_by_layout)
