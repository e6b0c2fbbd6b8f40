"""What a loss and an advantage estimator are given, be they built in or a user's own."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class AdvantageInputs:
    """A whole rollout. Each tensor is [prompts, completions of each], and NaN marks "not scored".

    Attributes:
        rewards: The weighted total of `scores`.
        scores: Each reward's own, by its name.
        weights: Each reward's weight.
        lengths: The tokens that the model wrote.
    """

    rewards: Tensor
    scores: dict[str, Tensor]
    weights: dict[str, float]
    lengths: Tensor


@dataclass(frozen=True, kw_only=True)
class LossInputs:
    """Some whole completions, end to end. Each tensor has one fp32 entry per token that the model wrote.

    Attributes:
        logprobs: Under the policy, with a gradient.
        entropy: Of the policy's distribution, with a gradient.
        old_logprobs: Under the policy as it was when the rollout was drawn.
        sampler_logprobs: The same, or with vLLM as far from them as vLLM's were.
        reference_logprobs: Under the reference, if `beta` is above 0.
        advantages: That of the token's completion.
        corrections: The weights that correct for vLLM, or ones. What `loss_fn` returns is multiplied by them.
        lengths: The number of tokens in each completion.
    """

    logprobs: Tensor
    entropy: Tensor
    old_logprobs: Tensor
    sampler_logprobs: Tensor
    reference_logprobs: Tensor | None
    advantages: Tensor
    corrections: Tensor
    lengths: list[int]

    def completion_sum(self, values: Tensor) -> Tensor:
        """For each token, the sum of `values` over its completion."""
        return torch.cat([own.sum().expand_as(own) for own in values.split(self.lengths)])

    def completion_mean(self, values: Tensor) -> Tensor:
        """For each token, the mean of `values` over its completion."""
        return torch.cat([own.mean().expand_as(own) for own in values.split(self.lengths)])
