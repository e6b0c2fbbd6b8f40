"""What goes into generation, and what comes out of it."""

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
    """The prompts of one rollout. Every rank has all of them.

    Attributes:
        rows: The data's rows. Each has a "prompt", as a text or a chat, and the data's other columns.
        seeds: For each row, the seed of each completion that is wanted.
        split: What they are for. Only "train" leads to an update.
        indices: Where each row is in its data set.
    """

    rows: list[Row]
    seeds: list[list[int]]
    split: Literal["train", "val", "test"]
    indices: list[int]


@dataclass
class Sample:
    """One completion of a prompt, in one turn or several.

    Attributes:
        prompt: As the rewards get it: a text or a chat.
        completion: As the rewards get it: a text, or the messages that follow the chat.
        token_ids: The completion's tokens, which are what is trained.
        sampler_logprobs: The engine's log-prob of each token that the model wrote.
        truncated: Whether the length limit ended it.
        observations: The places in `token_ids` of the tokens that the model did not write: the answers of tools.
        calls: How each tool call turned out, if there are tools.
        recorded: Values of the written tokens that are computed before the first step on them, and used in every step:
            the "old", "reference" and "teacher" log-probs, and the "mismatch" of the old ones with the sampler's.
        sequence_starts: The places in `token_ids` from which the model saw nothing of what stands before. An agent
            starts such a sequence with a call that does not extend an earlier one. Its prompt is among `observations`.
        turns: How often the model replied. An episode that failed before the first time has no tokens.
        failure: The error that ended its episode, if one did.
        agent_reward: What the agent returned.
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
        observed = set(self.observations)
        return [token for place, token in enumerate(self.token_ids) if place not in observed]

    @property
    def text(self) -> str:
        return readable(self.completion)


@dataclass
class Rollout:
    """The completions of some prompts. Every rank has all of them.

    Attributes:
        rows: The data's row of each prompt.
        samples: Equally many for each prompt, in the order of the prompts.
        environments: Each sample's, while the rewards are computed. It is None for those of another rank.
        scores: What `compute_rewards` returned: by name, [prompts, completions], with NaN for "not scored".
        weights: Each reward's weight, by name.
        advantages: What `compute_advantages` returned.
        is_new: Whether no step has trained on it yet, so that the policy is still the one that generated it.
        replaced: How many of its groups dynamic sampling has replaced.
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
        """The weighted total of `scores`. It is 0 in a run that has only a teacher."""
        if not self.scores:
            return torch.zeros(self.lengths.shape, dtype=torch.float64)
        scores = torch.stack(list(self.scores.values()), dim=-1)
        return total_rewards(scores, scores.new_tensor([self.weights[name] for name in self.scores]))

    @property
    def lengths(self) -> Tensor:
        return torch.tensor([[sample.length for sample in group] for group in self.groups])

    @property
    def outcome(self) -> AdvantageInputs:
        """Made anew each time, so that an estimator may edit it."""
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
        """A row for each completion, for people."""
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
    """What the model saw at once. Each has one completion, which starts at the first token that the model wrote."""
    observed, sequences = set(sample.observations), list[Group]()
    for start, stop in pairwise([0, *sample.sequence_starts, len(sample.token_ids)]):
        first = next(place for place in range(start, stop) if place not in observed)
        prompt = sample.token_ids[start:first] if sequences else sample.prompt_ids + sample.token_ids[:first]
        observations = [place - first for place in sample.observations if first < place < stop]
        sequences.append(Group(prompt, [sample.token_ids[first:stop]], [observations]))
    return sequences


def token_group(samples: Sequence[Sample]) -> Group:
    """A group's tokens, with what its prompts share written once. The rest of a prompt leads its completion."""
    prompts = [sample.prompt_ids for sample in samples if sample.length] or [[]]
    first, last = min(prompts), max(prompts)  # Whatever sorts between two lists shares what they share.
    shared = next((place for place, token in enumerate(first) if token != last[place]), len(first))
    leads = [(sample.prompt_ids[shared:], sample) for sample in samples]
    return Group(
        first[:shared],
        [lead + sample.token_ids for lead, sample in leads],
        [[*range(len(lead)), *(len(lead) + place for place in sample.observations)] for lead, sample in leads],
    )
