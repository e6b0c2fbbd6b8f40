"""The keys, values and states of a rollout's finished turns, so that the next turn computes only its new tokens."""

import warnings
from bisect import bisect_left
from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from torch import Tensor

from grpo_lightning._common.devices import to_device
from grpo_lightning._common.modes import Forwards
from grpo_lightning.policy.cache import Cache
from grpo_lightning.policy.prefix_tree import common_length
from grpo_lightning.policy.recurrent import State
from grpo_lightning.policy.segments import FEWEST_TOKENS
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

    A recurrent layer's state cannot be taken back to an earlier token, and a row on a GPU runs on past its end. So of a
    model with such layers only the prompts are kept, each with its last state, which takes as much as `state_tokens`.

    Attributes:
        layers: Each attention layer's keys and values, as [tokens, heads, head size].
        states: Each recurrent layer's state, by the place in `layers` of the token that it follows.
        linears: The decoder's stand-ins with their copies of the weights, which take a CPU long to make.
    """

    def __init__(self, capacity: int, state_tokens: int = 0) -> None:
        self._capacity, self._state_tokens, self._used = capacity, state_tokens, 0
        self.linears = Forwards()
        self.states: dict[int, list[State]] = {}
        self._entries: list[_Entry] = []
        self.layers: list[list[Tensor]] = []

    def find(self, prompt: Group) -> np.ndarray:
        """The places in `layers` of as many of the prompt's first tokens as need not be computed."""
        places = self._longest_beginning(prompt.keys[:-1])[1]  # The last token's state predicts the next.
        if self.states:
            places = places[: self._last_with_a_state(places[: len(prompt.prompt) - FEWEST_TOKENS]) + 1]
        # An image's tokens enter a pass all together.
        return places if all(image.places[-1] < len(places) for image in prompt.images) else places[:0]

    def add(self, rows: Sequence[Finished], cache: Cache) -> None:
        """Copies from `cache` whatever is new."""
        from_prompts: list[tuple[int, int, int]] = []
        from_own: list[tuple[int, int, int]] = []
        for row in rows:
            at, known = self._longest_beginning(tokens := row.prompt + ([] if cache.states else row.own))
            new = range(self._used, self._used + len(tokens) - len(known))
            if new.stop + self._state_tokens * (len(self.states) + 1) > self._capacity:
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
            self._entries.insert(at, entry := _Entry(tokens, np.r_[known, new.start : new.stop]))
            self._used = new.stop
            if cache.states and entry.places[-1] not in self.states:
                self._keep_states(entry.places, row.slot, cache)
        self._grow(cache)
        for part, copies in (("prompts", from_prompts), ("own", from_own)):
            if copies:
                targets, sequences, positions = to_device(np.array(copies).T.copy(), cache.groups.device)
                for tensors, stores in zip(self.layers, cache.layers, strict=True):
                    for tensor, store in zip(tensors, stores, strict=True):
                        tensor.index_copy_(0, targets, getattr(store, part)[sequences, :, positions])

    def _keep_states(self, places: np.ndarray, slot: int, cache: Cache) -> None:
        """In place of those from which this prompt went on, so that an episode holds one set at a time."""
        if (earlier := self._last_with_a_state(places)) >= 0:
            del self.states[places[earlier]]
        own = [{name: tensor[slot].clone() for name, tensor in prompts.items()} for prompts, _ in cache.states]
        self.states[places[-1]] = own

    def _last_with_a_state(self, places: np.ndarray) -> int:
        return int(np.flatnonzero(np.isin(places, list(self.states))).max(initial=-1))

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
