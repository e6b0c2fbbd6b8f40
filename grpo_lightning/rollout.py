"""A rollout, the scored completions of some prompts, and the collector that makes one."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from itertools import groupby
from operator import itemgetter
from typing import Any

from torch import Tensor

from grpo_lightning.data.lengths import PromptEncoder
from grpo_lightning.distributed.ranks import Ranks
from grpo_lightning.engines.protocol import Engine, Request
from grpo_lightning.engines.sampling import Sampling
from grpo_lightning.objective import Objective
from grpo_lightning.objective.advantages import advantages, total_rewards
from grpo_lightning.policy.policy import Policy
from grpo_lightning.policy.tokens import decode_completion, readable, stop_token_ids
from grpo_lightning.rewards.notes import Notes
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
    text: str = ""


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
    prompt_texts: list[str] = field(default_factory=list)
    notes: Notes = field(default_factory=Notes)

    @property
    def num_tokens(self) -> int:
        """All tokens, with a prompt counted once per completion."""
        return sum(len(self.prompts[sample.group]) + len(sample.token_ids) for sample in self.samples)

    @property
    def completion_tokens(self) -> int:
        return sum(len(sample.token_ids) for sample in self.samples)

    def table(self, objective: Objective) -> list[dict[str, Any]]:
        """A row for each completion, for people."""
        numbers = {"reward": self.rewards, "advantage": advantages(self.rewards, objective)}
        numbers |= {f"rewards/{name}": scores for name, scores in self.scores.items()}
        columns: dict[str, list[Any]] = {
            "prompt": [self.prompt_texts[sample.group] for sample in self.samples],
            "completion": [sample.text for sample in self.samples],
            **{name: values.flatten().tolist() for name, values in numbers.items()},
            "tokens": [len(sample.token_ids) for sample in self.samples],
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
        return cls(**{**state, "samples": samples, "notes": Notes(**state.get("notes", {}))})


@dataclass(frozen=True)
class Collector:
    """Generates and scores, with the work shared among the ranks."""

    policy: Policy
    encoder: PromptEncoder
    engine: Engine
    sampling: Sampling
    rewards: RewardSet
    stopwatch: Stopwatch

    def submit(
        self, rows: Sequence[Mapping[str, Any]], seeds: Sequence[list[int]], ranks: Ranks, trainer_state: object
    ) -> Callable[[], Rollout]:
        """Start a completion of each row's prompt for each of its `seeds`. The result waits for them and scores."""
        prompts, tokenizer = [self.encoder(row["prompt"]) for row in rows], self.encoder.tokenizer
        stop_ids = stop_token_ids(self.policy.model, tokenizer, chat=not isinstance(rows[0]["prompt"], str))
        wanted = [(group, seed) for group, group_seeds in enumerate(seeds) for seed in group_seeds]
        own = groupby((wanted[index] for index in ranks.share(len(wanted))), key=itemgetter(0))
        requests = [Request(prompts[group], [seed for _, seed in members]) for group, members in own]
        with self._generating():
            own_completions = self.engine.submit(requests, self.sampling, stop_ids)

        def finish() -> Rollout:
            with self._generating():
                completions = ranks.join(own_completions())
            groups, token_ids = [group for group, _ in wanted], [completion.token_ids for completion in completions]
            with self.stopwatch.phase("reward"):
                texts = [
                    decode_completion(tokenizer, rows[group]["prompt"], ids)
                    for group, ids in zip(groups, token_ids, strict=True)
                ]
                scores, notes = self.rewards.score(rows, texts, token_ids, ranks, trainer_state)
            samples = [
                Sample(group, one.token_ids, one.logprobs, one.truncated, text=readable(text))
                for group, one, text in zip(groups, completions, texts, strict=True)
            ]
            by_name = dict(zip(self.rewards.names, scores.unbind(-1), strict=True))
            rewards = total_rewards(scores, self.rewards.weights)
            prompt_texts = [readable(row["prompt"]) for row in rows]
            return Rollout(prompts, samples, by_name, rewards, prompt_texts=prompt_texts, notes=notes)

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
