"""Cuts one optimizer step into micro-batches. The cut changes time and memory, never the update."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from grpo_lightning.distributed.ranks import Ranks
from grpo_lightning.objective import LossInputs, Objective
from grpo_lightning.objective.loss import token_weights
from grpo_lightning.policy.types import Group, TokenScores
from grpo_lightning.rollout import Rollout, Sample

# Splitting a group computes its prompt again, which is worth it only if the largest micro-batch shrinks to this share.
WORTHWHILE_SHRINKAGE = 0.9


@dataclass(frozen=True)
class MicroBatch:
    """Some samples, in the order of `groups`, with the advantage and loss weight of each."""

    groups: list[Group]
    samples: list[Sample]
    advantages: Tensor
    weights: Tensor
    is_filler: bool = False

    @classmethod
    def filler(cls) -> "MicroBatch":
        """A pass of weight zero, so that a micro-batch with nothing to train still runs forward and backward."""
        zero = torch.zeros(1, dtype=torch.float32)
        sample = Sample(0, [0], [0.0], truncated=False, recorded=dict.fromkeys(("old", "reference", "mismatch"), zero))
        return cls([Group([0, 0], [[0]])], [sample], zero, zero, is_filler=True)

    @property
    def lengths(self) -> list[int]:
        return [sample.length for sample in self.samples]

    def record(self, **values: Tensor) -> None:
        """Keep per-token values with the samples, for every step on them."""
        for name, per_token in values.items():
            for sample, own in zip(self.samples, per_token.detach().split(self.lengths), strict=True):
                sample.recorded[name] = own

    def record_as_old(self, scores: TokenScores) -> None:
        """`scores` are the policy's before any step on the rollout, with the log-mass that the sampler drew from."""
        sampled = scores.logprobs.new_tensor([value for sample in self.samples for value in sample.sampler_logprobs])
        self.record(old=scores.logprobs, mismatch=scores.logprobs.detach() - scores.summary - sampled)

    def recorded(self, name: str, device: torch.device) -> Tensor:
        return torch.cat([sample.recorded[name].to(device) for sample in self.samples])

    def per_token(self, per_sample: Tensor, device: torch.device) -> Tensor:
        return per_sample.repeat_interleave(torch.tensor(self.lengths)).to(device)

    def loss_inputs(
        self, scores: TokenScores, corrections: Tensor | None, objective: Objective, is_exact: bool
    ) -> LossInputs:
        """`is_exact` if the sampler ran the trainer's own model."""
        device = scores.logprobs.device
        old = self.recorded("old", device)
        return LossInputs(
            logprobs=scores.logprobs,
            entropy=scores.entropy,
            old_logprobs=old,
            sampler_logprobs=old if is_exact else old - self.recorded("mismatch", device),
            reference_logprobs=self.recorded("reference", device) if objective.beta else None,
            advantages=self.per_token(self.advantages, device),
            corrections=torch.ones_like(old) if corrections is None else corrections,
            lengths=self.lengths,
        )


class Plan(NamedTuple):
    """One rank's part of a step.

    Attributes:
        micro_batches: Their losses, over all ranks, add up to the step's. Any fillers come last.
        skipped: Samples that count in the step but need no pass.
        tokens: All ranks' tokens in the loss.
        written: The same with those of masked completions.
    """

    micro_batches: list[MicroBatch]
    skipped: list[Sample]
    tokens: int
    written: int


