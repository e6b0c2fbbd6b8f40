"""A rollout, the scored completions of some prompts, and the collector that makes one."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from itertools import groupby
from operator import itemgetter
from typing import Any

from torch import Tensor

from grpo_lightning.distributed.ranks import Ranks
from grpo_lightning.engines.protocol import Engine, Request
from grpo_lightning.engines.sampling import Sampling
from grpo_lightning.objective.advantages import total_rewards
from grpo_lightning.policy.policy import Policy
from grpo_lightning.policy.tokens import decode_completion, encode_prompt, stop_token_ids
from grpo_lightning.rewards.reward_set import RewardSet
from grpo_lightning.stopwatch import Stopwatch
from grpo_lightning.transfer.receiver import WeightReceiver


@dataclass
class Sample:
    """One completion of the prompt numbered `group`.

    Attributes:
        recorded: Per-token values that the first step on it computes, and later steps reuse: "old" and "reference"
            log-probs, and the "mismatch" of the old ones with the sampler's.
    """

    group: int
    token_ids: list[int]
    sampler_logprobs: list[float]
    truncated: bool
    recorded: dict[str, Tensor] = field(default_factory=dict)


@dataclass
class Rollout:
    """Samples in the order of their prompts. Every rank has all of them.

    Attributes:
        scores: By reward name, [prompts, completions], with NaN for "not scored".
        rewards: Their weighted total, in the same shape.
        is_new: Whether no step has trained on it yet, so that the policy is still the one that drew it.
    """

    prompts: list[list[int]]
    samples: list[Sample]
    scores: dict[str, Tensor]
    rewards: Tensor
    is_new: bool = True

    @property
    def num_tokens(self) -> int:
        """All tokens, with a prompt counted once per completion."""
        return sum(len(self.prompts[sample.group]) + len(sample.token_ids) for sample in self.samples)

    @property
    def completion_tokens(self) -> int:
        return sum(len(sample.token_ids) for sample in self.samples)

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
        return cls(**{**state, "samples": [Sample(**sample) for sample in state["samples"]]})


@dataclass(frozen=True)
class Collector:
    """Generates and scores, with the work shared among the ranks."""

    policy: Policy
    tokenizer: Any
    engine: Engine
    sampling: Sampling
    rewards: RewardSet
    stopwatch: Stopwatch

    def submit(
        self, rows: Sequence[Mapping[str, Any]], seeds: Sequence[list[int]], ranks: Ranks
    ) -> Callable[[], Rollout]:
        """Start a completion of each row's prompt for each of its `seeds`. The result waits for them and scores."""
        prompts = [encode_prompt(self.tokenizer, row["prompt"]) for row in rows]
        stop_ids = stop_token_ids(self.policy.model, self.tokenizer, chat=not isinstance(rows[0]["prompt"], str))
        wanted = [(group, seed) for group, group_seeds in enumerate(seeds) for seed in group_seeds]
        own = groupby((wanted[index] for index in ranks.share(len(wanted))), key=itemgetter(0))
        requests = [Request(prompts[group], [seed for _, seed in members]) for group, members in own]
        with self._generating():
            own_completions = self.engine.submit(requests, self.sampling, stop_ids)

        def finish() -> Rollout:
            with self._generating():
                completions = ranks.join(own_completions())
            samples = [
                Sample(group, completion.token_ids, completion.logprobs, completion.truncated)
                for (group, _), completion in zip(wanted, completions, strict=True)
            ]
            with self.stopwatch.phase("reward"):
                texts = [decode_completion(self.tokenizer, rows[one.group]["prompt"], one.token_ids) for one in samples]
                scores = self.rewards.score(rows, texts, [sample.token_ids for sample in samples], ranks)
            by_name = dict(zip(self.rewards.names, scores.unbind(-1), strict=True))
            return Rollout(prompts, samples, by_name, total_rewards(scores, self.rewards.weights))

        return finish

    @contextmanager
    def _generating(self) -> Iterator[None]:
        """An engine asks for its weights from inside a generation."""

        def pushing() -> float:
            return self.engine.seconds_receiving if isinstance(self.engine, WeightReceiver) else 0.0

        before = pushing()
        with self.stopwatch.phase("generate"):
            yield
        self.stopwatch.reassign(pushing() - before, "generate", "push")
