"""Calling and combining reward functions, and the built-in ones."""

from grpo_lightning.rewards.builtin import last_number
from grpo_lightning.rewards.model import RewardModel
from grpo_lightning.rewards.reward import Reward

__all__ = ["Reward", "RewardModel", "last_number"]
