"""GRPO for language models, as a PyTorch Lightning module plus callbacks.

To train, pass a `GRPOModule` and a `PromptDataModule` to Lightning's `Trainer.fit`. `Sampling` sets how completions are
generated, and `Objective` sets the loss. The subpackages `rewards`, `data`, `engines` and `callbacks` hold the built-in
rewards, the sources of prompts, the generation engines and the callbacks.
"""

from typing import TYPE_CHECKING

from grpo_lightning._common.lazy import lazy_exports

if TYPE_CHECKING:
    from grpo_lightning.data import PromptDataModule
    from grpo_lightning.engines import Engine, Sampling
    from grpo_lightning.module import GRPOModule
    from grpo_lightning.objective import AdvantageInputs, LossInputs, Objective
    from grpo_lightning.rewards import Reward, RewardModel
    from grpo_lightning.rollout.agent_policy import AgentPolicy, Reply
    from grpo_lightning.rollout.episode import LimitReached
    from grpo_lightning.rollout.mcp_tools import MCPTools
    from grpo_lightning.rollout.open_env import OpenEnvAgent
    from grpo_lightning.rollout.types import PromptBatch, Rollout, Sample
    from grpo_lightning.teachers import Teacher, VLLMTeacher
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
            "rollout.agent_policy": ["AgentPolicy", "Reply"],
            "rollout.episode": ["LimitReached"],
            "rollout.mcp_tools": ["MCPTools"],
            "rollout.open_env": ["OpenEnvAgent"],
            "rollout.types": ["PromptBatch", "Rollout", "Sample"],
            "teachers": ["Teacher", "VLLMTeacher"],
            "training.evaluation": ["PassAtK"],
            "callbacks": [],
            "strategies": [],
        },
    )

__all__ = [
    "AdvantageInputs",
    "AgentPolicy",
    "Engine",
    "GRPOModule",
    "LimitReached",
    "LossInputs",
    "MCPTools",
    "Objective",
    "OpenEnvAgent",
    "PassAtK",
    "PromptBatch",
    "PromptDataModule",
    "Reply",
    "Reward",
    "RewardModel",
    "Rollout",
    "Sample",
    "Sampling",
    "Teacher",
    "VLLMTeacher",
]
