"""From rewards to advantages. NaN marks a completion that was not scored."""

import copy
from typing import Any

import torch
from torch import Tensor

from grpo_lightning._common.arguments import shape_of
from grpo_lightning.objective.inputs import AdvantageInputs
from grpo_lightning.objective.options import Objective

# Added to a standard deviation, so that tiny differences in a nearly tied group are not magnified.
STD_EPSILON = 1e-4


def total_rewards(scores: Tensor, weights: Tensor) -> Tensor:
    """The weighted sum of `scores` [..., functions] without the NaN entries. It is NaN if all entries are NaN."""
    return (scores * weights).nansum(-1).masked_fill(scores.isnan().all(-1), torch.nan)


def advantages(inputs: AdvantageInputs, objective: Objective) -> Tensor:
    """The advantage of each completion, [groups, completions]. An unscored completion gets 0."""
    if objective.advantage_fn is not None:
        shared = {id(inputs.columns): inputs.columns}  # Columns may hold objects that cannot be copied.
        return checked_advantages(objective.advantage_fn(copy.deepcopy(inputs, shared)), inputs, "advantage_fn")
    if objective.multi_objective_aggregation == "sum_then_normalize" or not inputs.scores:
        return group_relative(inputs.rewards, objective)
    each = [inputs.weights[name] * group_relative(scores, objective) for name, scores in inputs.scores.items()]
    # Every group's mean is 0 already.
    total = torch.stack(each).sum(0).masked_fill(inputs.rewards.isnan(), torch.nan)
    return (total / (nanstd(total.flatten()) + STD_EPSILON)).nan_to_num(0.0)


def with_distillation(advantages: Tensor, teacher_logprobs: Tensor, logprobs: Tensor, objective: Objective) -> Tensor:
    """Each token's advantage plus the teacher's term, whose policy gradient is that of the token's reverse KL."""
    return advantages + objective.distillation_coef * (teacher_logprobs - logprobs.detach())


def group_relative(rewards: Tensor, objective: Objective) -> Tensor:
    centred = rewards - rewards.nanmean(-1, keepdim=True)
    if objective.baseline == "leave_one_out":
        scored = (~rewards.isnan()).sum(-1, keepdim=True)
        centred = centred * scored / (scored - 1)
    if objective.scale_rewards == "group":
        centred = centred / (nanstd(rewards)[:, None] + STD_EPSILON)
    elif objective.scale_rewards == "batch":
        centred = centred / (nanstd(rewards.flatten()) + STD_EPSILON)
    # The mean of equal numbers can round away from them, so ties are found by comparison.
    return centred.masked_fill(rewards.isnan() | tied(rewards)[:, None], 0.0)


def tied_groups(inputs: AdvantageInputs, objective: Objective) -> Tensor:
    """For each group, whether its completions all tie when the rewards are combined as `objective` says."""
    if objective.multi_objective_aggregation == "sum_then_normalize":
        return tied(inputs.rewards)
    return torch.stack([tied(inputs.weights[name] * scores) for name, scores in inputs.scores.items()]).all(0)


def checked_advantages(result: Any, inputs: AdvantageInputs, source: str = "compute_advantages") -> Tensor:
    """Check the advantages from a user's function. Set them to 0 for unscored completions and for padding."""
    shape, longest = list(inputs.rewards.shape), int(inputs.lengths.max())
    if shape_of(result) not in (shape, [*shape, longest]):
        raise ValueError(
            f"`{source}` must return a tensor of the rewards' shape {shape}, not {shape_of(result)}. To give each token"
            f" its own advantage, return the shape {[*shape, longest]}."
        )
    is_void = inputs.rewards.isnan()
    if result.ndim == 3:
        is_void = is_void[..., None] | (torch.arange(longest) >= inputs.lengths[..., None])
    result = result.detach().to(inputs.rewards).masked_fill(is_void, 0.0)
    if not result.isfinite().all():
        raise ValueError(
            f"`{source}` returned an advantage that is not finite. Handle groups whose rewards are all equal (their"
            " standard deviation is 0), and NaN rewards, which mark unscored completions."
        )
    return result


def tied(rewards: Tensor) -> Tensor:
    """Whether all entries along the last dimension are equal, ignoring NaN."""
    return rewards.nan_to_num(-torch.inf).amax(-1) <= rewards.nan_to_num(torch.inf).amin(-1)


def nanstd(values: Tensor) -> Tensor:
    """The sample standard deviation along the last dimension, skipping NaN; NaN for fewer than two values."""
    squares = (values - values.nanmean(-1, keepdim=True)).square().nansum(-1)
    degrees_of_freedom = ((~values.isnan()).sum(-1) - 1).clamp(min=0)
    return (squares / degrees_of_freedom).sqrt()
