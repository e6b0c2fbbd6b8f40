"""The decoder's keys, values and recurrent states. Each prompt's are stored once, and shared by its rows."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from grpo_lightning._common.devices import to_device
from grpo_lightning.policy.recurrent import State
from grpo_lightning.policy.workspace import Workspace


class Row(NamedTuple):
    """A running completion: its index among all completions, its prompt's slot, and its index within its group."""

    number: int
    slot: int
    member: int


class Shape(NamedTuple):
    rows: int
    own_tokens: int
    prompts: int
    prompt_tokens: int
    largest_group: int

    @property
    def tokens(self) -> int:
        return self.rows * self.own_tokens + self.prompts * self.prompt_tokens


class Store(NamedTuple):
    """The keys, or the values, of one layer.

    Attributes:
        flat: `prompts` followed by `own`, as [all tokens of all heads, 1, head size].
        prompts: For the prompts' tokens, [slots, heads, tokens, head size].
        own: For the generated tokens, [places, heads, tokens, head size].
    """

    flat: Tensor
    prompts: Tensor
    own: Tensor


class Batch(NamedTuple):
    """The inputs of a decoding step, with one entry for each place. Free places are computed too, and ignored.

    Attributes:
        token_ids: The row's newest token.
        lengths: How many tokens the row has generated, the newest included.
        slots: The slot of the row's prompt.
        members: The row's index among the completions of that prompt.
    """

    token_ids: Tensor
    lengths: Tensor
    slots: Tensor
    members: Tensor


class Cache:
    """Holds each prompt in a "slot", and each running row at a "place", which is its index in the batch.

    Every tensor that a decoding step reads is updated in place, because a CUDA graph needs fixed addresses.

    Args:
        shape: The most rows, prompts and tokens that the cache holds.
        device: The device of its tensors.
        workspace: Allocates its tensors.
        batch_size: Maps a number of rows to the size of their batch. Rows move only when the batch can shrink.

    Attributes:
        rows: The running rows.
        lengths: How many tokens each row has generated. They are on the host, so reading them needs no GPU sync.
        numbers: The rows' numbers, on the device.
        device_lengths: `lengths`, on the device.
        host_places: The rows' places.
        places: `host_places`, on the device.
        layers: Each attention layer's keys and values.
        states: Each recurrent layer's state in each slot, and at each place.
        needs_reach: Whether some layer reads a fixed number of keys (the "reach") of every row, even a shorter row.
        prompt_lengths: The length of the prompt in each slot, on the device.
        next_positions: For each slot, the position of the token after its prompt.
        groups: The place of each member of each slot, [slots, largest group], with 0 where there is no member.
    """

    def __init__(
        self, shape: Shape, device: torch.device, workspace: Workspace, batch_size: Callable[[int], int]
    ) -> None:
        self.shape, self._device, self._workspace, self._batch_size = shape, device, workspace, batch_size
        self.layers: list[tuple[Store, Store]] = []
        self.states: list[tuple[State, State]] = []
        self.needs_reach = False
        self._table = workspace.zeros((len(Batch._fields), shape.rows), torch.long, device)
        self.groups = workspace.zeros((shape.prompts, shape.largest_group), torch.long, device)
        self.prompt_lengths = workspace.zeros((shape.prompts,), torch.long, device).fill_(1)
        self.next_positions = workspace.zeros((shape.prompts,), torch.long, device)
        self._set_rows([], [], [])

    def layer(self, depth: int, key: Tensor, value: Tensor) -> tuple[Store, Store]:
        """A layer's stores. The first call allocates them to suit `key` and `value` [batch, heads, tokens, size]."""
        if depth == len(self.layers):
            self.layers.append((self._store(key), self._store(value)))
        return self.layers[depth]

    def prompt_state(self, depth: int, like: State) -> State:
        """A recurrent layer's state in each slot. The first call allocates it, with the shapes of `like`."""

        def zeros(count: int) -> State:
            return {name: self._workspace.zeros((count, *x.shape[1:]), x.dtype, x.device) for name, x in like.items()}

        if depth == len(self.states):
            self.states.append((zeros(self.shape.prompts), zeros(self.shape.rows)))
        return self.states[depth][0]

    @property
    def own_states(self) -> list[Tensor]:
        return [tensor for _, own in self.states for tensor in own.values()]

    def _store(self, like: Tensor) -> Store:
        shape, heads, size = self.shape, like.shape[1], like.shape[3]
        # Unused entries must be zeros, because a masked NaN would still spread through attention.
        flat = self._workspace.zeros((heads * shape.tokens, 1, size), like.dtype, like.device)
        prompts, own = flat.tensor_split([heads * shape.prompts * shape.prompt_tokens])
        return Store(flat, prompts.view(shape.prompts, heads, -1, size), own.view(shape.rows, heads, -1, size))

    def add(self, rows: Sequence[Row]) -> None:
        free = sorted(set(range(len(self.rows) + len(rows))) - set(self.host_places))
        self._set_rows([*self.rows, *rows], self.lengths + [0] * len(rows), self.host_places + free[: len(rows)])
        if self.states:
            slots, places = to_device([[row.slot for row in rows], free[: len(rows)]], self._device)
            for prompts, own in self.states:
                for name, tensor in own.items():
                    tensor.index_copy_(0, places, prompts[name].index_select(0, slots))

    def drop(self, finished: Sequence[bool]) -> Tensor:
        """Remove the finished rows, and return the indices that the remaining rows had in `rows`."""
        kept = [index for index, is_finished in enumerate(finished) if not is_finished]
        lengths, places = ([own[index] for index in kept] for own in (self.lengths, self.host_places))
        size = self._batch_size(len(kept))
        moves = dict(zip([at for at in places if at >= size], sorted(set(range(size)) - set(places)), strict=False))
        if moves:
            sources, targets = to_device([list(moves), list(moves.values())], self._device)
            used = max(length for length, place in zip(lengths, places, strict=True) if place in moves)
            for store in (store for layer in self.layers for store in layer):
                store.own[targets, :, :used] = store.own[sources, :, :used]
            for state in self.own_states:
                state[targets] = state[sources]
        self._set_rows([self.rows[index] for index in kept], lengths, [moves.get(place, place) for place in places])
        return to_device(kept, self._device, torch.long)

    def _set_rows(self, rows: list[Row], lengths: list[int], places: list[int]) -> None:
        self.rows, self.lengths, self.host_places = rows, lengths, places
        numbers, slots, members = np.array(rows, dtype=np.int64).reshape(-1, 3).T
        self.numbers, self.device_lengths, self.places = to_device(
            np.array([numbers, lengths, places], dtype=np.int64), self._device
        )
        table, groups = np.zeros(self._table.shape, dtype=np.int64), np.zeros(self.groups.shape, dtype=np.int64)
        table[1], table[2:, places], groups[slots, members] = 1, (slots, members), places
        self._table.copy_(to_device(table, self._device))
        self.groups.copy_(to_device(groups, self._device))
        self.batch = Batch(*self._table[:, : self._batch_size(max(places, default=-1) + 1)])

    def append(self, token_ids: Tensor) -> None:
        """Add one token to each running row."""
        self.lengths, self.device_lengths = [length + 1 for length in self.lengths], self.device_lengths + 1
        self.batch.token_ids.index_copy_(0, self.places, token_ids)
        self.batch.lengths.index_copy_(0, self.places, self.device_lengths)
