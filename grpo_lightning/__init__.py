"""GRPO for language models, as a PyTorch Lightning module plus callbacks."""

from grpo_lightning.data import PromptDataModule
from grpo_lightning.engines import Sampling
from grpo_lightning.module import GRPOModule
from grpo_lightning.objective import AdvantageInputs, LossInputs, Objective
from grpo_lightning.rewards import Reward, RewardModel
from grpo_lightning.validation import PassAtK

__all__ = [
    "AdvantageInputs",
    "GRPOModule",
    "LossInputs",
    "Objective",
    "PassAtK",
    "PromptDataModule",
    "Reward",
    "RewardModel",
    "Sampling",
]
