"""The built-in rewards, and the classes that wrap a function, a judge, a classifier or code tests as a reward."""

from grpo_lightning.rewards.builtin import (
    exact_match,
    last_number,
    length_penalty,
    regex_match,
    repetition_penalty,
    think_answer_format,
    valid_json,
)
from grpo_lightning.rewards.code_tests import CodeTests
from grpo_lightning.rewards.judge import Judge
from grpo_lightning.rewards.maths import math_answer
from grpo_lightning.rewards.model import RewardModel
from grpo_lightning.rewards.reward import Reward

__all__ = [
    "CodeTests",
    "Judge",
    "Reward",
    "RewardModel",
    "exact_match",
    "last_number",
    "length_penalty",
    "math_answer",
    "regex_match",
    "repetition_penalty",
    "think_answer_format",
    "valid_json",
]
