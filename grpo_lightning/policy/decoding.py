"""The fast path's decoder: one copy of each prompt's keys and values, and no work on finished rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, cycle

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from typing_extensions import override

from grpo_lightning.policy.attention import Layout
from grpo_lightning.policy.packed import PackedRow
from grpo_lightning.policy.split import SplitModel, causal_lm
from grpo_lightning.policy.types import Chooser, Group

# Asking which rows have finished makes the host wait for the device, so a GPU is asked only every few tokens.
GPU_TOKENS_PER_CHECK = 8


def decode_shared(model: nn.Module, prompts: Sequence[list[int]], counts: Sequence[int], chooser: Chooser) -> None:
    """Feed `chooser` the logits of `counts[i]` completions of each `prompts[i]` until all have finished."""
    split, device = SplitModel(model), causal_lm(model).device
    prefill = _Prefill(prompts, device)
    last_tokens = [end - 1 for end in accumulate(prefill.lengths)]
    states = split.states(prefill.token_ids, prefill.positions, prefill)[last_tokens]
    cache = _Cache(prefill, counts, chooser.max_tokens)
    tokens = chooser.choose(split.logits(states)[cache.groups], cache.rows, 0)

    for position in range(1, chooser.max_tokens):
        if device.type == "cpu" or position % GPU_TOKENS_PER_CHECK == 0:
            tokens = tokens[cache.drop(chooser.finished(cache.rows).tolist())]
            if not len(tokens):
                return
        states = split.states(tokens[:, None], cache.advance()[:, None], cache)
        tokens = chooser.choose(split.logits(states), cache.rows, position)


class _Prefill(PackedRow):
    """The pass over the prompts. Keeps each layer's keys and values as [prompts, heads, longest prompt, head size]."""

    def __init__(self, prompts: Sequence[list[int]], device: torch.device) -> None:
        super().__init__([Group(prompt, []) for prompt in prompts], device)
        self.lengths = [len(prompt) for prompt in prompts]
        self.layers: list[tuple[Tensor, Tensor]] = []

    @override
    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        self.layers.append((self._by_prompt(key), self._by_prompt(value)))
        return super().attend(query, key, value, scale, window)

    def _by_prompt(self, packed: Tensor) -> Tensor:
        prompts = list(packed[0].transpose(0, 1).split(self.lengths))
        return pad_sequence(prompts, batch_first=True).transpose(1, 2).contiguous()


@dataclass(frozen=True)
class _Layer:
    """Keys and values, [prompts or rows, heads, tokens, head size]."""

    prompt_keys: Tensor
    prompt_values: Tensor
    own_keys: Tensor
    own_values: Tensor


class _Cache(Layout):
    """Attention of one new token per running row, to the row's prompt and to its own earlier tokens.

    Attributes:
        rows: The numbers of the running rows, in the order of the batch.
        groups: The prompt of each.
    """

    def __init__(self, prefill: _Prefill, counts: Sequence[int], max_tokens: int) -> None:
        device = prefill.token_ids.device
        self.rows = torch.arange(sum(counts), device=device)
        self.groups = torch.tensor([group for group, count in enumerate(counts) for _ in range(count)], device=device)
        self._members = torch.tensor([member for count in counts for member in range(count)], device=device)
        self._largest_group = max(counts)
        self._prompt_lengths = torch.tensor(prefill.lengths, device=device)
        self._length = 0
        self._hidden: dict[int | None, Tensor] = {}

        def allocate(like: Tensor) -> Tensor:
            return like.new_empty(len(self.rows), like.shape[1], max_tokens, like.shape[3])

        self._layers = [_Layer(keys, values, allocate(keys), allocate(values)) for keys, values in prefill.layers]
        self._upcoming_layers = cycle(self._layers)

    def advance(self) -> Tensor:
        """Make room for one more token, and return its position in each row."""
        self._length += 1
        self._hidden.clear()
        return self._prompt_lengths[self.groups] + self._length - 1

    def drop(self, finished: list[bool]) -> Tensor | slice:
        """Remove finished rows, and return the old places of the rest. The last rows fill the gaps, so few move."""
        running = finished.count(False)
        if running == len(finished):
            return slice(None)
        gaps = [place for place in range(running) if finished[place]]
        movers = [place for place in range(running, len(finished)) if not finished[place]]
        order = torch.arange(running, device=self.rows.device)
        if gaps:
            targets, sources = torch.tensor([gaps, movers], device=order.device)
            order[targets] = sources
            for layer in self._layers:
                for own in (layer.own_keys, layer.own_values):
                    own[targets, :, : self._length] = own[sources, :, : self._length]
        self.rows, self.groups, self._members = self.rows[order], self.groups[order], self._members[order]
        return order

    @override
    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        layer = next(self._upcoming_layers)
        rows, key_heads = key.shape[:2]
        layer.own_keys[:rows, :, self._length - 1] = key[:, :, 0]
        layer.own_values[:rows, :, self._length - 1] = value[:, :, 0]
        visible = slice(max(0, self._length - window) if window else 0, self._length)

        # The query heads that share a key head, and the rows that share a prompt, are rows of one matrix product.
        query = query.reshape(rows, key_heads, -1, query.shape[-1])
        prompt_scores = self._by_row(_scores(self._by_prompt(query), layer.prompt_keys))
        prompt_scores.masked_fill_(self._hidden_prompt_tokens(layer, window), -torch.inf)
        own_scores = _scores(query, layer.own_keys[:rows, :, visible])
        weights = torch.cat([prompt_scores, own_scores], dim=-1).mul_(scale).softmax(-1).to(value.dtype)
        prompt_weights, own_weights = weights.split([prompt_scores.shape[-1], own_scores.shape[-1]], dim=-1)

        output = self._by_row(self._by_prompt(prompt_weights) @ layer.prompt_values)
        output += own_weights @ layer.own_values[:rows, :, visible]
        return output.reshape(rows, -1, 1, value.shape[-1])

    def _by_prompt(self, by_row: Tensor) -> Tensor:
        """[rows, key heads, n, m] to [prompts, key heads, largest group * n, m], with zeros for absent rows."""
        _, key_heads, *rest = by_row.shape
        grid = by_row.new_zeros(len(self._prompt_lengths), key_heads, self._largest_group, *rest)
        grid[self.groups, :, self._members] = by_row
        return grid.flatten(2, 3)

    def _by_row(self, by_prompt: Tensor) -> Tensor:
        return by_prompt.unflatten(2, (self._largest_group, -1))[self.groups, :, self._members]

    def _hidden_prompt_tokens(self, layer: _Layer, window: int | None) -> Tensor:
        """For each row, the padding after its prompt and the tokens that have left the window."""
        if window not in self._hidden:
            positions = torch.arange(layer.prompt_keys.shape[2], device=self.rows.device)
            lengths = self._prompt_lengths[self.groups, None, None, None]
            hidden = positions >= lengths
            self._hidden[window] = hidden | (positions < lengths + self._length - window) if window else hidden
        return self._hidden[window]


def _scores(query: Tensor, keys: Tensor) -> Tensor:
    """Dot products in fp32, as fused kernels compute them: they can be too large for 16 bits to resolve."""
    if query.is_cuda and query.dtype in (torch.float16, torch.bfloat16):
        flat = torch.bmm(query.flatten(0, 1), keys.flatten(0, 1).mT, out_dtype=torch.float32)
        return flat.unflatten(0, query.shape[:2])
    return query.float() @ keys.float().mT
