"""The decoder's keys and values: one copy of each prompt's, and each running row's own."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count, cycle
from typing import NamedTuple

import torch
from torch import Tensor
from typing_extensions import override

from grpo_lightning.policy.attention import Layout
from grpo_lightning.policy.packed import PackedRow
from grpo_lightning.policy.partial_attention import HIDDEN, Part, attend_part, combined
from grpo_lightning.policy.types import Group


class Row(NamedTuple):
    """A completion: its number among all, the slot of its prompt, and its place among that prompt's completions."""

    number: int
    slot: int
    member: int


class Shape(NamedTuple):
    rows: int
    own_tokens: int
    prompts: int
    prompt_tokens: int
    largest_group: int


@dataclass(frozen=True)
class _Layer:
    """[prompt slots or rows, heads, tokens, head size]."""

    prompt_keys: Tensor
    prompt_values: Tensor
    own_keys: Tensor
    own_values: Tensor


class Cache(Layout):
    """Attention of one new token per running row, to the row's prompt and to its own earlier tokens.

    Attributes:
        rows: The running rows, in the order of the batch.
        lengths: How many tokens of its own each has. They are on the host, where reading them waits for nothing.
        numbers: The rows' numbers, on the device.
        device_lengths: `lengths`, on the device.
    """

    def __init__(self, shape: Shape, device: torch.device) -> None:
        self._shape, self._device = shape, device
        self._layers: list[_Layer] = []
        self._prompt_lengths = torch.zeros(shape.prompts, dtype=torch.long, device=device)
        self._masks: dict[int | None, tuple[Tensor, Tensor]] = {}
        self._set_rows([], [])

    def store_prompts(self, depth: int, slots: Sequence[int], keys: Sequence[Tensor], values: Sequence[Tensor]) -> None:
        """One layer's, each [heads, tokens, head size]."""
        if depth == len(self._layers):
            # Zeros, because a mask does not hide a NaN.
            sizes = (self._shape.prompts, self._shape.prompt_tokens), (self._shape.rows, self._shape.own_tokens)
            likes = keys[0], values[0]
            self._layers.append(
                _Layer(*(x.new_zeros(size, len(x), tokens, x.shape[2]) for size, tokens in sizes for x in likes))
            )
        layer = self._layers[depth]
        for slot, key, value in zip(slots, keys, values, strict=True):
            layer.prompt_keys[slot, :, : key.shape[1]] = key
            layer.prompt_values[slot, :, : value.shape[1]] = value
            if depth == 0:
                self._prompt_lengths[slot] = key.shape[1]

    def add(self, rows: Sequence[Row]) -> None:
        self._set_rows([*self.rows, *rows], self.lengths + [0] * len(rows))

    def drop(self, finished: Sequence[bool]) -> list[int]:
        """Remove finished rows, and return the old places of the rest. The last rows fill the gaps, so few move."""
        running = finished.count(False)
        gaps = [place for place in range(running) if finished[place]]
        movers = [place for place in range(running, len(finished)) if not finished[place]]
        if gaps:
            targets, sources = torch.tensor([gaps, movers], device=self._device)
            used = max(self.lengths[place] for place in movers)
            for layer in self._layers:
                for own in (layer.own_keys, layer.own_values):
                    own[targets, :, :used] = own[sources, :, :used]
        moves = dict(zip(gaps, movers, strict=True))
        order = [moves.get(place, place) for place in range(running)]
        self._set_rows([self.rows[place] for place in order], [self.lengths[place] for place in order])
        return order

    def _set_rows(self, rows: list[Row], lengths: list[int]) -> None:
        self.rows, self.lengths = rows, lengths
        table = [(*row, length) for row, length in zip(rows, lengths, strict=True)]
        columns = torch.tensor(table, dtype=torch.long, device=self._device).view(-1, 4).T.contiguous()
        self.numbers, self._slots, self._members, self.device_lengths = columns
        self._orders: dict[int, tuple[Tensor, Tensor]] = {}

    def advance(self) -> Tensor:
        """Make room for one more token, and return its position in each row."""
        positions = self._prompt_lengths[self._slots] + self.device_lengths
        self._newest, self.device_lengths = self.device_lengths[:, None, None, None], self.device_lengths + 1
        self.lengths = [length + 1 for length in self.lengths]
        self._longest = max(self.lengths)
        self._masks.clear()
        self._upcoming_layers = cycle(self._layers)
        return positions

    @override
    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        layer = next(self._upcoming_layers)
        rows, key_heads = key.shape[:2]
        layer.own_keys.scatter_(2, self._newest.expand_as(key), key)
        layer.own_values.scatter_(2, self._newest.expand_as(value), value)
        if window not in self._masks:
            self._masks[window] = self._make_masks(window, heads_per_key=query.shape[1] // key_heads)
        prompt_mask, own_mask = self._masks[window]

        # The query heads that share a key head, and the rows that share a prompt, are rows of one matrix product.
        query = query.reshape(rows, key_heads, -1, query.shape[-1])
        shared = attend_part(self._by_prompt(query), layer.prompt_keys, layer.prompt_values, prompt_mask, scale)
        keys, values = layer.own_keys[:rows, :, : self._longest], layer.own_values[:rows, :, : self._longest]
        own = attend_part(query, keys, values, own_mask, scale)
        return combined(Part(*map(self._by_row, shared)), own).reshape(rows, -1, 1, value.shape[-1])

    def _by_prompt(self, by_row: Tensor) -> Tensor:
        """[rows, heads, n, m] to [prompt slots, heads, largest group * n, m]. The first row fills any gaps."""
        _, heads, _, size = by_row.shape
        return by_row.flatten(0, 1).index_select(0, self._order(heads)[0]).view(self._shape.prompts, heads, -1, size)

    def _by_row(self, by_prompt: Tensor) -> Tensor:
        slots, heads, _, *rest = by_prompt.shape
        cells = by_prompt.reshape(slots * heads * self._shape.largest_group, -1)
        return cells.index_select(0, self._order(heads)[1]).view(len(self.rows), heads, -1, *rest)

    def _order(self, heads: int) -> tuple[Tensor, Tensor]:
        """The (row, head) of each (slot, head, member), and the reverse, as flat indices."""
        if heads not in self._orders:
            arange, size = partial(torch.arange, device=self._device), self._shape.largest_group
            cells = ((self._slots[:, None] * heads + arange(heads)) * size + self._members[:, None]).flatten()
            sources = cells.new_zeros(self._shape.prompts * heads * size).scatter_(0, cells, arange(len(cells)))
            self._orders[heads] = sources, cells
        return self._orders[heads]

    def _make_masks(self, window: int | None, heads_per_key: int) -> tuple[Tensor, Tensor]:
        """For the prompts' keys and the rows' own. They hide unused places, and what has left the window."""
        prompt_places = torch.arange(self._shape.prompt_tokens, device=self._device)
        own_places = torch.arange(self._longest, device=self._device)
        prompt_lengths, lengths = self._prompt_lengths[:, None, None, None], self.device_lengths[:, None, None, None]
        prompt_hidden, own_hidden = prompt_places >= prompt_lengths, own_places >= lengths
        if window is not None:
            own_hidden = own_hidden | (own_places < lengths - window)
            ends = prompt_lengths + self._by_prompt(lengths.expand(-1, 1, heads_per_key, 1))
            prompt_hidden = prompt_hidden | (prompt_places < ends - window)
        return prompt_hidden.float() * HIDDEN, own_hidden.float() * HIDDEN


class Prefill(PackedRow):
    """A pass over some prompts, which leaves their keys and values in `slots` of `cache`."""

    def __init__(self, prompts: Sequence[list[int]], slots: Sequence[int], cache: Cache, device: torch.device) -> None:
        super().__init__([Group(prompt, []) for prompt in prompts], device)
        self.lengths = [len(prompt) for prompt in prompts]
        self._slots, self._cache, self._depths = slots, cache, count()

    @override
    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        keys, values = (packed[0].split(self.lengths, dim=1) for packed in (key, value))
        self._cache.store_prompts(next(self._depths), self._slots, keys, values)
        return super().attend(query, key, value, scale, window)
