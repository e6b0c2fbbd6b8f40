"""Scores the episodes that raised an error or timed out, warns about them, and stops the run if all fail."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from grpo_lightning.distributed.ranks import Ranks, mark_raised_on_every_rank
from grpo_lightning.rollout.types import Rollout, Sample

FAILED_ROLLOUTS_BEFORE_STOPPING = 5


class AgentError(RuntimeError):
    """So many episodes fail that the model cannot learn anything."""


def with_worst_scores(scores: Tensor, marked: Tensor, weight: float = 1.0) -> Tensor:
    """Set each `marked` score to 0, or to the worst score in its group if that is worse than 0.

    `scores` are one reward's, with shape [prompts, completions]. An unscored completion would count as average, so the
    model could avoid a low score by failing.
    """
    sign = -1 if weight < 0 else 1
    worst = sign * (sign * scores).nan_to_num(0.0).amin(1, keepdim=True).clamp(max=0)
    return torch.where(marked, worst, scores)


def rank_failures_last(rollout: Rollout) -> None:
    """Give each failed episode the worst score under every reward that applies to its prompt."""
    failed = torch.tensor([[sample.failure is not None for sample in group] for group in rollout.groups])
    for name, scores in rollout.scores.items() if failed.any() else ():
        # If a reward scored no episode of a group, it does not apply to that prompt, unless all of the episodes failed.
        applies = ~scores.isnan().all(1, keepdim=True) | failed.all(1, keepdim=True)
        rollout.scores[name] = with_worst_scores(scores, failed & applies, rollout.weights[name])


class FailureWatch:
    """Warns once for each type of error, and stops the run if every episode fails.

    Every rank has all samples, so all ranks stop together.
    """

    def __init__(self) -> None:
        self._shown: set[str] = set()
        self._has_had_a_turn, self._failed_in_a_row = False, 0

    def observe(self, samples: Sequence[Sample], is_training: bool, ranks: Ranks) -> None:
        failures = [sample.failure for sample in samples if sample.failure is not None]
        self._has_had_a_turn |= any(sample.turns for sample in samples)
        if is_training:
            self._failed_in_a_row = self._failed_in_a_row + 1 if len(failures) == len(samples) else 0
        if not self._has_had_a_turn:
            advice = "Make the agent call `policy.generate`, and await that call if the agent is async."
            cause = f"The agent failed with {failures[0]}" if failures else advice
            self._stop(f"The agent did not get a reply from the policy in any episode. {cause}")
        if self._failed_in_a_row == FAILED_ROLLOUTS_BEFORE_STOPPING:
            self._failed_in_a_row = 0
            self._stop(
                f"Every episode of {FAILED_ROLLOUTS_BEFORE_STOPPING} rollouts failed in a row, so the run stops. One"
                f" error from the last rollout was {failures[0]}"
            )
        for failure in failures if ranks.rank == 0 else ():
            if (kind := failure.partition(":")[0]) not in self._shown:
                self._shown.add(kind)
                warnings.warn(
                    "An episode failed, so it gets the worst score. `episodes/failure_frequency` counts failed"
                    f" episodes, and the logged completions show each error. This episode's error was {failure}",
                    stacklevel=1,
                )

    def _stop(self, message: str) -> None:
        error = AgentError(message)
        mark_raised_on_every_rank(error)
        raise error
