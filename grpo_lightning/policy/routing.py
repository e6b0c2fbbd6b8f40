"""Router statistics for the load-balancing loss of a mixture of experts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from grpo_lightning._common.models import causal_lm

EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


def balance_coefficient(config: Any, wanted: float | None) -> float:
    """The weight of the load-balancing loss: `wanted` if it is given, or else the config's. 0 for a dense model."""
    config = config.get_text_config()
    # Some families have one config for their dense and their sparse models.
    is_dense = not getattr(config, "is_moe", True) or any((getattr(config, name, 2) or 0) < 2 for name in EXPERT_COUNTS)
    can_balance = hasattr(config, "output_router_logits") and hasattr(config, "num_experts_per_tok") and not is_dense
    if wanted and not can_balance:
        raise ValueError(
            "`router_aux_loss_coef` is for a mixture of experts that reports its routers' logits, and this"
            f" {config.model_type} model does not report any. Leave the option out."
        )
    own = getattr(config, "router_aux_loss_coef", None) if can_balance else None
    return (own or 0.0) if wanted is None else wanted


def routing_totals(model: nn.Module, router_logits: Sequence[Tensor] | None, counts: Tensor) -> Tensor:
    """[2, experts]: how often each expert was chosen, and the sum of its probability, over all layers and tokens.

    `counts` [tokens] says how many times each token is counted. Only the probabilities have a gradient.
    """
    if not router_logits:
        raise ValueError(
            "The model reported no router logits, which the load-balancing loss needs. Set `router_aux_loss_coef=0`."
        )
    chosen = causal_lm(model).config.get_text_config().num_experts_per_tok
    totals = []
    for logits in router_logits:
        probabilities = logits.reshape(len(counts), -1).float().softmax(-1)
        is_chosen = torch.zeros_like(probabilities).scatter_(1, probabilities.topk(chosen).indices, 1.0)
        totals.append((torch.stack([is_chosen, probabilities]) * counts[:, None]).sum(1))
    return torch.stack(totals).sum(0)
