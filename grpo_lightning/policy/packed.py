"""The fast path's training pass: groups packed into one row, each prompt computed once, with no padding.

A group is laid out as [prompt, completion 1, ..., completion G], and every completion's positions continue the
prompt's. A completion's last token predicts nothing that is trained, so it is left out.
"""

from collections.abc import Sequence
from itertools import islice

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right
from typing_extensions import override

from grpo_lightning.distributed.weights import ranks_sharing
from grpo_lightning.modes import evaluating
from grpo_lightning.policy.attention import Layout
from grpo_lightning.policy.head import score_in_chunks
from grpo_lightning.policy.split import SplitModel, causal_lm, vocabulary_size
from grpo_lightning.policy.types import Group, Summarise, TokenScores


def score_packed(
    model: nn.Module, groups: Sequence[Group], temperature: float, summarise: Summarise = None
) -> TokenScores:
    split = SplitModel(model)
    row = PackedRow(groups, causal_lm(model).device)
    states = split.states(row.token_ids, row.positions, row)[row.predictors]

    def to_logits(chunk: Tensor) -> Tensor:
        with evaluating(model):  # Backward calls this again, after the caller has restored the mode.
            return split.logits(chunk)

    return score_in_chunks(
        to_logits, states, row.targets, temperature, vocabulary_size(model), summarise, ranks_sharing(model)
    )


class PackedRow(Layout):
    """Each prompt attends to itself, and each completion to its prompt and itself.

    Attributes:
        token_ids: The row, [1, tokens].
        positions: Each token's position in its own sequence, [1, tokens].
        targets: Every completion token.
        predictors: For each target, the index in the row of the token before it.
    """

    def __init__(self, groups: Sequence[Group], device: torch.device) -> None:
        token_ids: list[int] = []
        positions: list[int] = []
        targets: list[int] = []
        predictors: list[int] = []
        self._segment_lengths: list[int] = []
        self._completion_counts = [len(group.completions) for group in groups]
        self._masks: dict[tuple[int, int, int | None], Tensor] = {}

        def append(segment: list[int], first_position: int) -> range:
            self._segment_lengths.append(len(segment))
            token_ids.extend(segment)
            positions.extend(range(first_position, first_position + len(segment)))
            return range(len(token_ids) - len(segment), len(token_ids))

        for group in groups:
            prompt_end = append(group.prompt, 0)[-1]
            for completion in group.completions:
                predictors += [prompt_end, *append(completion[:-1], len(group.prompt))]
                targets += completion

        self.token_ids, self.positions, self.targets, self.predictors = (
            torch.tensor(values, dtype=torch.long, device=device)
            for values in ([token_ids], [positions], targets, predictors)
        )

    @override
    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        segments = zip(*(tensor.split(self._segment_lengths, dim=2) for tensor in (query, key, value)), strict=True)
        outputs = []
        for count in self._completion_counts:
            prompt_query, prompt_key, prompt_value = next(segments)
            outputs.append(self._attend_causally(prompt_query, prompt_key, prompt_value, scale, window))
            for own_query, own_key, own_value in islice(segments, count):
                if own_query.shape[2]:
                    keys, values = torch.cat([prompt_key, own_key], 2), torch.cat([prompt_value, own_value], 2)
                    outputs.append(self._attend_causally(own_query, keys, values, scale, window))
        # Joined token by token, which is the order in memory that the model wants back.
        return torch.cat([output.transpose(1, 2) for output in outputs], dim=1).transpose(1, 2)

    def _attend_causally(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        """Attention of the last tokens of a sequence to all of it."""
        queries, keys = query.shape[2], key.shape[2]
        window = window if window is not None and window < keys else None
        if query.is_cuda and (window is not None or not _can_flash(query)):
            # Flash attention takes no mask, and the other fused CUDA kernel needs a key head per query head.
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


def _can_flash(query: Tensor) -> bool:
    is_recent = torch.cuda.get_device_capability(query.device) >= (8, 0)
    return query.dtype != torch.float32 and is_recent and torch.backends.cuda.is_flash_attention_available()
