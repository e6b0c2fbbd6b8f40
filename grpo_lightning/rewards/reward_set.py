"""All of a run's rewards together."""

from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from grpo_lightning.distributed.ranks import Ranks
from grpo_lightning.rewards.model import RewardModel
from grpo_lightning.rewards.reward import Reward

COMPLETION_INPUTS = ("prompts", "completions", "completion_ids")
WITHHELD_COLUMNS = frozenset({"prompt", "completion", *COMPLETION_INPUTS})


class RewardSet:
    """Scores completions with every reward.

    Attributes:
        names: A distinct name per reward. A repeated one is numbered: `length`, `length_2`.
        weights: Their weights, in fp64 like the scores.
        models: Those that are models.
    """

    def __init__(self, rewards: Sequence[Reward | RewardModel | Callable[..., Any]]) -> None:
        if not isinstance(rewards, list | tuple) or not rewards:
            raise ValueError(f"`rewards` must be a list of at least one reward function, not {rewards!r}.")
        self._rewards = [reward if isinstance(reward, Reward | RewardModel) else Reward(reward) for reward in rewards]
        self.models = [reward for reward in self._rewards if isinstance(reward, RewardModel)]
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
            if isinstance(reward, RewardModel):
                reward.check()
            else:
                reward.check_arguments(available)

    def score(
        self,
        rows: Sequence[Mapping[str, Any]],
        completions: list[Any],
        completion_ids: list[list[int]],
        ranks: Ranks = Ranks(),
    ) -> Tensor:
        """The scores [rows, completions of each, rewards], NaN where not scored. The `ranks` share the work."""
        size = len(completions) // len(rows)
        repeated = [row for row in rows for _ in range(size)]
        inputs = {column: [row[column] for row in repeated] for column in rows[0] if column not in WITHHELD_COLUMNS}
        inputs |= {"prompts": [row["prompt"] for row in repeated], "completions": completions}
        inputs |= {"completion_ids": completion_ids}
        # Whole groups, so that a function may compare a prompt's completions on any number of ranks.
        share = ranks.share(len(rows))
        own = {name: values[share.start * size : share.stop * size] for name, values in inputs.items()}

        def score_with(reward: Reward | RewardModel) -> list[float]:
            if isinstance(reward, RewardModel):
                return reward.score(inputs, ranks)
            return list(chain.from_iterable(ranks.attempt(lambda: reward.score(own) if share else [])))

        scores = torch.tensor([score_with(reward) for reward in self._rewards], dtype=torch.float64)
        return scores.T.unflatten(0, (len(rows), size))
