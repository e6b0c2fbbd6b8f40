"""Another advantage estimator: a baseline in which longer completions count for more.

grpo-lightning fit --config quickstart --model examples.length_baseline.LengthBaseline
"""

from torch import Tensor

from grpo_lightning import AdvantageInputs, GRPOModule


class LengthBaseline(GRPOModule):
    """A longer completion has a larger gradient, so this baseline has less variance than the group's plain mean."""

    def compute_advantages(self, inputs: AdvantageInputs) -> Tensor:
        lengths = inputs.lengths * ~inputs.rewards.isnan()  # NaN marks a completion that no reward scored.
        baseline = (inputs.rewards * lengths).nansum(1, keepdim=True) / lengths.sum(1, keepdim=True)
        return inputs.rewards - baseline
