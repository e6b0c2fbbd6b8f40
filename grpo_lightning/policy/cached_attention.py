"""The prefill pass, which fills the decoder's cache, and the decoding step, which reads it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from grpo_lightning._common.devices import to_device
from grpo_lightning.policy.attention import Attention, Layout
from grpo_lightning.policy.cache import Cache, Store
from grpo_lightning.policy.flash import MOST_SEQUENCES, Sequences, attend_to_first, can_flash
from grpo_lightning.policy.packed import PackedRow
from grpo_lightning.policy.partial_attention import HIDDEN, Part, attend_part, combined
from grpo_lightning.policy.recurrent import Mixer, State
from grpo_lightning.policy.split import SplitModel
from grpo_lightning.policy.tower import Seen
from grpo_lightning.policy.tree_attention import TreeAttention
from grpo_lightning.policy.types import Group


class Known(NamedTuple):
    """Keys, values and states that an earlier pass computed for the prompts' first tokens.

    Attributes:
        places: For each prompt, the indices in `layers` of its known tokens. Later prompts may be left out.
        layers: Each attention layer's keys and values, as [tokens, heads, head size].
        states: Each prompt's recurrent states after its known tokens. Either every prompt has states, or none has.
    """

    places: Sequence[np.ndarray]
    layers: Sequence[Sequence[Tensor]]
    states: Sequence[Sequence[State]] = ()


class Prefill(PackedRow):
    """A forward pass over some prompts, which stores their keys, values and states in the cache.

    Args:
        prompts: The prompts, sorted.
        slots: The cache slot for each prompt.
        cache: The cache to fill.
        known: The prefixes that need not be computed again.

    Attributes:
        ends: For each prompt, the index of its last token in `token_ids`.
    """

    def __init__(self, prompts: Sequence[Group], slots: Sequence[int], cache: Cache, known: Known) -> None:
        device, lengths = cache.groups.device, [len(one.prompt) for one in prompts]
        super().__init__([replace(one, completions=[]) for one in prompts], device)
        self._cache, self._depths, self._known = cache, count(), known
        ends, sources = [path[-1] for path in self.tree.paths], np.full(len(self.tree.token_ids), -1)
        for path, places in zip(self.tree.paths, known.places, strict=False):
            sources[path[: len(places)]] = places
        sources[ends] = -1
        is_new = sources < 0
        numbers = np.cumsum(is_new) - 1
        self.ends, self._new = to_device(numbers[ends], device), None
        if not is_new.all():
            self._new, self._old = to_device(np.flatnonzero(is_new), device), to_device(sources.clip(min=0), device)
            self.token_ids, self.positions = self.token_ids[:, self._new], self.positions[:, self._new]
            self.attention = TreeAttention(self.tree, device, is_new)
            self._paths = [numbers[path[is_new[path]]] for path in self.tree.paths]
            self._prompt_lengths = list(map(len, self._paths))
            self._images = {place: image for place, image in self._images.items() if is_new[place]}
        copies = (
            np.repeat(slots, lengths),
            np.concatenate(list(map(np.arange, lengths))),
            np.concatenate(self.tree.paths),
        )
        self._slots, self._positions, self._sources = to_device(np.stack(copies), device)
        self._own_slots, own_lengths = to_device([slots, lengths], device)
        cache.prompt_lengths.index_copy_(0, self._own_slots, own_lengths)
        self._state_depths = count()

    @override
    def run(self, split: SplitModel, seen: Seen | None, **options: Any) -> Any:
        output = super().run(split, seen, **options)
        self._cache.next_positions.index_copy_(0, self._own_slots, to_device(self.next_positions, self.ends.device))
        return output

    @override
    def image_positions(self, seen: Seen) -> Tensor | None:
        positions = super().image_positions(seen)
        return positions if positions is None or self._new is None else positions[..., self._new]

    @override
    def mix(self, mixer: Mixer, inputs: Tensor) -> Tensor:
        segments, depth = self.segments(mixer), next(self._state_depths)
        known = [states[depth] for states in self._known.states]
        before = {name: torch.stack([one[name] for one in known]) for name in (known[0] if known else ())}
        outputs, state = segments.run(mixer, inputs, before)
        numbers = to_device(segments.prompt_numbers, inputs.device)
        for name, store in self._cache.prompt_state(depth, state).items():
            store.index_copy_(0, self._own_slots, state[name].index_select(0, numbers))
        return outputs

    @override
    def attend(self, query: Tensor, key: Tensor, value: Tensor, how: Attention) -> Tensor:
        stores = self._cache.layer(depth := next(self._depths), key, value)
        self._cache.needs_reach |= not _takes_flash(self._cache, key, value, how.window)
        if self._new is not None:
            key, value = (
                old.index_select(0, self._old).index_copy_(0, self._new, new[0].transpose(0, 1)).transpose(0, 1)[None]
                for old, new in zip(self._known.layers[depth], (key, value), strict=True)
            )
        for store, new in zip(stores, (key, value), strict=True):
            store.prompts[self._slots, :, self._positions] = new[0].transpose(0, 1).index_select(0, self._sources)
        return super().attend(query, key, value, how)


class NextToken(Layout):
    """One decoding step: the newest token of each row attends to the row's prompt and to its generated tokens.

    The query heads that share a key head, and the rows that share a prompt, go into one matrix product, so each key is
    read once. For the sake of CUDA graphs, nothing here reads a value on the host, and repeating a step changes only
    recurrent states.

    Args:
        cache: The cache to read and update.
        reach: How many generated tokens to read of each row. It is at least the length of the longest row.

    Attributes:
        positions: The position of each row's newest token.
    """

    def __init__(self, cache: Cache, reach: int) -> None:
        self._cache, self._batch, self._reach, self._layers = cache, cache.batch, reach, iter(cache.layers)
        self._arange = partial(torch.arange, device=cache.groups.device)
        newest = self._batch.lengths - 1
        self.positions, self._newest = cache.next_positions[self._batch.slots] + newest, newest.view(-1, 1, 1, 1)
        self._states = iter(cache.states)
        # Computed once, and shared by all layers with the same heads and window.
        self._orders: dict[int, tuple[Tensor, Tensor]] = {}
        self._sequences: dict[tuple[int, int], tuple[Tensor, Sequences, Tensor]] = {}
        self._masks: dict[tuple[int | None, int], tuple[Tensor, Tensor]] = {}

    @override
    def mix(self, mixer: Mixer, inputs: Tensor) -> Tensor:
        before = {name: store[: len(inputs)] for name, store in next(self._states)[1].items()}
        outputs, after = mixer.run(inputs, before)
        for name, tensor in after.items():
            if tensor is not before[name]:
                before[name].copy_(tensor)
        return outputs

    @override
    def attend(self, query: Tensor, key: Tensor, value: Tensor, how: Attention) -> Tensor:
        (keys, values), (rows, heads) = next(self._layers), key.shape[:2]
        for store, new in ((keys, key), (values, value)):
            store.own.scatter_(2, self._newest.expand_as(new), new)
        query = query.reshape(rows, heads, -1, query.shape[-1])
        if _takes_flash(self._cache, key, value, how.window):
            shared, own = self._in_one_launch(query, keys, values, how.scale)
        else:
            shared, own = self._under_masks(query, keys, values, how.scale, how.window)
        cells, sharers = self._order(heads)[1], query.shape[2]
        output = shared.output.reshape(-1, *own.output.shape[2:]).index_select(0, cells).view_as(own.output)
        log_mass = shared.log_mass.reshape(-1, sharers).index_select(0, cells).view_as(own.log_mass)
        output = combined(Part(output, log_mass), own)
        if how.sinks is not None:
            output *= (log_mass.logaddexp(own.log_mass) - how.sinks.view(heads, sharers)).sigmoid()[..., None]
        return output.reshape(rows, -1, 1, value.shape[-1])

    def _in_one_launch(self, query: Tensor, keys: Store, values: Store, scale: float) -> tuple[Part, Part]:
        """One flash attention call, in which each head of each prompt and of each row is a one-headed sequence."""
        rows, heads, sharers, size = query.shape
        if (heads, sharers) not in self._sequences:
            self._sequences[heads, sharers] = self._make_sequences(heads, sharers)
        sources, sequences, lengths = self._sequences[heads, sharers]
        queries = query.flatten(0, 1).index_select(0, sources).view(-1, 1, size)
        output, log_mass = attend_to_first(queries, keys.flat, values.flat, sequences, lengths, scale)
        at = len(queries) - rows * heads * sharers
        return Part(output[:at], log_mass[0, :at]), Part(
            output[at:].view_as(query), log_mass[0, at:].view(query.shape[:3])
        )

    def _make_sequences(self, heads: int, sharers: int) -> tuple[Tensor, Sequences, Tensor]:
        """The (row, head) of each query, and the sequences with their lengths. The prompts come first."""
        shape, prompts, rows = self._cache.shape, self._cache.shape.prompts * heads, len(self._newest) * heads

        def starts(per_prompt: int, per_row: int) -> Tensor:
            middle, arange = prompts * per_prompt, partial(self._arange, dtype=torch.int32)
            return torch.cat([arange(0, middle, per_prompt), arange(middle, middle + rows * per_row + 1, per_row)])

        most = shape.largest_group * sharers, max(shape.prompt_tokens, shape.own_tokens)
        sequences = Sequences(starts(most[0], sharers), starts(shape.prompt_tokens, shape.own_tokens), *most)
        lengths = torch.cat([self._cache.prompt_lengths, self._batch.lengths])[:, None].expand(-1, heads)
        sources = torch.cat([self._order(heads)[0], self._arange(rows)])
        return sources, sequences, lengths.to(torch.int32, memory_format=torch.contiguous_format).flatten()

    def _under_masks(
        self, query: Tensor, keys: Store, values: Store, scale: float, window: int | None
    ) -> tuple[Part, Part]:
        rows, heads, sharers, size = query.shape
        if (window, sharers) not in self._masks:
            self._masks[window, sharers] = self._make_masks(window, sharers)
        prompt_mask, own_mask = self._masks[window, sharers]
        by_prompt = query.flatten(0, 1).index_select(0, self._order(heads)[0]).view(len(keys.prompts), heads, -1, size)
        own_keys, own_values = (store.own[:rows, :, : self._reach] for store in (keys, values))
        shared = attend_part(by_prompt, keys.prompts, values.prompts, prompt_mask, scale)
        return shared, attend_part(query, own_keys, own_values, own_mask, scale)

    def _make_masks(self, window: int | None, sharers: int) -> tuple[Tensor, Tensor]:
        """Masks for the prompts' keys and the generated keys. They hide unused keys, and keys outside the window."""
        in_prompt, in_own = self._arange(self._cache.shape.prompt_tokens), self._arange(self._reach)
        prompt_lengths, lengths = (
            one[:, None, None, None] for one in (self._cache.prompt_lengths, self._batch.lengths)
        )
        prompt_hidden, own_hidden = in_prompt >= prompt_lengths, in_own >= lengths
        if window is not None:
            own_hidden = own_hidden | (in_own < lengths - window)
            ends = (
                prompt_lengths + self._batch.lengths[self._cache.groups].repeat_interleave(sharers, 1)[:, None, :, None]
            )
            prompt_hidden = prompt_hidden | (in_prompt < ends - window)
        return prompt_hidden.float() * HIDDEN, own_hidden.float() * HIDDEN

    def _order(self, heads: int) -> tuple[Tensor, Tensor]:
        """The (row, head) of each (slot, head, member), and the reverse, as flat indices."""
        if heads not in self._orders:
            each, batch = self._arange(heads), self._batch
            sources = each[:, None].add(self._cache.groups[:, None], alpha=heads)
            slot_heads = each.add(batch.slots[:, None], alpha=heads)
            cells = batch.members[:, None].add(slot_heads, alpha=self._cache.shape.largest_group)
            self._orders[heads] = sources.flatten(), cells.flatten()
        return self._orders[heads]


def _takes_flash(cache: Cache, key: Tensor, value: Tensor, window: int | None) -> bool:
    """Whether flash attention can decode this layer, which saves reading the padding after each row.

    A sliding window rules it out, because the rows of one prompt then see different parts of that prompt.
    """
    shape = cache.shape
    sees_all = window is None or window >= shape.prompt_tokens + shape.own_tokens
    return can_flash(key, value) and sees_all and (shape.prompts + shape.rows) * key.shape[1] <= MOST_SEQUENCES
