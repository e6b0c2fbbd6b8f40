"""A rollout, the scored completions of some prompts, and the collector that makes one."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor

from grpo_lightning.engines.protocol import Engine, Request
from grpo_lightning.engines.sampling import Sampling
from grpo_lightning.objective.advantages import total_rewards
from grpo_lightning.policy.policy import Policy
from grpo_lightning.policy.tokens import decode_completion, encode_prompt, stop_token_ids
from grpo_lightning.rewards.reward_set import RewardSet


@dataclass
class Sample:
    """One completion of the prompt numbered `group`. The first step that trains on it fills in the last two fields."""

    group: int
    token_ids: list[int]
    sampler_logprobs: list[float]
    truncated: bool
    old_logprobs: Tensor | None = None
    reference_logprobs: Tensor | None = None


@dataclass
class Rollout:
    """Samples in the order of their prompts.

    Attributes:
        scores: By reward name, [prompts, completions], with NaN for "not scored".
        rewards: Their weighted total, in the same shape.
    """

    prompts: list[list[int]]
    samples: list[Sample]
    scores: dict[str, Tensor]
    rewards: Tensor

    @property
    def num_tokens(self) -> int:
        """All tokens, with a prompt counted once per completion."""
        return sum(len(self.prompts[sample.group]) + len(sample.token_ids) for sample in self.samples)

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> "Rollout":
        return cls(**{**state, "samples": [Sample(**sample) for sample in state["samples"]]})


@dataclass(frozen=True)
class Collector:
    """Generates and scores."""

    policy: Policy
    tokenizer: Any
    engine: Engine
    sampling: Sampling
    rewards: RewardSet

    def collect(self, rows: Sequence[Mapping[str, Any]], seeds: Sequence[list[int]]) -> Rollout:
        """A completion of each row's prompt for each of that row's `seeds`."""
        prompts = [encode_prompt(self.tokenizer, row["prompt"]) for row in rows]
        stop_ids = stop_token_ids(self.policy.model, self.tokenizer, chat=not isinstance(rows[0]["prompt"], str))
        requests = [Request(prompt, group_seeds) for prompt, group_seeds in zip(prompts, seeds, strict=True)]
        completions = self.engine.generate(requests, self.sampling, stop_ids)

        groups = [group for group, request in enumerate(requests) for _ in request.seeds]
        samples = [
            Sample(group, completion.token_ids, completion.logprobs, completion.truncated)
            for group, completion in zip(groups, completions, strict=True)
        ]
        scores = self.rewards.score(
            [rows[sample.group] for sample in samples],
            [decode_completion(self.tokenizer, rows[sample.group]["prompt"], sample.token_ids) for sample in samples],
            [sample.token_ids for sample in samples],
        ).unflatten(0, (len(rows), -1))
        by_name = dict(zip(self.rewards.names, scores.unbind(-1), strict=True))
        return Rollout(prompts, samples, by_name, total_rewards(scores, self.rewards.weights))
