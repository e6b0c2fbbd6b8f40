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

from grpo_lightning.objective import Objective
from grpo_lightning.objective.advantages import advantages
from grpo_lightning.objective.loss import LossInputs, token_weights
from grpo_lightning.policy.types import Group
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
        return cls([Group([0, 0], [[0]])], [Sample(0, [0], [0.0], truncated=False)], zero, zero, is_filler=True)

    @property
    def lengths(self) -> list[int]:
        return [len(sample.token_ids) for sample in self.samples]

    def record(self, **values: Tensor) -> None:
        """Keep per-token values with the samples, for every step on them."""
        for name, per_token in values.items():
            for sample, own in zip(self.samples, per_token.detach().split(self.lengths), strict=True):
                sample.recorded[name] = own

    def recorded(self, name: str, device: torch.device) -> Tensor | None:
        if name not in self.samples[0].recorded:
            return None
        return torch.cat([sample.recorded[name] for sample in self.samples]).to(device)

    def sampler_logprobs(self, device: torch.device) -> Tensor:
        values = [value for sample in self.samples for value in sample.sampler_logprobs]
        return torch.tensor(values, dtype=torch.float32, device=device)

    def loss_inputs(self, logprobs: Tensor, corrections: Tensor | None) -> LossInputs:
        lengths, old = torch.tensor(self.lengths), self.recorded("old", logprobs.device)
        return LossInputs(
            logprobs=logprobs,
            old_logprobs=logprobs.detach() if old is None else old,
            reference_logprobs=self.recorded("reference", logprobs.device),
            corrections=corrections,
            advantages=self.advantages.repeat_interleave(lengths).to(logprobs.device),
            weights=self.weights.repeat_interleave(lengths).to(logprobs.device),
        )


class Plan(NamedTuple):
    """A step's micro-batches, whose losses add up to its own, and the samples that count in it but need no pass."""

    micro_batches: list[MicroBatch]
    skipped: list[Sample]


def plan_step(rollout: Rollout, objective: Objective, max_completion_length: int, ranks: int, passes: int) -> Plan:
    """Exactly `passes` micro-batches for each of `ranks`. Any fillers come last."""
    samples = rollout.samples
    masked = objective.mask_truncated_completions
    lengths = [0 if masked and sample.truncated else len(sample.token_ids) for sample in samples]
    weights = token_weights(torch.tensor(lengths), objective, max_completion_length).float()
    step_advantages = advantages(rollout.rewards, objective).flatten().float()
    trained = lengths if objective.beta else without_zero_advantages(lengths, step_advantages.tolist())

    def micro_batch(indices: list[int]) -> MicroBatch:
        chosen = [samples[index] for index in indices]
        groups = [
            Group(rollout.prompts[group], [sample.token_ids for sample in members])
            for group, members in groupby(chosen, key=lambda sample: sample.group)
        ]
        return MicroBatch(groups, chosen, step_advantages[indices], weights[indices])

    # What is left takes fewer passes of the usual size. Smaller ones would compute their prompts again.
    prompt_lengths, groups = [len(prompt) for prompt in rollout.prompts], [sample.group for sample in samples]
    left, whole = (_tokens(prompt_lengths, groups, own, range(len(own))) for own in (trained, lengths))
    shares = cut(prompt_lengths, groups, trained, ranks * max(1, math.ceil(passes * left / max(whole, 1))))
    batches = [micro_batch(indices) for indices in shares if indices]
    return Plan(
        batches + [MicroBatch.filler() for _ in range(ranks * passes - len(batches))],
        [sample for sample, length, kept in zip(samples, lengths, trained, strict=True) if length and not kept],
    )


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
