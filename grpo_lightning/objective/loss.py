"""The loss: a weighted sum over tokens, whose weights are known for the whole step.

No mean is taken here, so the total loss does not depend on how a step is split into micro-batches.
"""

import torch
from torch import Tensor

from grpo_lightning.objective.inputs import LossInputs
from grpo_lightning.objective.options import Objective
from grpo_lightning.objective.terms import bounded_exp, term_of, vespo


def token_weights(lengths: Tensor, objective: Objective, max_completion_length: int, usual_tokens: float) -> Tensor:
    """For each completion of a step, the weight of each of its tokens in the loss.

    `lengths` holds the trained tokens of every completion in the step, with 0 for a masked completion. `usual_tokens`
    is the step's number of completions times the mean length in the rollout, which may span several steps.
    """
    completions = len(lengths)
    by_completion = lengths * completions
    denominators: dict[str, Tensor | float] = {
        "grpo": by_completion,
        "sapo": by_completion,
        "dr_grpo": completions * max_completion_length,
        "luspo": completions,
        "bnpo": lengths.sum(),
    }
    denominator = torch.as_tensor(denominators.get(objective.loss_type, usual_tokens), dtype=torch.float64)
    return torch.where(lengths > 0, 1 / denominator, 0.0)


def token_losses(inputs: LossInputs, objective: Objective) -> Tensor:
    """Each token's masked and corrected policy term, plus the KL penalty. Adds the metrics to `inputs.metrics`."""
    term = term_of(objective)
    losses, metrics = term(inputs, objective)
    if inputs.entropy_mask is not None:
        losses = losses * inputs.entropy_mask
    if objective.off_policy_mask_threshold is not None:
        drift = inputs.completion_mean(inputs.sampler_logprobs - inputs.logprobs.detach())
        losses = losses * ((inputs.advantages >= 0) | (drift <= objective.off_policy_mask_threshold))
    if term is not vespo:
        losses = losses * inputs.corrections
    if inputs.reference_logprobs is not None:
        metrics["kl"] = _kl(inputs, inputs.reference_logprobs, objective)
        losses = losses + objective.beta * metrics["kl"]
    inputs.metrics.update({name: values.detach() for name, values in metrics.items()})
    return losses


def _kl(inputs: LossInputs, reference_logprobs: Tensor, objective: Objective) -> Tensor:
    log_gap = reference_logprobs - inputs.logprobs
    if not objective.use_bias_correction_kl:
        return bounded_exp(log_gap) - (log_gap + 1)
    # ratio * (exp(gap) - gap - 1), multiplied out: the exponential is then a constant, and the gradient is not the
    # difference of two huge terms.
    ratio = bounded_exp(inputs.logprobs - inputs.old_logprobs)
    return bounded_exp(reference_logprobs - inputs.old_logprobs) - ratio * (log_gap + 1)
