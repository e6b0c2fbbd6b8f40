"""Scores completions, and checks what a subclass returns from `generate` and `compute_rewards`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from grpo_lightning._common.arguments import shape_of
from grpo_lightning._common.images import with_copied_images
from grpo_lightning.distributed.ranks import Ranks
from grpo_lightning.rewards.reward_set import RewardSet
from grpo_lightning.rollout.failures import with_worst_scores
from grpo_lightning.rollout.run import Run
from grpo_lightning.rollout.types import PromptBatch, Rollout

ENVIRONMENT_INPUTS = ("environments", "environment_rewards")


def score(rollout: Rollout, rewards: RewardSet, run: Run, agent_name: str | None) -> dict[str, Tensor]:
    """Each reward's scores, by name. Anything that the rewards log is added to the rollout's `notes`."""
    scores = _from_functions(rollout, rewards, run) if rewards.names else {}
    returned = [[sample.agent_reward for sample in group] for group in rollout.groups]
    has_returned = any(reward is not None for group in returned for reward in group)
    is_needed = not scores and not run.objective.distillation_coef
    if agent_name is None or not (has_returned or is_needed):
        return scores
    if not has_returned and run.step == 0 and not all(one.failure or one.truncated for one in rollout.samples):
        raise ValueError(f"The agent `{agent_name}` returns no reward. Make it return a number, or pass `rewards`.")
    own = torch.tensor(np.array(returned, dtype=np.float64))
    cut_off = torch.tensor([sample.truncated for sample in rollout.samples]).view_as(own)
    return scores | {agent_name: with_worst_scores(own, cut_off & own.isnan())}


def _from_functions(rollout: Rollout, rewards: RewardSet, run: Run) -> dict[str, Tensor]:
    samples = rollout.samples
    others: dict[str, list[Any]] = {"prompts": [sample.prompt for sample in samples]}
    if rollout.environments:
        own_rewards = [sample.environment_reward for sample in samples]
        others |= dict(zip(ENVIRONMENT_INPUTS, (rollout.environments, own_rewards), strict=True))
    # An episode with no reply is passed as a single stop token. Every reward has to handle that completion anyway.
    shortest = [run.source.tokenizer.eos_token_id or 0]
    completions, token_ids = [one.completion for one in samples], [one.token_ids or shortest for one in samples]
    rows = list(map(with_copied_images, rollout.rows))  # A reward might edit an image that training still needs.
    scores, notes = rewards.score(rows, completions, token_ids, run.ranks, run.trainer_state(), **others)
    rollout.notes.add(notes)

    # A completion that hangs its environment gets the worst score. Unscored, it would beat a wrong answer.
    hangs = torch.tensor([sample.environment_hangs for sample in samples]).view(len(scores), -1, 1)
    signs = scores.new_tensor([-1 if weight < 0 else 1 for weight in rewards.weights.values()])
    worst = signs * (signs * scores).nan_to_num(torch.inf).amin(1, keepdim=True)
    scores = torch.where(hangs & scores.isnan() & worst.isfinite(), worst, scores)
    return dict(zip(rewards.names, scores.unbind(-1), strict=True))


def checked_rollout(rollout: object, prompts: PromptBatch, ranks: Ranks) -> Rollout:
    """Check and return the rollout that `generate` returned for `prompts`."""
    if not isinstance(rollout, Rollout):
        raise TypeError(f"`generate` must return a Rollout, as `super().generate` does, not {shape_of(rollout)}.")
    if len(rollout.rows) != len(prompts.rows) or not rollout.samples or len(rollout.samples) % len(rollout.rows):
        raise ValueError(
            f"`generate` must return the {len(prompts.rows)} rows that it was given, with equally many samples for"
            f" each row. It returned {len(rollout.rows)} rows with {len(rollout.samples)} samples."
        )
    if not all(bool(one.turns) <= one.length == len(one.written_ids) for one in rollout.samples):
        raise ValueError(
            "Each sample that `generate` returns needs a token that the model wrote. `sampler_logprobs` must have one"
            " entry for each token that the model wrote. List the positions of all other tokens in `observations`."
        )
    if len(set(ranks.gather(hash(tuple((*one.prompt_ids, *one.token_ids) for one in rollout.samples))))) > 1:
        raise ValueError(
            "`generate` returned different tokens on different ranks. Every rank must pass the same prompts to"
            " `super().generate`, and edit the result in the same way. Seed any random choice from `prompts.seeds`."
        )
    rollout.indices = list(prompts.indices)
    return rollout


def checked_scores(scores: object, rollout: Rollout, has_teacher: bool) -> dict[str, Tensor]:
    """Check the scores that `compute_rewards` returned, and return them as float64 copies on the CPU."""
    shape = list(rollout.lengths.shape)
    if not isinstance(scores, Mapping) or not (scores or has_teacher):
        raise TypeError(f"`compute_rewards` must return a dict of scores by reward name, not {shape_of(scores)}.")
    for name, own in scores.items():
        if shape_of(own) != shape or own.isinf().any():
            raise ValueError(
                f"`compute_rewards` must give `{name}` as a tensor of shape {shape}, with a finite number or NaN for"
                f" each completion. It gave {shape_of(own)}."
            )
    return {name: own.detach().to("cpu", torch.float64, copy=True) for name, own in scores.items()}
