"""The fast path's training pass: groups packed into one row, each prompt computed once, with no padding.

A group is laid out as [prompt, completion 1, ..., completion G], and every completion's positions continue the
prompt's. A completion's last token predicts nothing that is trained, so it is left out.
"""

import inspect
from collections.abc import Sequence
from functools import cached_property, partial
from itertools import accumulate, chain, islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.varlen import varlen_attn
from typing_extensions import override

from grpo_lightning._common.models import causal_lm, vocabulary_size
from grpo_lightning._common.modes import evaluating, replaced_forwards, without_cudnn_attention
from grpo_lightning.distributed.weights import ranks_sharing
from grpo_lightning.policy.attention import Layout
from grpo_lightning.policy.head import logprobs_in_chunks
from grpo_lightning.policy.linears import training_linears
from grpo_lightning.policy.norms import fused_norms
from grpo_lightning.policy.partial_attention import Block, BlockAttention, has_cpu_kernel
from grpo_lightning.policy.routing import routing_totals
from grpo_lightning.policy.split import SplitModel
from grpo_lightning.policy.types import Group, Summarise, TokenLogprobs

# The CPU kernel computes whole tiles, hidden or not, so smaller blocks waste less on the causal diagonal.
CPU_BLOCK_KEYS = 256
LARGEST_FLASH_HEAD = 256
# Flash attention has always taken fewer key heads than query heads. From torch 2.12 on, that has to be asked for.
SHARED_KEY_HEADS = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


def packed_logprobs(
    model: nn.Module, groups: Sequence[Group], temperature: float, summarise: Summarise = None, routing: bool = False
) -> TokenLogprobs:
    split, linears = SplitModel(model), training_linears(model)
    row = PackedRow(groups, causal_lm(model).device)
    with replaced_forwards(linears | fused_norms(model)):
        output = split.run_trunk(row.token_ids, row.positions, row, **{"output_router_logits": True} if routing else {})
    states = output.last_hidden_state[0, row.predictors]

    def to_logits(chunk: Tensor) -> Tensor:
        # Backward calls this again, after the caller has restored the mode.
        with evaluating(model), replaced_forwards(linears):
            return split.logits(chunk)

    result = logprobs_in_chunks(
        to_logits, states, row.targets, temperature, vocabulary_size(model), summarise, ranks_sharing(model)
    )
    totals = routing_totals(model, output.router_logits, row.counts()) if routing else None
    return TokenLogprobs(*result, states if torch.is_grad_enabled() else None, totals)


