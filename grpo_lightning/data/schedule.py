"""Which prompts each optimizer step trains on: a function of the step's number, with no state to lose."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from typing import Any

import numpy as np

from grpo_lightning.seeds import Stream, derive_seed


@dataclass(frozen=True)
class Schedule:
    """An epoch visits every prompt once. Its last rollout is short if the numbers do not divide."""

    num_prompts: int
    prompts_per_step: int
    num_iterations: int
    shuffle: bool
    seed: int

    @property
    def rollouts_per_epoch(self) -> int:
        return math.ceil(self.num_prompts / self.prompts_per_step)

    @property
    def steps_per_epoch(self) -> int:
        return self.rollouts_per_epoch * self.num_iterations

    def prompt_indices(self, step: int) -> list[int]:
        epoch, rollout = divmod(step // self.num_iterations, self.rollouts_per_epoch)
        start = rollout * self.prompts_per_step
        if not self.shuffle:
            return list(range(self.num_prompts)[start : start + self.prompts_per_step])
        order = _permutation(self.num_prompts, derive_seed(self.seed, Stream.SHUFFLE, epoch))
        return order[start : start + self.prompts_per_step].tolist()


@lru_cache(maxsize=1)
def _permutation(length: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).permutation(length)


class Tickets:
    """A loader whose batches carry nothing: each only tells the module to do its next piece of work.

    It is endless, so Lightning can pick it up anywhere in an epoch, and not a `DataLoader`, into which Lightning
    would put a distributed sampler.
    """

    def __init__(self, per_epoch: int) -> None:
        self._per_epoch = per_epoch

    def __len__(self) -> int:
        return self._per_epoch

    def __iter__(self) -> Iterator[int]:
        return count()

    def state_dict(self) -> dict[str, Any]:
        """Having this tells Lightning that resuming inside an epoch is safe."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """There is no state."""
