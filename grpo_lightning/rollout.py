"""A rollout: the scored completions of some prompts."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from grpo_lightning.distributed.ranks import Ranks
from grpo_lightning.objective import AdvantageInputs, Objective
from grpo_lightning.objective.advantages import advantages, total_rewards
from grpo_lightning.policy.tokens import Prompt
from grpo_lightning.rewards.notes import Notes


@dataclass
class Transcript:
    """What came of a prompt, in one turn or several.

    Attributes:
        completion: As the rewards get it.
        logprobs: The sampler's, of the tokens that the model wrote.
        given: The places in `token_ids` of the others, which carry the tools' answers.
        calls: How each tool call turned out, if there are tools.
    """

    prompt: Prompt
    prompt_ids: list[int]
    completion: Prompt
    token_ids: list[int]
    logprobs: list[float]
    truncated: bool = False
    given: list[int] = field(default_factory=list)
    calls: list[str] | None = None
    environment_reward: Any = None
    environment_hangs: bool = False


@dataclass
class Sample:
    """A `Transcript` as it is trained, after the prompt numbered `group`.

    Attributes:
        recorded: Values of the written tokens that are computed before the first step, and used in all: "old" and
            "reference" log-probs, and the "mismatch" of the old ones with the sampler's.
    """

    group: int
    token_ids: list[int]
    sampler_logprobs: list[float]
    truncated: bool
    given: list[int] = field(default_factory=list)
    calls: list[str] | None = None
    recorded: dict[str, Tensor] = field(default_factory=dict)
    prompt_text: str = ""
    text: str = ""

    @property
    def length(self) -> int:
        """The tokens that the model wrote."""
        return len(self.sampler_logprobs)


@dataclass
class Rollout:
    """Samples in the order of their prompts. Every rank has all of them.

    Attributes:
        scores: By reward name, [prompts, completions], with NaN for "not scored".
        advantages: In the same shape, once `estimate_advantages` has run.
        is_new: Whether no step has trained on it yet, so that the policy is still the one that drew it.
        replaced: How many groups were drawn for it and then replaced.
    """

    prompts: list[list[int]]
    samples: list[Sample]
    scores: dict[str, Tensor]
    weights: dict[str, float]
    notes: Notes
    advantages: Tensor = field(default_factory=torch.Tensor)
    is_new: bool = True
    replaced: int = 0

    @property
    def rewards(self) -> Tensor:
        scores = torch.stack(list(self.scores.values()), dim=-1)
        return total_rewards(scores, scores.new_tensor(list(self.weights.values())))

    @property
    def outcome(self) -> AdvantageInputs:
        lengths = torch.tensor([sample.length for sample in self.samples]).view(len(self.prompts), -1)
        return AdvantageInputs(rewards=self.rewards, scores=self.scores, weights=self.weights, lengths=lengths)

    @property
    def num_tokens(self) -> int:
        """All tokens, with a prompt counted once per completion."""
        return sum(len(self.prompts[sample.group]) + len(sample.token_ids) for sample in self.samples)

    def estimate_advantages(self, objective: Objective) -> "Rollout":
        self.advantages = advantages(self.outcome, objective)
        return self

    def replace_groups(self, groups: Sequence[int], fresh: "Rollout") -> None:
        """Put those of `fresh` in their places."""
        size, notes = len(self.samples) // len(self.prompts), fresh.notes
        places = [group * size + member for group in groups for member in range(size)]
        for group, prompt in zip(groups, fresh.prompts, strict=True):
            self.prompts[group] = prompt
        for place, sample in zip(places, fresh.samples, strict=True):
            self.samples[place] = replace(sample, group=place // size)
        for name, scores in self.scores.items():
            scores[list(groups)] = fresh.scores[name]
        for name in self.notes.columns | notes.columns:
            cells = self.notes.columns.setdefault(name, [None] * len(self.samples))
            for place, cell in zip(places, notes.columns.get(name, [None] * len(places)), strict=True):
                cells[place] = cell
        self.notes.add(Notes(notes.metrics))
        self.replaced += len(groups)

    def table(self) -> list[dict[str, Any]]:
        """A row for each completion, for people."""
        numbers = {"reward": self.rewards, "advantage": self.advantages}
        numbers |= {f"rewards/{name}": scores for name, scores in self.scores.items()}
        columns: dict[str, list[Any]] = {
            "prompt": [sample.prompt_text for sample in self.samples],
            "completion": [sample.text for sample in self.samples],
            **{name: values.flatten().tolist() for name, values in numbers.items()},
            "tokens": [sample.length for sample in self.samples],
        }
        for name, cells in self.notes.columns.items():
            columns[f"extra/{name}" if name in (*columns, "step", "split") else name] = cells
        return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]

    def share_records(self, ranks: Ranks) -> None:
        """Give every rank what the others recorded, so that a checkpoint can continue on any layout."""
        own = [
            (index, {name: values.to("cpu", copy=True) for name, values in sample.recorded.items()})
            for index, sample in enumerate(self.samples)
        ]
        for index, recorded in ranks.join(own):
            self.samples[index].recorded |= recorded

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> "Rollout":
        samples = [Sample(**sample) for sample in state["samples"]]
        return cls(**{**state, "samples": samples, "notes": Notes(**state["notes"])})