class PackedRow(Layout):
    """Each prompt attends to itself, and each completion to its prompt and itself.

    Attributes:
        token_ids: The row, [1, tokens].
        positions: Each token's position in its own sequence, [1, tokens].
        targets: Every token that the model wrote.
        predictors: For each target, the index in the row of the token before it.
    """

    def __init__(self, groups: Sequence[Group], device: torch.device) -> None:
        token_ids: list[int] = []
        positions: list[int] = []
        targets: list[int] = []
        predictors: list[int] = []
        self._masks: dict[tuple[int, int, int | None], Tensor] = {}
        self._spans: list[tuple[range, list[range]]] = []

        def append(segment: list[int], first_position: int) -> range:
            token_ids.extend(segment)
            positions.extend(range(first_position, first_position + len(segment)))
            return range(len(token_ids) - len(segment), len(token_ids))

        for group in groups:
            prompt = append(group.prompt, 0)
            owns = [append(completion[:-1], len(prompt)) for completion in group.completions]
            for member, own in enumerate(owns):
                places = group.written_places(member)
                predictors += [own[place - 1] if place else prompt[-1] for place in places]
                targets += [group.completions[member][place] for place in places]
            self._spans.append((prompt, [own for own in owns if own]))

        self.token_ids, self.positions, self.targets, self.predictors = (
            torch.tensor(values, dtype=torch.long, device=device)
            for values in ([token_ids], [positions], targets, predictors)
        )

    def counts(self) -> Tensor:
        """In how many sequences each token of the row is."""
        counts = torch.ones_like(self.token_ids[0])
        for prompt, owns in self._spans:
            counts[prompt.start : prompt.stop] = len(owns)
        return counts

    @override
    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        if query.is_cuda and _can_flash(query, value):
            return self._attend_in_one_launch(query, key, value, scale, window)
        if has_cpu_kernel(query, value) and (window is None or window >= self._longest):
            return BlockAttention.apply(query, key, value, self._blocks, scale)
        return self.attend_by_sequence(query, key, value, scale, window)

    @cached_property
    def _longest(self) -> int:
        return max(len(prompt) + max(map(len, owns), default=0) for prompt, owns in self._spans)

    @cached_property
    def _blocks(self) -> list[Block]:
        blocks = []
        for prompt, owns in self._spans:
            end = (owns[-1] if owns else prompt).stop
            for start in prompt[::CPU_BLOCK_KEYS]:
                blocks.append(Block(slice(start, end), slice(start, min(start + CPU_BLOCK_KEYS, prompt.stop))))
            blocks += [Block(slice(own.start, own.stop), slice(own.start, own.stop)) for own in owns]
        return blocks

    @cached_property
    def _sequences(self) -> tuple[Tensor, Tensor, Tensor]:
        """The index in the row of every sequence's keys, and where each sequence's queries and keys begin."""
        queries = [span for prompt, owns in self._spans for span in (prompt, *owns)]
        keys = [[*prompt, *own] for prompt, owns in self._spans for own in ((), *owns)]
        query_starts, key_starts = (list(accumulate(map(len, spans), initial=0)) for spans in (queries, keys))
        as_tensor = partial(torch.tensor, dtype=torch.int32, device=self.token_ids.device)
        return as_tensor(list(chain(*keys))), as_tensor(query_starts), as_tensor(key_starts)

    @without_cudnn_attention()
    def _attend_in_one_launch(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        """Flash attention over sequences of unequal length. It takes a sequence's queries to be its last tokens."""
        index, query_starts, key_starts = self._sequences
        key, value = (tensor[0].transpose(0, 1).index_select(0, index) for tensor in (key, value))
        visible = (-1 if window is None else window - 1, 0)
        options: dict[str, Any] = {"scale": scale, "window_size": visible} | SHARED_KEY_HEADS
        output: Any = varlen_attn(
            query[0].transpose(0, 1), key, value, query_starts, key_starts, self._longest, self._longest, **options
        )
        return output.transpose(0, 1)[None]

    def attend_by_sequence(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        lengths = [len(span) for prompt, owns in self._spans for span in (prompt, *owns)]
        segments = zip(*(tensor.split(lengths, dim=2) for tensor in (query, key, value)), strict=True)
        outputs = []
        for _, owns in self._spans:
            prompt_query, prompt_key, prompt_value = next(segments)
            outputs.append(self._attend_causally(prompt_query, prompt_key, prompt_value, scale, window))
            for own_query, own_key, own_value in islice(segments, len(owns)):
                keys, values = torch.cat([prompt_key, own_key], 2), torch.cat([prompt_value, own_value], 2)
                outputs.append(self._attend_causally(own_query, keys, values, scale, window))
        # Joined token by token, which is the order in memory that the model wants back.
        return torch.cat([output.transpose(1, 2) for output in outputs], dim=1).transpose(1, 2)

    def _attend_causally(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        """Attention of the last tokens of a sequence to all of it."""
        queries, keys = query.shape[2], key.shape[2]
        window = window if window is not None and window < keys else None
        if query.is_cuda:
            # The fused kernel that takes fp32 and old GPUs needs a key head per query head.
            key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))

        mask: Tensor | None
        if window is None and queries == keys:
            mask = None
        elif window is None and query.is_cuda:
            mask = causal_lower_right(queries, keys)
        else:
            mask = self._mask(query, keys, window)
        return F.scaled_dot_product_attention(
            query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=query.shape[1] != key.shape[1]
        )

    def _mask(self, query: Tensor, keys: int, window: int | None) -> Tensor:
        """An additive mask, made once so that all layers keep the same one for backward."""
        queries = query.shape[2]
        if (queries, keys, window) not in self._masks:
            positions = torch.arange(keys, device=query.device)
            distance = positions[-queries:, None] - positions
            hidden = (distance < 0) | (distance >= (window or keys))
            self._masks[queries, keys, window] = query.new_zeros(queries, keys).masked_fill_(hidden, -torch.inf)
        return self._masks[queries, keys, window]


def _can_flash(query: Tensor, value: Tensor) -> bool:
    size = query.shape[-1]
    fits = query.element_size() == 2 and size == value.shape[-1] and size % 8 == 0 and size <= LARGEST_FLASH_HEAD
    is_recent = torch.cuda.get_device_capability(query.device) >= (8, 0)
    is_on = torch.backends.cuda.is_flash_attention_available() and torch.backends.cuda.flash_sdp_enabled()
    return fits and is_recent and is_on
