"""Splits one optimizer step into micro-batches. The split changes time and memory use, never the update."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from grpo_lightning._common.devices import to_device
from grpo_lightning._common.images import images_of
from grpo_lightning.objective.loss import token_weights
from grpo_lightning.policy.types import Group, PromptImage, part_of
from grpo_lightning.rollout.run import Run
from grpo_lightning.rollout.types import Rollout, Row, Sample, sequences_of, token_group
from grpo_lightning.training.balancing import Completions

ONE_TOKEN = Sample("", [0, 0], "", [0], [0.0])


@dataclass(frozen=True)
class MicroBatch:
    """The samples of one forward pass, with each sample's data row and each token's advantage and loss weight.

    `groups` hold the samples' token sequences, in order. Only a multi-turn episode can have more than one sequence.
    """

    groups: list[Group]
    samples: list[Sample]
    rows: list[Row]
    advantages: Tensor
    weights: Tensor
    is_filler: bool = False

    @classmethod
    def filler(cls, sample: Sample, row: Row, advantages: Tensor, groups: list[Group]) -> "MicroBatch":
        """A micro-batch with loss weight 0, so that a rank with nothing to train still runs forward and backward.

        `groups` must hold only `sample`.
        """
        logprobs = torch.tensor(sample.sampler_logprobs, dtype=torch.float32)
        zeros = torch.zeros_like(logprobs)
        sample = replace(
            sample, recorded=dict.fromkeys(("old", "reference", "teacher"), logprobs) | {"mismatch": zeros}
        )
        return cls(groups, [sample], [row], advantages, zeros, is_filler=True)

    @property
    def lengths(self) -> list[int]:
        return [sample.length for sample in self.samples]

    def piece(self, members: range) -> tuple["MicroBatch", slice]:
        """The samples in `members` as a micro-batch, and the slice of their tokens. An empty range gives a filler."""
        tokens = slice(*(sum(self.lengths[:at]) for at in (members.start, members.stop)))
        if not members:
            first = self.samples[0], self.rows[0], self.advantages[: self.lengths[0]], self._groups_of(range(1))
            return MicroBatch.filler(*first), tokens
        own = slice(members.start, members.stop)
        groups, samples, rows = self._groups_of(members), self.samples[own], self.rows[own]
        return MicroBatch(groups, samples, rows, self.advantages[tokens], self.weights[tokens], self.is_filler), tokens

    def _groups_of(self, members: range) -> list[Group]:
        counts = [len(sample.sequence_starts) + 1 for sample in self.samples]
        return part_of(self.groups, range(sum(counts[: members.start]), sum(counts[: members.stop])))

    def record(self, **values: Tensor) -> None:
        """Store per-token values on the samples, so that every step that trains on them can read the values."""
        for name, per_token in values.items():
            for sample, own in zip(self.samples, per_token.detach().split(self.lengths), strict=True):
                sample.recorded[name] = own

    def recorded(self, name: str, device: torch.device) -> Tensor:
        return torch.cat([to_device(sample.recorded[name], device) for sample in self.samples])


class Plan(NamedTuple):
    """One rank's part of a step.

    Attributes:
        micro_batches: This rank's micro-batches, with any fillers last. The losses of all ranks' micro-batches add up
            to the step's loss.
        skipped: Samples that count in the step's denominators but need no forward pass.
        tokens: The number of tokens in the loss, over all ranks.
        written: `tokens` plus the tokens of masked completions.
    """

    micro_batches: list[MicroBatch]
    skipped: list[Sample]
    tokens: int
    written: int


def plan_steps(rollout: Rollout, run: Run, has_own_loss: bool) -> list[Plan]:
    """One plan for each optimizer step that `rollout` covers. Every rank gets the same number of micro-batches."""
    objective, ranks, passes = run.objective, run.ranks, run.trainer.accumulate_grad_batches
    samples, size, layout = rollout.samples, len(rollout.groups[0]), _Layout(rollout, run)
    # Advantages are given per completion or per token. Expand them to per token.
    padded = rollout.advantages.float().reshape(len(samples), -1).expand(-1, int(rollout.lengths.max()))
    advantages = [own[: sample.length] for own, sample in zip(padded, samples, strict=True)]
    lengths = [0 if objective.mask_truncated_completions and one.truncated else one.length for one in samples]
    needs_all = has_own_loss or objective.needs_every_completion or run.balance_coefficient > 0

    def micro_batch(indices: list[int], weights: Mapping[int, Tensor]) -> MicroBatch:
        return MicroBatch(
            layout.groups(indices),
            [samples[index] for index in indices],
            [rollout.rows[index // size] for index in indices],
            torch.cat([advantages[index] for index in indices]),
            torch.cat([weights[index].expand(samples[index].length) for index in indices]),
        )

    def plan(own: range) -> Plan:
        in_loss, usual_tokens = lengths[own.start : own.stop], sum(lengths) * len(own) / len(lengths)
        weights = token_weights(torch.tensor(in_loss), objective, run.sampling.max_completion_length, usual_tokens)
        trained = in_loss if needs_all else without_zero_advantages(in_loss, advantages[own.start : own.stop])
        shares = _shares(list(map(layout.outline, own[::size])), in_loss, trained, passes, ranks.size)
        by_index = dict(zip(own, weights.float(), strict=True))
        batches = [micro_batch([own[at] for at in share], by_index) for share in shares if share]
        # A filler is normally one dummy token, which is cheap. A subclass's loss may read the text and the columns, so
        # it gets the shortest real sample.
        filling: Any = ONE_TOKEN, {}, torch.zeros(1, dtype=torch.float32), sequences_of(ONE_TOKEN)
        if has_own_loss and (written := [index for index in own if samples[index].length]):
            real = min(written, key=lambda index: len(samples[index].prompt_ids) + len(samples[index].token_ids))
            filling = samples[real], rollout.rows[real // size], advantages[real], layout.groups([real])
        batches += [MicroBatch.filler(*filling) for _ in range(ranks.size * passes - len(batches))]
        skipped = [samples[index] for index, kept in zip(own, trained, strict=True) if lengths[index] and not kept]
        mine = slice(ranks.rank, None, ranks.size)
        return Plan(batches[mine], skipped[mine], sum(in_loss), sum(samples[index].length for index in own))

    everything, per_step = range(len(samples)), run.data.prompts_per_step * size
    return [plan(everything[start : start + per_step]) for start in everything[::per_step]]


class _Layout:
    """Arranges a rollout's samples into the token groups that the policy takes as input."""

    def __init__(self, rollout: Rollout, run: Run) -> None:
        self._samples, self._size = rollout.samples, len(rollout.groups[0])
        self._pictures = list(map(images_of, rollout.rows))
        self._encoder = run.encoder("train") if any(self._pictures) else None

    def groups(self, indices: Sequence[int]) -> list[Group]:
        """The sequences of these samples, in order. Neighbours with the same prompt and images are one group."""
        sequences = [(index // self._size, one) for index in indices for one in sequences_of(self._samples[index])]
        groups = []
        for (row, prompt), alike in groupby(sequences, key=lambda pair: (pair[0], pair[1].prompt)):
            completions, observations = zip(*((*one.completions, *one.observations) for _, one in alike), strict=True)
            groups.append(Group(prompt, list(completions), observations, self._images(row, prompt)))
        return groups

    def outline(self, start: int) -> Group:
        """One prompt's samples, from index `start`, as a single group. Used only to estimate their cost in tokens."""
        group = token_group(members := self._samples[start : start + self._size])
        images = self._images(start // self._size, max((sample.prompt_ids for sample in members), key=len))
        return replace(group, images=[image for image in images if image.places[-1] < len(group.prompt)])

    def _images(self, row: int, prompt: list[int]) -> Sequence[PromptImage]:
        return self._encoder.locate(prompt, self._pictures[row]) if self._encoder else ()


def without_zero_advantages(lengths: list[int], advantages: list[Tensor]) -> list[int]:
    """`lengths`, with 0 for each completion whose advantage is 0. Without a KL term, those have no gradient.

    At least one completion is kept. An engine with the wrong weights tends to give every completion the same reward,
    and only a forward pass can reveal that its log-probs are wrong.
    """
    kept = [length if own.any() else 0 for length, own in zip(lengths, advantages, strict=True)]
    if not any(kept):
        longest = lengths.index(max(lengths))
        kept[longest] = lengths[longest]
    return kept


def _shares(groups: list[Group], in_loss: list[int], trained: list[int], passes: int, ranks: int) -> list[list[int]]:
    """Split the trained completions into micro-batches.

    If some completions are skipped, this makes fewer micro-batches of the usual size. Smaller micro-batches would
    compute the same prompts more often.
    """
    left, whole = (Completions(groups, list(map(bool, lengths))) for lengths in (trained, in_loss))
    return left.cut(ranks * max(1, math.ceil(passes * left.tokens / max(whole.tokens, 1))))
