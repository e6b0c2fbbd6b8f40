"""What is optimised: pure tensor functions, with no Lightning and no transformers."""

from grpo_lightning.objective.inputs import AdvantageInputs, LossInputs
from grpo_lightning.objective.options import Objective

__all__ = ["AdvantageInputs", "LossInputs", "Objective"]
