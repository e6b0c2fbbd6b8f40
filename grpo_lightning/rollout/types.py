"""The inputs and outputs of generation."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor

from grpo_lightning._common.images import images_of
from grpo_lightning._common.messages import Prompt, readable
from grpo_lightning.objective import AdvantageInputs
from grpo_lightning.objective.advantages import total_rewards
from grpo_lightning.policy.types import Group
from grpo_lightning.rewards.notes import Notes

Row = dict[str, Any]


@dataclass(frozen=True)
class PromptBatch:
    """The prompts of one rollout, as `GRPOModule.generate` gets them. Every rank has all prompts.

    Attributes:
        rows: Copies of the data's rows. Each row has a "prompt", which is a text or a chat, and the other columns.
        seeds: For each row, one sampling seed for each completion to generate.
        split: Whether the rows are for training, validation or testing. Only "train" leads to a weight update.
        indices: The position of each row in its data set.
    """

    rows: list[Row]
    seeds: list[list[int]]
    split: Literal["train", "val", "test"]
    indices: list[int]


@dataclass
class Sample:
    """One completion of a prompt. The completion may have one turn or several.

    Attributes:
        prompt: The prompt as reward functions get it: a text or a chat.
        prompt_ids: The prompt's tokens.
        completion: The completion as reward functions get it: a text, or the messages that follow the chat.
        token_ids: The tokens after the prompt. All of them are trained, except those listed in `observations`.
        sampler_logprobs: The engine's log-prob of each token that the model wrote.
        truncated: Whether a limit on tokens or turns ended the completion.
        observations: The positions in `token_ids` of the tokens that the model did not write, such as tool results.
        calls: The outcome of each tool call: "answered", "malformed", "unknown", "raised" or "timeout". None if the
            module has no tools or environment.
        environment_reward: The value that the environment's `get_reward` returned.
        environment_hangs: Whether a sync method of the environment timed out and may still be running.
        recorded: Tensors with one value for each token that the model wrote. They are computed once, and reused by
            every step that trains on this sample. "old", "reference" and "teacher" are log-probs. "mismatch" is the
            difference between the old log-probs and the engine's.
        sequence_starts: The positions in `token_ids` at which a new sequence starts. The model saw none of the tokens
            before such a position. An agent starts a new sequence with a call that does not extend an earlier call. The
            prompt of that call is listed in `observations`.
        turns: The number of model replies. It is 0, and the sample has no tokens, if the episode got no reply.
        failure: The error that ended the episode, or None.
        agent_reward: The number that the agent returned, or None.
    """

    prompt: Prompt
    prompt_ids: list[int]
    completion: Prompt
    token_ids: list[int]
    sampler_logprobs: list[float]
    truncated: bool = False
    observations: list[int] = field(default_factory=list)
    calls: list[str] | None = None
    environment_reward: Any = None
    environment_hangs: bool = False
    recorded: dict[str, Tensor] = field(default_factory=dict)
    sequence_starts: list[int] = field(default_factory=list)
    turns: int = 1
    failure: str | None = None
    agent_reward: float | None = None

    @property
    def length(self) -> int:
        """The number of tokens that the model wrote."""
        return len(self.sampler_logprobs)

    @property
    def written_ids(self) -> list[int]:
        """The tokens that the model wrote: `token_ids` without the `observations`."""
        observed = set(self.observations)
        return [token for place, token in enumerate(self.token_ids) if place not in observed]

    @property
    def text(self) -> str:
        """The completion as one readable text."""
        return readable(self.completion)


@dataclass
class Rollout:
    """The completions for a batch of prompts, as `GRPOModule.generate` returns them. Every rank has all of them.

    Attributes:
        rows: The data's row for each prompt.
        samples: The completions, ordered by prompt. Each prompt has the same number of completions.
        environments: Each sample's environment, available while the rewards are computed. The entry is None for a
            sample that another rank generated.
        scores: The result of `compute_rewards`: for each reward's name, a tensor [prompts, completions]. NaN means "not
            scored".
        weights: Each reward's weight, by name.
        advantages: The result of `compute_advantages`.
        notes: Extra metrics and columns to log, such as those from a reward's `log_metric` and `log_extra`.
        indices: The position of each row in its data set.
        is_new: True until the first optimizer step on this rollout has finished.
        replaced: The number of groups that dynamic sampling has replaced.
    """

    rows: list[Row]
    samples: list[Sample]
    environments: list[Any] = field(default_factory=list)
    scores: dict[str, Tensor] = field(default_factory=dict)
    weights: dict[str, float] = field(default_factory=dict)
    advantages: Tensor = field(default_factory=torch.Tensor)
    notes: Notes = field(default_factory=Notes)
    indices: list[int] = field(default_factory=list)
    is_new: bool = True
    replaced: int = 0

    @property
    def groups(self) -> list[list[Sample]]:
        """The samples of each prompt."""
        size = len(self.samples) // len(self.rows)
        return [self.samples[start : start + size] for start in range(0, len(self.samples), size)]

    @property
    def rewards(self) -> Tensor:
        """The weighted sum of `scores`, [prompts, completions]. It is 0 in a run that has a teacher and no rewards."""
        if not self.scores:
            return torch.zeros(self.lengths.shape, dtype=torch.float64)
        scores = torch.stack(list(self.scores.values()), dim=-1)
        return total_rewards(scores, scores.new_tensor([self.weights[name] for name in self.scores]))

    @property
    def lengths(self) -> Tensor:
        """The number of tokens that the model wrote in each completion, [prompts, completions]."""
        return torch.tensor([[sample.length for sample in group] for group in self.groups])

    @property
    def outcome(self) -> AdvantageInputs:
        """The input for `compute_advantages`. Each access builds a new object, so an estimator may edit it."""
        return AdvantageInputs(
            rewards=self.rewards,
            scores={name: scores.clone() for name, scores in self.scores.items()},
            weights=dict(self.weights),
            lengths=self.lengths,
            token_ids=[[sample.written_ids for sample in group] for group in self.groups],
            completions=[[sample.text for sample in group] for group in self.groups],
            prompts=[readable(row["prompt"]) for row in self.rows],
            columns=columns_of(self.rows),
        )

    def table(self) -> list[Row]:
        """One dict for each completion, with its prompt, text, rewards and advantage, as shown in the logs."""
        advantages = self.advantages if self.advantages.ndim < 3 else self.advantages.sum(-1) / self.lengths
        numbers = {"reward": self.rewards} | ({"advantage": advantages} if advantages.numel() else {})
        numbers |= {f"rewards/{name}": scores for name, scores in self.scores.items()}
        columns: dict[str, list[Any]] = {
            "prompt": [readable(sample.prompt) for sample in self.samples],
            "completion": [sample.text for sample in self.samples],
            **{name: values.flatten().tolist() for name, values in numbers.items()},
            "tokens": [sample.length for sample in self.samples],
        }
        if any(images := list(map(images_of, self.rows))):
            columns["images"] = [own for own, group in zip(images, self.groups, strict=True) for _ in group]
        for name, cells in self.notes.columns.items():
            columns[f"extra/{name}" if name in (*columns, "step", "split") else name] = cells
        return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]


def columns_of(rows: Sequence[Row]) -> dict[str, list[Any]]:
    names = dict.fromkeys(name for row in rows for name in row if name != "prompt")
    return {name: [row.get(name) for row in rows] for name in names}


def sequences_of(sample: Sample) -> list[Group]:
    """Split a sample into its sequences. Each is a `Group` whose one completion starts at the first written token."""
    observed, sequences = set(sample.observations), list[Group]()
    for start, stop in pairwise([0, *sample.sequence_starts, len(sample.token_ids)]):
        first = next(place for place in range(start, stop) if place not in observed)
        prompt = sample.token_ids[start:first] if sequences else sample.prompt_ids + sample.token_ids[:first]
        observations = [place - first for place in sample.observations if first < place < stop]
        sequences.append(Group(prompt, [sample.token_ids[first:stop]], [observations]))
    return sequences


def token_group(samples: Sequence[Sample]) -> Group:
    """Combine one prompt's samples into a `Group`, whose prompt is the prefix that all of their prompts share.

    The rest of each sample's prompt is put before its completion, as an observation.
    """
    prompts = [sample.prompt_ids for sample in samples if sample.length] or [[]]
    first, last = min(prompts), max(prompts)  # A prefix of both the smallest and the largest list is a prefix of all.
    shared = next((place for place, token in enumerate(first) if token != last[place]), len(first))
    leads = [(sample.prompt_ids[shared:], sample) for sample in samples]
    return Group(
        first[:shared],
        [lead + sample.token_ids for lead, sample in leads],
        [[*range(len(lead)), *(len(lead) + place for place in sample.observations)] for lead, sample in leads],
    )
