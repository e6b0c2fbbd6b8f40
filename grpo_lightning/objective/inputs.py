"""The inputs of an advantage estimator and of a loss, for both the built-in functions and a user's functions."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class AdvantageInputs:
    """The scored rollout that `advantage_fn` and `GRPOModule.compute_advantages` receive.

    Every tensor has the shape [prompts, completions per prompt]. NaN marks a completion that was not scored.

    ```python
    def centred(inputs: AdvantageInputs) -> torch.Tensor:
        return inputs.rewards - inputs.rewards.nanmean(dim=1, keepdim=True)
    ```

    Attributes:
        rewards: The total reward of each completion, which is the weighted sum of `scores`.
        scores: The unweighted scores of each reward, by the reward's name.
        weights: The weight of each reward, by the reward's name.
        lengths: The number of tokens that the model wrote in each completion.
        token_ids: The ids of the tokens that the model wrote, as `token_ids[prompt][completion]`.
        completions: The text of each completion, as `completions[prompt][completion]`.
        prompts: The text of each prompt.
        columns: The data's other columns by name, each with one value per prompt.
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
    """The micro-batch that `loss_fn` and `GRPOModule.compute_loss` receive.

    It holds whole completions, concatenated without padding. Every tensor has one entry for each token that the model
    wrote. Use `completion_sum` and `completion_mean` to reduce within a completion.

    ```python
    def reinforce(inputs: LossInputs) -> torch.Tensor:
        return -inputs.logprobs * inputs.advantages
    ```

    Attributes:
        logprobs: The log-probs under the current policy, with a gradient.
        entropy: The entropy of the policy's distribution at each token, with a gradient.
        old_logprobs: The log-probs under the policy as it was when the rollout was generated.
        sampler_logprobs: `old_logprobs` plus the difference between the sampler's log-probs and the trainer's. Without
            vLLM, they equal `old_logprobs`.
        reference_logprobs: The log-probs under the reference model, or None if `beta` is 0.
        advantages: The advantage of each token, including the teacher's term in distillation. Usually all tokens of a
            completion have the same advantage.
        corrections: The importance weights that correct for vLLM, or all ones. The result of `loss_fn` is multiplied by
            these weights for you.
        lengths: The number of tokens in each completion.
        token_ids: The id of each token.
        hidden_states: The policy's last hidden state at the position that predicts each token, with a gradient. The
            shape is [tokens, hidden size].
        entropy_mask: Which tokens `top_entropy_quantile` keeps in the policy term, or None if it keeps all tokens.
        completions: The text of each completion.
        prompts: The text of each completion's prompt.
        columns: The data's other columns by name, each with one value per completion.
        teacher_logprobs: The log-probs under the teacher, or None if there is no teacher.
        is_filler: Whether this is a placeholder micro-batch, which a rank runs when it has no completions left. Its
            loss gets the weight 0.
        metrics: Add a tensor with one value per token here, and its mean over the step is logged under its key.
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
        """Sum `values` over each completion, and repeat the sum for each of the completion's tokens.

        Args:
            values: One value per token.
        """
        return torch.cat([own.sum().expand_as(own) for own in values.split(self.lengths)])

    def completion_mean(self, values: Tensor) -> Tensor:
        """Average `values` over each completion, and repeat the mean for each of the completion's tokens.

        Args:
            values: One value per token.
        """
        return torch.cat([own.mean().expand_as(own) for own in values.split(self.lengths)])
