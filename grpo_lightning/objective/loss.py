"""The loss: a weighted sum over tokens, whose weights are known for the whole step.

Because nothing here is a mean, the losses of any cut of a step into pieces add up to the same number.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from grpo_lightning.objective.options import Objective

# exp(20) is about 5e8: beyond any healthy ratio, and small enough that squared gradients stay finite in fp32.
MAX_EXPONENT = 20.0


@dataclass(frozen=True)
class LossInputs:
    """One fp32 entry per completion token. Only `logprobs` carries a gradient."""

    logprobs: Tensor
    old_logprobs: Tensor
    reference_logprobs: Tensor | None
    advantages: Tensor
    weights: Tensor
    corrections: Tensor | None = None


@dataclass(frozen=True)
class Loss:
    """The scalar to differentiate, and per-token detail for the metrics."""

    value: Tensor
    kl: Tensor | None
    clipped_low: Tensor
    clipped_high: Tensor


def token_weights(lengths: Tensor, objective: Objective, max_completion_length: int) -> Tensor:
    """The weight of each token of each completion, from all of the step's trained `lengths` (0 where masked)."""
    denominators = {
        "dapo": lengths.sum().expand_as(lengths),
        "grpo": lengths * len(lengths),
        "dr_grpo": torch.full_like(lengths, len(lengths) * max_completion_length),
    }
    return torch.where(lengths > 0, 1 / denominators[objective.loss_type].double(), 0.0)


def clipped_loss(inputs: LossInputs, objective: Objective) -> Loss:
    """PPO's clipped surrogate plus the KL penalty."""
    low, high = objective.clip_range
    ratio = _bounded_exp(inputs.logprobs - inputs.old_logprobs)
    clipped_low = (ratio < low) & (inputs.advantages < 0)
    clipped_high = (ratio > high) & (inputs.advantages > 0)
    per_token = -torch.where(clipped_low | clipped_high, ratio.clamp(low, high), ratio) * inputs.advantages
    if inputs.corrections is not None:
        per_token = per_token * inputs.corrections

    kl = None
    if inputs.reference_logprobs is not None:
        log_gap = inputs.reference_logprobs - inputs.logprobs
        if objective.use_bias_correction_kl:
            # ratio * (exp(gap) - gap - 1), multiplied out: the exponential is then a constant, and the gradient is
            # not the difference of two huge terms.
            kl = _bounded_exp(inputs.reference_logprobs - inputs.old_logprobs) - ratio * (log_gap + 1)
        else:
            kl = _bounded_exp(log_gap) - (log_gap + 1)
        per_token = per_token + objective.beta * kl

    return Loss((per_token * inputs.weights).sum(), None if kl is None else kl.detach(), clipped_low, clipped_high)


def _bounded_exp(exponent: Tensor) -> Tensor:
    """exp, continued as its tangent beyond MAX_EXPONENT: finite, with a gradient that keeps its direction."""
    bounded = exponent.clamp(max=MAX_EXPONENT)
    return bounded.exp() * (1 + (exponent - bounded))