@dataclass(frozen=True)
class Planner:
    """Gives each of `ranks` exactly `passes` micro-batches. If it `skips`, an advantage of 0 gets no pass."""

    objective: Objective
    max_completion_length: int
    prompts_per_step: int
    ranks: Ranks
    passes: int
    skips: bool

    def plan(self, rollout: Rollout, part: int) -> Plan:
        """For the step that trains on the `part`-th `prompts_per_step` prompts of `rollout`."""
        size = self.prompts_per_step * rollout.advantages.shape[1]
        own = slice(part * size, (part + 1) * size)
        masks = self.objective.mask_truncated_completions
        all_lengths = [0 if masks and sample.truncated else sample.length for sample in rollout.samples]
        samples, lengths, advantages = rollout.samples[own], all_lengths[own], rollout.advantages.flatten()[own].float()
        usual_tokens = sum(all_lengths) * len(lengths) / len(all_lengths)
        weights = token_weights(torch.tensor(lengths), self.objective, self.max_completion_length, usual_tokens).float()
        trained = without_zero_advantages(lengths, advantages.tolist()) if self.skips else lengths

        def micro_batch(indices: list[int]) -> MicroBatch:
            chosen = [samples[index] for index in indices]
            by_group = [(group, list(members)) for group, members in groupby(chosen, key=lambda sample: sample.group)]
            groups = [
                Group(rollout.prompts[group], [one.token_ids for one in members], [one.given for one in members])
                for group, members in by_group
            ]
            return MicroBatch(groups, chosen, advantages[indices], weights[indices])

        batches = [micro_batch(indices) for indices in self._shares(rollout, samples, lengths, trained) if indices]
        batches += [MicroBatch.filler() for _ in range(self.ranks.size * self.passes - len(batches))]
        skipped = [
            sample for sample, length, kept in zip(samples, lengths, trained, strict=True) if length and not kept
        ]
        this_rank = slice(self.ranks.rank, None, self.ranks.size)
        return Plan(batches[this_rank], skipped[this_rank], sum(lengths), sum(sample.length for sample in samples))

    def _shares(
        self, rollout: Rollout, samples: list[Sample], lengths: list[int], trained: list[int]
    ) -> list[list[int]]:
        """What skipping leaves takes fewer passes of the usual size. Smaller ones would compute their prompts again."""
        prompt_lengths, groups = [len(prompt) for prompt in rollout.prompts], [sample.group for sample in samples]
        left, whole = (
            [len(sample.token_ids) if length else 0 for sample, length in zip(samples, own, strict=True)]
            for own in (trained, lengths)
        )
        left_tokens, all_tokens = (_tokens(prompt_lengths, groups, own, range(len(own))) for own in (left, whole))
        passes = max(1, math.ceil(self.passes * left_tokens / max(all_tokens, 1)))
        return cut(prompt_lengths, groups, left, self.ranks.size * passes)


def without_zero_advantages(lengths: list[int], step_advantages: list[float]) -> list[int]:
    """`lengths`, with 0 for the completions whose gradient is 0 when there is no KL term.

    One always stays. An engine with the wrong weights tends to tie every group, and only a pass can expose it.
    """
    kept = [length if advantage else 0 for length, advantage in zip(lengths, step_advantages, strict=True)]
    if not any(kept):
        longest = lengths.index(max(lengths))
        kept[longest] = lengths[longest]
    return kept


def _tokens(
    prompt_lengths: Sequence[int], groups: Sequence[int], lengths: Sequence[int], indices: Sequence[int]
) -> int:
    prompts = {groups[index] for index in indices if lengths[index]}
    return sum(prompt_lengths[group] for group in prompts) + sum(lengths[index] for index in indices)


def cut(prompt_lengths: Sequence[int], groups: Sequence[int], lengths: Sequence[int], parts: int) -> list[list[int]]:
    """Share out the completions that have a length, as sorted indices, so that the parts have about equal tokens.

    A part pays for a prompt once, however many of its completions it has. So groups stay whole unless a part would
    be empty or much larger than it need be.
    """
    members: dict[int, list[int]] = {}
    for index, group in enumerate(groups):
        if lengths[index]:
            members.setdefault(group, []).append(index)

    tokens = partial(_tokens, prompt_lengths, groups, lengths)

    def pieces_of(group: int, count: int) -> list[list[int]]:
        return _balance([([index], lengths[index]) for index in members[group]], count)

    def share(pieces: dict[int, list[list[int]]]) -> list[list[int]]:
        return _balance([(piece, tokens(piece)) for split in pieces.values() for piece in split], parts)

    pieces = {group: [indices] for group, indices in members.items()}
    best = share(pieces)
    # Equal groups shrink the largest part only once several are split, so one split that does not help is no end.
    for _ in range(2 * parts):
        splittable = [group for group in pieces if len(pieces[group]) < len(members[group])]
        if not splittable:
            break
        heaviest = max(splittable, key=lambda group: max(map(tokens, pieces[group])))
        pieces[heaviest] = pieces_of(heaviest, len(pieces[heaviest]) + 1)
        candidate = share(pieces)
        if not all(best) or max(map(tokens, candidate)) < WORTHWHILE_SHRINKAGE * max(map(tokens, best)):
            best = candidate
    return best


def _balance(items: list[tuple[list[int], int]], count: int) -> list[list[int]]:
    """Deal (indices, size) items into `count` bins: the largest first, each into the lightest bin."""
    bins: list[list[int]] = [[] for _ in range(count)]
    loads = [(0, place) for place in range(count)]
    for indices, size in sorted(items, key=lambda item: -item[1]):
        load, place = loads[0]
        bins[place] += indices
        heapq.heapreplace(loads, (load + size, place))
    return [sorted(indices) for indices in bins]
