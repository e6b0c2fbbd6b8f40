"""Which prompts each optimizer step trains on: a function of the step's number, with no state to lose."""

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


class Place(NamedTuple):
    """Where a step lies in its rollout.

    Attributes:
        is_first: Whether the step generates it.
        part: Which of the rollout's `parts`, of `prompts_per_step` prompts each, the step trains on.
    """

    is_first: bool
    part: int
    parts: int


@dataclass(frozen=True)
class Schedule:
    """An epoch visits every prompt once. Its last rollout is short if the numbers do not divide."""

    num_prompts: int
    prompts_per_step: int
    num_iterations: int
    shuffle: bool
    seed: int
    steps_per_rollout: int = 1

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.num_prompts / self.prompts_per_step) * self.num_iterations

    def place(self, step: int) -> Place:
        _, positions, offset = self._locate(step)
        parts = math.ceil(len(positions) / self.prompts_per_step)
        return Place(offset == 0, offset % parts, parts)

    def prompt_indices(self, step: int) -> list[int]:
        """Those of the step's whole rollout."""
        epoch, positions, _ = self._locate(step)
        if not self.shuffle:
            return list(positions)
        return _permutation(self.num_prompts, derive_seed(self.seed, Stream.SHUFFLE, epoch))[positions].tolist()

    def spare_indices(self, step: int, rounds: int) -> list[int]:
        """Other prompts, at random: enough to replace the whole rollout `rounds` times, or else all of them."""
        own = set(self.prompt_indices(step))
        rng = np.random.default_rng(derive_seed(self.seed, Stream.SPARES, step))
        chosen = rng.choice(self.num_prompts, min(self.num_prompts, len(own) * (rounds + 1)), replace=False)
        return [index for index in chosen.tolist() if index not in own]

    def _locate(self, step: int) -> tuple[int, range, int]:
        """The epoch, the positions in it of the rollout's prompts, and how many steps ago the rollout began."""
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        rollout, offset = divmod(step_in_epoch, self.steps_per_rollout * self.num_iterations)
        size = self.steps_per_rollout * self.prompts_per_step
        return epoch, range(self.num_prompts)[rollout * size :][:size], offset


@lru_cache(maxsize=1)
def _permutation(length: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).permutation(length)


class Tickets:
    """A loader whose batches carry nothing but a size, by which `self.log` weighs a mean over the epoch.

    It is endless, so Lightning can pick it up anywhere in an epoch, and not a `DataLoader`, into which Lightning
    would put a distributed sampler.
    """

    def __init__(self, per_epoch: int, sizes: Sequence[int] = (1,)) -> None:
        self._per_epoch, self._sizes = per_epoch, sizes

    def __len__(self) -> int:
        return self._per_epoch

    def __iter__(self) -> Iterator[Tensor]:
        return map(torch.zeros, cycle(self._sizes))

    def state_dict(self) -> dict[str, Any]:
        """Having this tells Lightning that resuming inside an epoch is safe."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """There is no state."""
