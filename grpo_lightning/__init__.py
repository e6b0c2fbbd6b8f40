"""GRPO for language models, as a PyTorch Lightning module plus callbacks."""

from typing import TYPE_CHECKING

from grpo_lightning._common.lazy import lazy_exports

if TYPE_CHECKING:
    from grpo_lightning.data import PromptDataModule
    from grpo_lightning.engines import Engine, Sampling
    from grpo_lightning.module import GRPOModule
    from grpo_lightning.objective import AdvantageInputs, LossInputs, Objective
    from grpo_lightning.rewards import Reward, RewardModel
    from grpo_lightning.rollout.types import PromptBatch, Rollout, Sample
    from grpo_lightning.training.evaluation import PassAtK
else:
    __getattr__, __dir__ = lazy_exports(
        __name__,
        {
            "data": ["PromptDataModule"],
            "engines": ["Engine", "Sampling"],
            "module": ["GRPOModule"],
            "objective": ["AdvantageInputs", "LossInputs", "Objective"],
            "rewards": ["Reward", "RewardModel"],
            "rollout.types": ["PromptBatch", "Rollout", "Sample"],
            "training.evaluation": ["PassAtK"],
            "callbacks": [],
            "strategies": [],
        },
    )

__all__ = [
    "AdvantageInputs",
    "Engine",
    "GRPOModule",
    "LossInputs",
    "Objective",
    "PassAtK",
    "PromptBatch",
    "PromptDataModule",
    "Reward",
    "RewardModel",
    "Rollout",
    "Sample",
    "Sampling",
]
