"""What a loss and an advantage estimator are given, be they built in or a user's own."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class AdvantageInputs:
    """A whole rollout. Each tensor is [prompts, completions of each], and NaN marks "not scored".

    Attributes:
        rewards: The weighted total of `scores`.
        scores: Each reward's own, by its name.
        weights: Each reward's weight.
        lengths: The number of tokens that the model wrote.
        token_ids: Those tokens, as `token_ids[prompt][completion]`.
        completions: Their text, as `completions[prompt][completion]`.
        prompts: The text of each prompt.
        columns: The data's other columns by name, each with a value for each prompt.
    """

    rewards: Tensor
    scores: dict[str, Tensor]
    weights: dict[str, float]
    lengths: Tensor
    token_ids: list[list[list[int]]] = field(default_factory=list)
    completions: list[list[str]] = field(default_factory=list)
    prompts: list[str] = field(default_factory=list)
    columns: dict[str, list[Any]] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class LossInputs:
    """Some whole completions, end to end. Each tensor has one entry for each token that the model wrote.

    Attributes:
        logprobs: Under the policy, with a gradient.
        entropy: Of the policy's distribution, with a gradient.
        old_logprobs: Under the policy as it was when the rollout was generated.
        sampler_logprobs: The same, or with vLLM as far from them as vLLM's were.
        reference_logprobs: Under the reference, if `beta` is above 0.
        advantages: That of the token or of its completion, plus any teacher's term.
        corrections: The weights that correct for vLLM, or ones. What `loss_fn` returns is multiplied by them.
        lengths: The number of tokens in each completion.
        token_ids: The tokens.
        hidden_states: The policy's last layer where it predicts the token, [tokens, width], with a gradient.
        entropy_mask: Which tokens `top_entropy_quantile` leaves in the policy term, or None for all.
        completions: The text of each completion.
        prompts: The text of each completion's prompt.
        columns: The data's other columns by name, each with a value for each completion.
        teacher_logprobs: Under the teacher, if there is one.
        is_filler: Whether the rank had nothing left to train, so that this loss gets the weight 0.
        metrics: Put a value for each token in here, and its mean over the step is logged under that name.
    """

    logprobs: Tensor
    entropy: Tensor
    old_logprobs: Tensor
    sampler_logprobs: Tensor
    reference_logprobs: Tensor | None
    advantages: Tensor
    corrections: Tensor
    lengths: list[int]
    token_ids: Tensor = field(default_factory=Tensor)
    hidden_states: Tensor | None = None
    entropy_mask: Tensor | None = None
    completions: list[str] = field(default_factory=list)
    prompts: list[str] = field(default_factory=list)
    columns: dict[str, list[Any]] = field(default_factory=dict)
    teacher_logprobs: Tensor | None = None
    is_filler: bool = False
    metrics: dict[str, Tensor] = field(default_factory=dict)

    def completion_sum(self, values: Tensor) -> Tensor:
        """For each token, the sum of `values` over its completion."""
        return torch.cat([own.sum().expand_as(own) for own in values.split(self.lengths)])

    def completion_mean(self, values: Tensor) -> Tensor:
        """For each token, the mean of `values` over its completion."""
        return torch.cat([own.mean().expand_as(own) for own in values.split(self.lengths)])
