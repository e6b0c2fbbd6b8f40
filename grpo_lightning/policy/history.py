"""The keys and values of a rollout's finished turns, so that the next turn computes only its new tokens."""

import warnings
from bisect import bisect_left
from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from torch import Tensor

from grpo_lightning._common.devices import to_device
from grpo_lightning.policy.cache import Cache
from grpo_lightning.policy.prefix_tree import common_length
from grpo_lightning.policy.types import Group


class Finished(NamedTuple):
    """A row of the cache that is about to leave it: its slot and place there, and the tokens that it has keys for."""

    slot: int
    place: int
    prompt: list[int]
    own: list[int]


class _Entry(NamedTuple):
    tokens: list[int]
    places: np.ndarray


class History:
    """It holds each shared beginning once, and at most `capacity` tokens. It is valid while the weights stay the same.

    Attributes:
        layers: Each attention layer's keys and values, as [tokens, heads, head size].
    """

    def __init__(self, capacity: int) -> None:
        self._capacity, self._used = capacity, 0
        self._entries: list[_Entry] = []
        self.layers: list[list[Tensor]] = []

    def find(self, prompt: Group) -> np.ndarray:
        """The places in `layers` of as many of the prompt's first tokens as need not be computed."""
        places = self._longest_beginning(prompt.keys[:-1])[1]  # The last token's state predicts the next.
        # An image's tokens enter a pass all together.
        return places if all(image.places[-1] < len(places) for image in prompt.images) else places[:0]

    def add(self, rows: Sequence[Finished], cache: Cache) -> None:
        """Copies from `cache` whatever is new."""
        from_prompts: list[tuple[int, int, int]] = []
        from_own: list[tuple[int, int, int]] = []
        for row in rows:
            at, known = self._longest_beginning(tokens := row.prompt + row.own)
            new = range(self._used, self._used + len(tokens) - len(known))
            if new.stop > self._capacity:
                warnings.warn(
                    "The earlier turns of a rollout do not all fit into TorchEngine's `decoding_gigabytes`, so some are"
                    " computed again. Raise it, or use vLLM.",
                    stacklevel=1,
                )
                continue
            for target, position in zip(new, range(len(known), len(tokens)), strict=True):
                if position < len(row.prompt):
                    from_prompts.append((target, row.slot, position))
                else:
                    from_own.append((target, row.place, position - len(row.prompt)))
            self._entries.insert(at, _Entry(tokens, np.r_[known, new.start : new.stop]))
            self._used = new.stop
        self._grow(cache)
        for part, copies in (("prompts", from_prompts), ("own", from_own)):
            if copies:
                targets, sequences, positions = to_device(np.array(copies).T.copy(), cache.groups.device)
                for tensors, stores in zip(self.layers, cache.layers, strict=True):
                    for tensor, store in zip(tensors, stores, strict=True):
                        tensor.index_copy_(0, targets, getattr(store, part)[sequences, :, positions])

    def _longest_beginning(self, tokens: list[int]) -> tuple[int, np.ndarray]:
        """Where `tokens` belong among the sorted entries, and the places of what they share with a neighbour there."""
        at = bisect_left(self._entries, tokens, key=attrgetter("tokens"))
        shared = (one.places[: common_length(one.tokens, tokens)] for one in self._entries[max(0, at - 1) : at + 1])
        return at, max(shared, key=len, default=np.arange(0))

    def _grow(self, cache: Cache) -> None:
        """By doubling, and one tensor at a time, so that growing takes little time and little memory."""
        if not self.layers:
            self.layers = [[store.own[:0, :, 0].clone() for store in stores] for stores in cache.layers]
        for tensors in self.layers:
            for number, old in enumerate(tensors):
                if len(old) < self._used:
                    tensors[number] = old.new_empty(min(2 * self._used, self._capacity), *old.shape[1:])
                    tensors[number][: len(old)] = old
