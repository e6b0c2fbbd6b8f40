"""From rewards to advantages. NaN marks a completion that was not scored."""

import torch
from torch import Tensor

from grpo_lightning.objective.options import Objective

# Added to a standard deviation, so that a nearly tied group does not blow its differences up.
STD_EPSILON = 1e-4


def total_rewards(scores: Tensor, weights: Tensor) -> Tensor:
    """The weighted sum of `scores` [..., functions] over the functions that gave one; NaN where none did."""
    return (scores * weights).nansum(-1).masked_fill(scores.isnan().all(-1), torch.nan)


def advantages(rewards: Tensor, objective: Objective) -> Tensor:
    """How much better than its group each completion is. Both shapes are [groups, completions]."""
    centred = rewards - rewards.nanmean(-1, keepdim=True)
    if objective.scale_rewards == "group":
        centred = centred / (nanstd(rewards)[:, None] + STD_EPSILON)
    elif objective.scale_rewards == "batch":
        centred = centred / (nanstd(rewards.flatten()) + STD_EPSILON)
    # The mean of equal numbers can round away from them, so ties are found by comparison.
    return centred.masked_fill(rewards.isnan() | tied(rewards)[:, None], 0.0)


def tied(rewards: Tensor) -> Tensor:
    """Whether the scored entries along the last dimension hold no two different values."""
    return rewards.nan_to_num(-torch.inf).amax(-1) <= rewards.nan_to_num(torch.inf).amin(-1)


def nanstd(values: Tensor) -> Tensor:
    """The sample standard deviation along the last dimension, skipping NaN; NaN for fewer than two values."""
    squares = (values - values.nanmean(-1, keepdim=True)).square().nansum(-1)
    degrees_of_freedom = ((~values.isnan()).sum(-1) - 1).clamp(min=0)
    return (squares / degrees_of_freedom).sqrt()
