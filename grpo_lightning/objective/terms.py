"""The policy terms. Each term returns the loss of every token, and per-token metrics whose means are logged."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from grpo_lightning._common.arguments import shape_of
from grpo_lightning.objective.inputs import LossInputs
from grpo_lightning.objective.options import Objective

# exp(20) is about 5e8: beyond any healthy ratio, and small enough that squared gradients stay finite in fp32.
MAX_EXPONENT = 20.0
VESPO_SMALLEST_LOG_WEIGHT = math.log(1e-8)
VESPO_SMALLEST_LAMBDA = 1e-4

Term = tuple[Tensor, dict[str, Tensor]]


def clipped(inputs: LossInputs, objective: Objective) -> Term:
    """PPO's surrogate: no gradient once the ratio has moved far enough in the advantage's direction."""
    low, high = objective.clip_range
    ratio = _ratio(inputs, objective).clamp(max=objective.delta or math.inf)
    is_low, is_high = (ratio < low) & (inputs.advantages < 0), (ratio > high) & (inputs.advantages > 0)
    losses = -torch.where(is_low | is_high, ratio.clamp(low, high), ratio) * inputs.advantages
    return losses, {"clip_ratio/low_mean": is_low, "clip_ratio/high_mean": is_high}


def cispo(inputs: LossInputs, objective: Objective) -> Term:
    """CISPO uses the capped ratio as a constant weight, so that every token keeps a gradient."""
    ratio, cap = _ratio(inputs, objective).detach(), objective.ratio_cap
    losses = -ratio.clamp(max=cap) * inputs.advantages * inputs.logprobs
    return losses, {"cispo_clip_ratio": (ratio > cap) & (inputs.advantages > 0)}


def sapo(inputs: LossInputs, objective: Objective) -> Term:
    """SAPO replaces the clip with a smooth gate."""
    temperature = torch.where(inputs.advantages > 0, objective.sapo_temperature_pos, objective.sapo_temperature_neg)
    gate = 4 / temperature * torch.sigmoid(temperature * (_ratio(inputs, objective) - 1))
    return -gate * inputs.advantages, {}


def vespo(inputs: LossInputs, objective: Objective) -> Term:
    """VESPO weights a completion by a gamma-shaped function of its sequence ratio, including vLLM's corrections."""
    is_kept, is_good = inputs.corrections > 0, inputs.advantages >= 0
    log_ratios = (inputs.logprobs.detach() - inputs.old_logprobs).clamp(-MAX_EXPONENT, MAX_EXPONENT)
    log_ratios += inputs.corrections.log().clamp(VESPO_SMALLEST_LOG_WEIGHT, MAX_EXPONENT)
    log_weight = inputs.completion_sum(log_ratios * is_kept).clamp(VESPO_SMALLEST_LOG_WEIGHT, MAX_EXPONENT)

    power = torch.where(is_good, objective.vespo_k_pos, objective.vespo_k_neg)
    decay = torch.where(is_good, objective.vespo_lambda_pos, objective.vespo_lambda_neg).clamp(VESPO_SMALLEST_LAMBDA)
    phi = (power * log_weight + decay * (1 - log_weight.exp())).exp().nan_to_num(posinf=0.0)
    return -phi * inputs.advantages * inputs.logprobs * is_kept, {"vespo/phi_seq_mean": phi}


def users_own(inputs: LossInputs, objective: Objective) -> Term:
    assert objective.loss_fn is not None
    result = objective.loss_fn(inputs)
    losses, metrics = result if isinstance(result, tuple) else (result, {})
    named = {f"loss_fn/{name}": metrics[name] for name in sorted(metrics)}
    return checked_losses(losses, replace(inputs, metrics=named), "loss_fn"), named


def checked_losses(losses: Any, inputs: LossInputs, source: str = "compute_loss") -> Tensor:
    """Check the losses from a user's function, and the metrics in `inputs`."""
    for name, values in [("the loss", losses), *inputs.metrics.items()]:
        if shape_of(values) != shape_of(inputs.logprobs):
            raise ValueError(
                f"`{source}` must give {name} for each of the {len(inputs.logprobs)} tokens, not {shape_of(values)}."
                " Leave the averaging to the trainer, which divides by the step's denominator for `loss_type`."
            )
    if not losses.requires_grad:
        raise ValueError(f"What `{source}` returned has no gradient. Compute it from `logprobs` or `entropy`.")
    return losses


def term_of(objective: Objective) -> Callable[[LossInputs, Objective], Term]:
    if objective.loss_fn is not None:
        return users_own
    return {"cispo": cispo, "sapo": sapo, "vespo": vespo}.get(objective.loss_type, clipped)


def bounded_exp(exponent: Tensor) -> Tensor:
    """exp, continued as its tangent beyond MAX_EXPONENT: finite, with a gradient that keeps its direction."""
    bounded = exponent.clamp(max=MAX_EXPONENT)
    return bounded.exp() * (1 + (exponent - bounded))


def _ratio(inputs: LossInputs, objective: Objective) -> Tensor:
    log_ratios = inputs.logprobs - inputs.old_logprobs
    is_by_token = objective.importance_sampling_level == "token"
    return bounded_exp(log_ratios if is_by_token else inputs.completion_mean(log_ratios))
