"""A custom advantage estimator, whose baseline is the group's mean reward weighted by completion length.

grpo-lightning fit --config quickstart --model examples.length_baseline.LengthBaseline
"""

from torch import Tensor

from grpo_lightning import AdvantageInputs, GRPOModule


class LengthBaseline(GRPOModule):
    """Longer completions have larger gradients, so this baseline gives less variance than the unweighted mean."""

    def compute_advantages(self, inputs: AdvantageInputs) -> Tensor:
        lengths = inputs.lengths * ~inputs.rewards.isnan()  # NaN marks a completion that no reward scored.
        baseline = (inputs.rewards * lengths).nansum(1, keepdim=True) / lengths.sum(1, keepdim=True)
        return inputs.rewards - baseline
