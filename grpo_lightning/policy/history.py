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
    """A finished row: its slot and place in the cache, and the prompt and generated tokens whose keys are there."""

    slot: int
    place: int
    prompt: list[int]
    own: list[int]


class _Entry(NamedTuple):
    tokens: list[int]
    places: np.ndarray


class History:
    """Stores at most `capacity` tokens, and each shared prefix once. It is valid until the weights change.

    For a model with recurrent layers only the prompts are stored, each with its last state. That is because a state
    cannot be rewound to an earlier token, and a row on a GPU runs past its end. Each state counts as `state_tokens`
    tokens.

    Attributes:
        layers: Each attention layer's keys and values, as [tokens, heads, head size].
        states: Each recurrent layer's state, by the index in `layers` of the token that the state follows.
        linears: The decoder's replacement layers, kept because a CPU is slow to copy their weights.
    """

    def __init__(self, capacity: int, state_tokens: int = 0) -> None:
        self._capacity, self._state_tokens, self._used = capacity, state_tokens, 0
        self.linears = Forwards()
        self.states: dict[int, list[State]] = {}
        self._entries: list[_Entry] = []
        self.layers: list[list[Tensor]] = []

    def find(self, prompt: Group) -> np.ndarray:
        """The indices in `layers` of the longest prefix of `prompt` that need not be computed again."""
        # The last token is always computed, because its hidden state predicts the next token.
        places = self._longest_beginning(prompt.keys[:-1])[1]
        if self.states:
            places = places[: self._last_with_a_state(places[: len(prompt.prompt) - FEWEST_TOKENS]) + 1]
        # A pass needs all of an image's tokens together, so a prefix must cover every image.
        return places if all(image.places[-1] < len(places) for image in prompt.images) else places[:0]

    def add(self, rows: Sequence[Finished], cache: Cache) -> None:
        """Copy the rows' keys, values and states from `cache`, except for prefixes that are already stored."""
        from_prompts: list[tuple[int, int, int]] = []
        from_own: list[tuple[int, int, int]] = []
        for row in rows:
            at, known = self._longest_beginning(tokens := row.prompt + ([] if cache.states else row.own))
            new = range(self._used, self._used + len(tokens) - len(known))
            if new.stop + self._state_tokens * (len(self.states) + 1) > self._capacity:
                warnings.warn(
                    "The earlier turns of this rollout do not all fit into TorchEngine's `decoding_gigabytes`, so"
                    " some turns are computed again, which is slower. Raise `decoding_gigabytes`, or use vLLM.",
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
        """Store a prompt's states and drop those of its previous turn, so that an episode holds one set at a time."""
        if (earlier := self._last_with_a_state(places)) >= 0:
            del self.states[places[earlier]]
        own = [{name: tensor[slot].clone() for name, tensor in prompts.items()} for prompts, _ in cache.states]
        self.states[places[-1]] = own

    def _last_with_a_state(self, places: np.ndarray) -> int:
        return int(np.flatnonzero(np.isin(places, list(self.states))).max(initial=-1))

    def _longest_beginning(self, tokens: list[int]) -> tuple[int, np.ndarray]:
        """Where `tokens` sort among the entries, and the indices in `layers` of their longest stored prefix."""
        at = bisect_left(self._entries, tokens, key=attrgetter("tokens"))
        shared = (one.places[: common_length(one.tokens, tokens)] for one in self._entries[max(0, at - 1) : at + 1])
        return at, max(shared, key=len, default=np.arange(0))

    def _grow(self, cache: Cache) -> None:
        """Enlarge `layers`. Doubling keeps this rare, and going one tensor at a time keeps the peak memory low."""
        if not self.layers:
            self.layers = [[store.own[:0, :, 0].clone() for store in stores] for stores in cache.layers]
        for tensors in self.layers:
            for number, old in enumerate(tensors):
                if len(old) < self._used:
                    tensors[number] = old.new_empty(min(2 * self._used, self._capacity), *old.shape[1:])
                    tensors[number][: len(old)] = old
