"""LongRoPE, as in Phi-3.5 and Phi-4-mini, with one set of frequencies for a whole run.

transformers switches to the long frequencies in any pass that holds a long sequence, so a completion's log-probs would
depend on the rest of its batch. This package chooses once, by the longest possible sequence, as vLLM does.
"""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from grpo_lightning._common.models import causal_lm
from grpo_lightning._common.modes import replaced_forwards


def short_limit(config: Any) -> int | None:
    """The most tokens for which the model uses its short frequencies. None if it has no LongRoPE."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


def long_frequencies(model: nn.Module) -> AbstractContextManager[None]:
    """Force the long frequencies, by giving each rotary layer one extra, far position and discarding its result."""
    far = short_limit(causal_lm(model).config)

    def forward(layer: nn.Module, states: Tensor, position_ids: Tensor, **options: Any) -> tuple[Tensor, ...]:
        waves = type(layer).forward(layer, states, F.pad(position_ids, (0, 1), value=far), **options)
        return tuple(wave[:, :-1] for wave in waves)

    layers = [layer for layer in model.modules() if getattr(layer, "rope_type", None) == "longrope"]
    return replaced_forwards({layer: partial(forward, layer) for layer in layers})
