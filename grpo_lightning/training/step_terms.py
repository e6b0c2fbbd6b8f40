"""The parts of the loss that depend on a whole step: entropy mask, entropy bonus and expert load balancing.

The mask and the load-balancing loss need statistics from all micro-batches first. That costs an extra forward pass, and
makes both independent of how the step is split.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from grpo_lightning._common.devices import to_device
from grpo_lightning._common.modes import without_gradients
from grpo_lightning.objective.entropy import AdaptiveEntropy
from grpo_lightning.policy.types import TokenLogprobs
from grpo_lightning.rollout.run import Run
from grpo_lightning.training.micro_batches import MicroBatch, Plan

# Completions with a common prefix have equal entropies there. Rounding must not decide which pass the threshold.
ENTROPY_ROUNDING = 1e-5


class StepTerms:
    """The step-wide loss terms of one optimizer step.

    Attributes:
        entropy_masks: For each of this rank's micro-batches, the tokens that stay in the loss. None means all.
    """

    def __init__(
        self, run: Run, adaptive: AdaptiveEntropy, plan: Plan, forward: Callable[[MicroBatch], TokenLogprobs]
    ) -> None:
        objective, balance_coefficient = run.objective, run.balance_coefficient
        self._objective, self._balance_coefficient, self._adaptive = objective, balance_coefficient, adaptive
        self._batches, self._tokens, self._ranks = plan.micro_batches, plan.tokens, run.ranks
        self._coefficients = -adaptive.applied(objective), balance_coefficient
        self._parts: list[Tensor] = []
        self._crowding: Tensor | None = None
        self.entropy_masks: list[Tensor | None] = [None] * len(self._batches)
        if plan.tokens and (objective.top_entropy_quantile < 1 or balance_coefficient):
            with without_gradients():
                self._survey(list(map(forward, self._batches)))

    def start_again(self) -> None:
        self._parts = []

    def loss(self, batch: MicroBatch, mask: Tensor | None, result: TokenLogprobs) -> Tensor | float:
        """One pass's share of the entropy bonus and the load-balancing loss. `mask` is that pass's entropy mask."""
        if not self._is_on:
            return 0.0
        entropy = balance = result.logprobs.new_zeros(())
        if self._objective.has_entropy_bonus:
            entropy = (result.entropy if mask is None else result.entropy * mask).sum() / max(self._tokens, 1)
        if result.routing is not None and self._crowding is not None:
            balance = (result.routing[1] * to_device(self._crowding, balance.device, result.routing.dtype)).sum()
        parts = torch.stack([entropy, balance]) * (not batch.is_filler)
        self._parts.append(parts.detach())
        return (parts * to_device(self._coefficients, parts.device, parts.dtype)).sum()

    def finish(self, policy_loss: float | None) -> dict[str, float]:
        """The step's metrics. `policy_loss` is None if the step had no tokens in its loss."""
        if not self._is_on or policy_loss is None:
            return {}
        entropy, balance = np.sum(self._ranks.join(torch.stack(self._parts).tolist()), axis=0).tolist()
        metrics = {
            "policy_loss": policy_loss,
            "loss": policy_loss + float(np.dot(self._coefficients, (entropy, balance))),
        }
        if self._objective.has_entropy_bonus:
            metrics["entropy_coef"] = self._objective.entropy_coef
        if self._objective.use_adaptive_entropy:
            metrics["entropy_coef"] = self._adaptive.adapt(self._objective, entropy)
        return metrics | ({"aux_loss": balance} if self._balance_coefficient else {})

    @property
    def _is_on(self) -> bool:
        return self._objective.has_entropy_bonus or self._balance_coefficient > 0

    def _survey(self, results: list[TokenLogprobs]) -> None:
        real = [own for own, batch in zip(results, self._batches, strict=True) if not batch.is_filler]
        if self._objective.top_entropy_quantile < 1:
            entropies = torch.cat(self._ranks.join([own.entropy.cpu() for own in real]))
            threshold = float(np.quantile(entropies, 1 - self._objective.top_entropy_quantile)) * (1 - ENTROPY_ROUNDING)
            self.entropy_masks = [own.entropy >= threshold for own in results]
            self._tokens = int((entropies >= threshold).sum())
        if self._balance_coefficient:
            totals = self._ranks.join([own.routing.cpu() for own in real if own.routing is not None])
            choices, probabilities = torch.stack(totals).double().sum(0)
            # A token's probabilities add up to 1, so their total counts the tokens of all layers.
            self._crowding = len(choices) * choices / probabilities.sum() ** 2
