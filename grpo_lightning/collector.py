"""Makes a rollout: generates and scores, with the work shared among the ranks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from grpo_lightning.data.lengths import PromptEncoder
from grpo_lightning.distributed.ranks import Ranks
from grpo_lightning.engines.protocol import Engine, Request
from grpo_lightning.engines.sampling import Sampling
from grpo_lightning.policy.policy import Policy
from grpo_lightning.policy.tokens import decode_completion, readable, stop_token_ids
from grpo_lightning.rewards.reward_set import RewardSet
from grpo_lightning.rollout import Rollout, Sample, Transcript
from grpo_lightning.stopwatch import Stopwatch
from grpo_lightning.transfer.receiver import WeightReceiver
from grpo_lightning.turns.chat_format import ChatFormat
from grpo_lightning.turns.episode import Episode
from grpo_lightning.turns.play import Episodes
from grpo_lightning.turns.toolbox import Toolbox

Rows = Sequence[Mapping[str, Any]]
ENVIRONMENT_INPUTS = ("environments", "environment_rewards")


@dataclass(frozen=True)
class Collector:
    policy: Policy
    encoder: PromptEncoder
    engine: Engine
    sampling: Sampling
    toolbox: Toolbox
    rewards: RewardSet
    stopwatch: Stopwatch
    ranks: Ranks
    trainer_state: object

    def submit(self, rows: Rows, seeds: Sequence[list[int]]) -> Callable[[], Rollout]:
        """Start a completion of each row's prompt for each of its `seeds`. The result waits for them and scores."""
        is_chat = not isinstance(rows[0]["prompt"], str)
        stop_ids = stop_token_ids(self.policy.model, self.encoder.tokenizer, is_chat)
        if self.toolbox:
            return lambda: self._converse(rows, seeds, stop_ids)
        transcripts = self._complete(rows, seeds, stop_ids)
        return lambda: self._scored(rows, transcripts())

    def _complete(
        self, rows: Rows, seeds: Sequence[list[int]], stop_ids: frozenset[int]
    ) -> Callable[[], list[Transcript]]:
        prompts = [self.encoder(row["prompt"]) for row in rows]
        wanted = [(group, seed) for group, group_seeds in enumerate(seeds) for seed in group_seeds]
        own = groupby((wanted[index] for index in self.ranks.share(len(wanted))), key=itemgetter(0))
        requests = [Request(prompts[group], [seed for _, seed in members]) for group, members in own]
        with self._generating():
            own_completions = self.engine.submit(requests, self.sampling, stop_ids)

        def finish() -> list[Transcript]:
            with self._generating():
                transcripts = []
                for (group, _), one in zip(wanted, self.ranks.join(own_completions()), strict=True):
                    prompt = rows[group]["prompt"]
                    text = decode_completion(self.encoder.tokenizer, prompt, one.token_ids)
                    transcripts.append(
                        Transcript(prompt, prompts[group], text, one.token_ids, one.logprobs, one.truncated)
                    )
                return transcripts

        return finish

    def _converse(self, rows: Rows, seeds: Sequence[list[int]], stop_ids: frozenset[int]) -> Rollout:
        """A rank takes the groups that it will score, because rewards may read their environments."""
        self.toolbox.check_rows(rows)
        chat = ChatFormat(self.encoder.tokenizer, self.encoder.chat_template_kwargs, stop_ids)
        chat.check(self.toolbox.all_schemas)
        share = self.ranks.share(len(rows))
        own = [
            Episode(rows[group], seed, seeds[group][0], self.toolbox, self.encoder, chat, self.sampling)
            for group in share
            for seed in seeds[group]
        ]
        with closing(Episodes(own, self.toolbox.limits.concurrency)) as episodes:
            with self._generating():
                episodes.play(lambda requests: self.engine.generate(requests, self.sampling, stop_ids), self.ranks)
                transcripts = self.ranks.join([episode.transcript for episode in own])
            environments = [None] * share.start * len(seeds[0]) + [episode.environment for episode in own]
            return self._scored(rows, transcripts, environments)

    def _scored(self, rows: Rows, transcripts: list[Transcript], environments: Sequence[Any] = ()) -> Rollout:
        others: dict[str, list[Any]] = {"prompts": [one.prompt for one in transcripts]}
        if self.toolbox.has_environments:
            own_rewards = [one.environment_reward for one in transcripts]
            others |= dict(zip(ENVIRONMENT_INPUTS, (list(environments), own_rewards), strict=True))
        completions, token_ids = [one.completion for one in transcripts], [one.token_ids for one in transcripts]
        with self.stopwatch.phase("reward"):
            scores, notes = self.rewards.score(rows, completions, token_ids, self.ranks, self.trainer_state, **others)
        scores = _worst_for_hanging(scores, self.rewards.weights, transcripts)

        size = len(transcripts) // len(rows)
        groups = [transcripts[start : start + size] for start in range(0, len(transcripts), size)]
        prompts = [_shared_start([one.prompt_ids for one in group]) for group in groups]
        samples = [_sample(one, number, len(prompts[number])) for number, group in enumerate(groups) for one in group]
        by_name = dict(zip(self.rewards.names, scores.unbind(-1), strict=True))
        return Rollout(prompts, samples, by_name, self.rewards.weights, notes)

    @contextmanager
    def _generating(self) -> Iterator[None]:
        """An engine asks for its weights from inside a generation."""

        def pushing() -> float:
            return self.engine.seconds_receiving if isinstance(self.engine, WeightReceiver) else 0.0

        before = pushing()
        with self.stopwatch.phase("generate"):
            yield
        self.stopwatch.reassign(pushing() - before, "generate", "push")


def _worst_for_hanging(scores: Tensor, weights: Mapping[str, float], transcripts: Sequence[Transcript]) -> Tensor:
    """Unscored, a completion that hangs its environment would count as average, and so beat a wrong answer."""
    hangs = torch.tensor([one.environment_hangs for one in transcripts]).view(len(scores), -1, 1)
    signs = scores.new_tensor([-1 if weight < 0 else 1 for weight in weights.values()])
    worst = signs * (signs * scores).nan_to_num(torch.inf).amin(1, keepdim=True)
    return torch.where(hangs & scores.isnan() & worst.isfinite(), worst, scores)


def _shared_start(prompts: Sequence[list[int]]) -> list[int]:
    first, last = min(prompts), max(prompts)  # Whatever sorts between two lists shares what they share.
    return first[: next((place for place, token in enumerate(first) if token != last[place]), len(first))]


def _sample(one: Transcript, group: int, shared: int) -> Sample:
    """Environments may open a group's prompts differently. The part not `shared` leads the completion, untrained."""
    lead = one.prompt_ids[shared:]
    given = [*range(len(lead)), *(len(lead) + place for place in one.given)]
    texts = {"prompt_text": readable(one.prompt), "text": readable(one.completion)}
    return Sample(group, lead + one.token_ids, one.logprobs, one.truncated, given, one.calls, {}, **texts)
