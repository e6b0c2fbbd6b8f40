"""All of a run's rewards together."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from grpo_lightning.rewards.reward import Reward

COMPLETION_INPUTS = ("prompts", "completions", "completion_ids")
WITHHELD_COLUMNS = frozenset({"prompt", "completion", *COMPLETION_INPUTS})


class RewardSet:
    """Scores completions with every reward.

    Attributes:
        names: A distinct name per reward. A repeated one is numbered: `length`, `length_2`.
        weights: Their weights, in fp64 like the scores.
    """

    def __init__(self, rewards: Sequence[Reward | Callable[..., Any]]) -> None:
        if not isinstance(rewards, list | tuple) or not rewards:
            raise ValueError(f"`rewards` must be a list of at least one reward function, not {rewards!r}.")
        self._rewards = [reward if isinstance(reward, Reward) else Reward(reward) for reward in rewards]
        self.weights = torch.tensor([reward.weight for reward in self._rewards], dtype=torch.float64, device="cpu")
        self.names: list[str] = []
        for reward in self._rewards:
            name, number = reward.name, 1
            while name in self.names:
                number += 1
                name = f"{reward.name}_{number}"
            self.names.append(name)

    def check_columns(self, columns: Collection[str]) -> None:
        available = [*COMPLETION_INPUTS, *(column for column in columns if column not in WITHHELD_COLUMNS)]
        for reward in self._rewards:
            reward.check_arguments(available)

    def score(
        self, rows: Sequence[Mapping[str, Any]], completions: list[Any], completion_ids: list[list[int]]
    ) -> Tensor:
        """The scores [completions, rewards], NaN where not scored. `rows` has each completion's row of the data."""
        inputs = {column: [row[column] for row in rows] for column in rows[0] if column not in WITHHELD_COLUMNS}
        inputs |= {"prompts": [row["prompt"] for row in rows], "completions": completions}
        inputs |= {"completion_ids": completion_ids}
        return torch.tensor([reward.score(inputs) for reward in self._rewards], dtype=torch.float64).T
