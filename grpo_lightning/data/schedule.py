"""Decides which prompts each optimizer step trains on, from the step's number alone, so resuming needs no state."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from grpo_lightning._common.seeds import Stream, derive_seed
from grpo_lightning.data.curriculum import Curriculum


class Place(NamedTuple):
    """Where a step lies in its rollout.

    Attributes:
        is_first: Whether this step generates the rollout.
        part: The index of the part that this step trains on.
        parts: The number of parts in the rollout. Each part has up to `prompts_per_step` prompts.
    """

    is_first: bool
    part: int
    parts: int


@dataclass(frozen=True)
class Schedule:
    """Maps a step's number to the indices of its prompts.

    An epoch draws `num_prompts` prompts, so its last rollout may be smaller than the others. Each prompt is drawn once
    per epoch, unless there are `shares` or a `curriculum`.

    Attributes:
        shares: For each set in a mix, its number of prompts and the fraction of all draws that it gets.
    """

    num_prompts: int
    prompts_per_step: int
    num_iterations: int
    shuffle: bool
    seed: int
    steps_per_rollout: int = 1
    shares: Sequence[tuple[int, float]] = ()
    curriculum: Curriculum | None = None

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.num_prompts / self.prompts_per_step) * self.num_iterations

    def place(self, step: int) -> Place:
        _, positions, offset = self._locate(step)
        parts = math.ceil(len(positions) / self.prompts_per_step)
        return Place(offset == 0, offset % parts, parts)

    def prompt_indices(self, step: int) -> list[int]:
        """The indices of all prompts in the rollout that this step belongs to."""
        epoch, positions, offset = self._locate(step)
        if self.curriculum:
            rng = np.random.default_rng(derive_seed(self.seed, Stream.CURRICULUM, step - offset))
            # Prompts repeat if too few have a weight above 0.
            return np.resize(_choose(rng, self._weights(step - offset), len(positions)), len(positions)).tolist()
        if self.shares:
            places = _interleaved([share for _, share in self.shares], epoch * self.num_prompts, positions)
            return [self._member_of_set(number, count) for number, count in places]
        if not self.shuffle:
            return list(positions)
        return _permutation(self.num_prompts, derive_seed(self.seed, Stream.SHUFFLE, epoch))[positions].tolist()

    def spare_indices(self, step: int, rounds: int) -> list[int]:
        """Random spare prompts for dynamic sampling: enough to replace the rollout `rounds` times, if so many exist."""
        own = self.prompt_indices(step)
        rng, count = np.random.default_rng(derive_seed(self.seed, Stream.SPARES, step)), len(own) * (rounds + 1)
        if self.curriculum or self.shares:
            chosen = _choose(rng, self._weights(step), count)
        else:
            chosen = rng.choice(self.num_prompts, min(self.num_prompts, count), replace=False)
        return [index for index in chosen.tolist() if index not in own]

    def _weights(self, step: int) -> np.ndarray:
        """Each prompt's sampling weight. A set keeps its share as long as any of its prompts has a weight above 0."""
        weights = self.curriculum.weights(step) if self.curriculum else np.ones(self.num_prompts)
        if not self.shares:
            return weights
        sizes, shares = zip(*self.shares, strict=True)
        parts = zip(np.split(weights, np.cumsum(sizes)[:-1]), shares, strict=True)
        return np.concatenate([part * share / (part.sum() or 1) for part, share in parts])

    def _member_of_set(self, number: int, count: int) -> int:
        """The prompt for draw `count` from set `number`. Every prompt of the set is drawn before any is repeated."""
        size, start = self.shares[number][0], sum(size for size, _ in self.shares[:number])
        repeat, position = divmod(count, size)
        if self.shuffle:
            position = int(_permutation(size, derive_seed(self.seed, Stream.SHUFFLE, repeat, number))[position])
        return start + position

    def _locate(self, step: int) -> tuple[int, range, int]:
        """The epoch, the positions of the rollout's prompts in that epoch, and how many steps ago the rollout began."""
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        rollout, offset = divmod(step_in_epoch, self.steps_per_rollout * self.num_iterations)
        size = self.steps_per_rollout * self.prompts_per_step
        return epoch, range(self.num_prompts)[rollout * size :][:size], offset


def _interleaved(shares: Sequence[float], before: int, positions: range) -> list[tuple[int, int]]:
    """For each position, the number of the set to draw from, and the count of earlier draws from that set.

    Each set is scheduled at even intervals of 1 / share, and the schedules are merged. So the shares hold over any few
    steps, and not only on average.
    """
    start, end = before + positions.start - len(shares), before + positions.stop + len(shares)
    given = [max(0, math.ceil(start * share - 0.5)) for share in shares]
    due = sorted(
        ((count + 0.5) / share, number, count)
        for number, share in enumerate(shares)
        for count in range(given[number], math.ceil(end * share - 0.5))
    )
    return [(number, count) for _, number, count in due[before + positions.start - sum(given) :][: len(positions)]]


def _choose(rng: np.random.Generator, weights: np.ndarray, count: int) -> np.ndarray:
    return rng.choice(len(weights), min(count, int((weights > 0).sum())), replace=False, p=weights / weights.sum())


@lru_cache(maxsize=32)
def _permutation(length: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).permutation(length)


class Tickets:
    """A data loader of placeholder batches. A batch has only a size, which `self.log` uses to weight epoch means.

    The iterator is endless, so that Lightning can resume anywhere in an epoch. This class is not a `DataLoader`,
    because Lightning would add a distributed sampler to a `DataLoader`.
    """

    def __init__(self, per_epoch: int, sizes: Sequence[int] = (1,)) -> None:
        self._per_epoch, self._sizes = per_epoch, sizes

    def __len__(self) -> int:
        return self._per_epoch

    def __iter__(self) -> Iterator[Tensor]:
        return map(torch.zeros, cycle(self._sizes))

    def state_dict(self) -> dict[str, Any]:
        """The presence of this method tells Lightning that resuming inside an epoch is safe."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """There is no state."""
