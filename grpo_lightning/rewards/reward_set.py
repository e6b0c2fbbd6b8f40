"""The set of rewards that a run uses."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from grpo_lightning._common.interrupts import Interrupted, StopRequested, stop
from grpo_lightning.distributed.ranks import Ranks
from grpo_lightning.rewards.model import RewardModel
from grpo_lightning.rewards.notes import Notes
from grpo_lightning.rewards.reward import Reward, Scored

COMPLETION_INPUTS = ("prompts", "completions", "completion_ids")
TOOLS = ("trainer_state", "log_metric", "log_extra")
WITHHELD_COLUMNS = frozenset({"prompt", "completion", *COMPLETION_INPUTS, *TOOLS})


class RewardSet:
    """Scores completions with every reward.

    Attributes:
        names: A unique name for each reward. A repeated name gets a number: `length`, `length_2`.
        weights: The weight of each reward, by name.
        models: The rewards that are `RewardModel`s.
    """

    def __init__(
        self,
        rewards: Sequence[Reward | RewardModel | Callable[..., Any]],
        of_environments: Sequence[Reward] = (),
        may_be_empty: bool = False,
    ) -> None:
        if not isinstance(rewards, list | tuple) or not (rewards or of_environments or may_be_empty):
            raise ValueError(f"`rewards` must be a list of at least one reward function, not {rewards!r}.")
        self._rewards = [reward if isinstance(reward, Reward | RewardModel) else Reward(reward) for reward in rewards]
        self._rewards += of_environments
        self.models = [reward for reward in self._rewards if isinstance(reward, RewardModel)]
        self.names: list[str] = []
        for reward in self._rewards:
            name, number = reward.name, 1
            while name in self.names:
                number += 1
                name = f"{reward.name}_{number}"
            self.names.append(name)
        self.weights = {name: float(reward.weight) for name, reward in zip(self.names, self._rewards, strict=True)}

    def check_data(self, prompts: Any, other_inputs: Collection[str] = ()) -> None:
        """Raise a ValueError if any reward cannot score this `Prompts` table. This runs before any generation."""
        columns = [column for column in prompts.columns if column not in WITHHELD_COLUMNS]
        for reward in self._rewards:
            if isinstance(reward, RewardModel):
                reward.check()
            else:
                reward.check_arguments([*COMPLETION_INPUTS, *columns, *other_inputs, *TOOLS], prompts.columns)
                reward.check_cells(prompts)

    def score(
        self,
        rows: Sequence[Mapping[str, Any]],
        completions: list[Any],
        completion_ids: list[list[int]],
        ranks: Ranks = Ranks(),
        trainer_state: object = None,
        **others: list[Any],
    ) -> tuple[Tensor, Notes]:
        """Return the scores and what the rewards logged. The `ranks` share the work.

        The scores have the shape [rows, completions per row, rewards], with NaN for an unscored completion. `others`
        are further inputs, with one entry per completion. Each rank reads only the entries of its share of the rows.
        """
        size = len(completions) // len(rows)
        repeated = [row for row in rows for _ in range(size)]
        names = [column for column in rows[0] if column not in WITHHELD_COLUMNS]
        inputs: dict[str, list[Any]] = {name: [row.get(name) for row in repeated] for name in names}
        inputs |= {"prompts": [row["prompt"] for row in repeated], "completions": completions}
        inputs |= {"completion_ids": completion_ids} | others
        # A rank gets whole groups, so that a function can compare a prompt's completions on any number of ranks.
        share = ranks.share(len(rows))
        own = {name: values[share.start * size : share.stop * size] for name, values in inputs.items()}

        def call_functions() -> list[Scored] | int:
            """Each function's result, or the number of the stop signal that interrupted the functions."""
            if not share:
                return [([], Notes()) for _ in functions]
            own_rows = repeated[share.start * size : share.stop * size]
            started = [reward.start(own | reward.inputs_from(own_rows), trainer_state) for reward in functions]
            try:
                return [finish() for finish in started]
            except Interrupted:
                return stop.number

        functions = [reward for reward in self._rewards if isinstance(reward, Reward)]
        by_rank: list[Any] = ranks.attempt(call_functions)
        if signals := [result for result in by_rank if isinstance(result, int)]:
            raise StopRequested(signals[0])
        results, columns, notes = zip(*by_rank, strict=True), [], Notes()
        for reward in self._rewards:
            if isinstance(reward, RewardModel):
                columns.append(reward.score(inputs, ranks))
            else:
                parts = next(results)
                columns.append([score for scores, _ in parts for score in scores])
                notes.add(Notes.joined([(part, len(scores)) for scores, part in parts]))
        return torch.tensor(columns, dtype=torch.float64).T.unflatten(0, (len(rows), size)), notes
