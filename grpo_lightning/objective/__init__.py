"""The advantages and the loss, as pure tensor functions that use neither Lightning nor transformers."""

from grpo_lightning.objective.inputs import AdvantageInputs, LossInputs
from grpo_lightning.objective.options import Objective

__all__ = ["AdvantageInputs", "LossInputs", "Objective"]
