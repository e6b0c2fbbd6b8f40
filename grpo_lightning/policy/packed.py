"""The fast path's training pass: a micro-batch as one row with no padding, in which shared text is computed once.

The row is the prefix tree of every prompt followed by each of its completions. A completion's last token predicts
nothing that is trained, so it is left out.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right
from typing_extensions import override

from grpo_lightning._common.devices import to_device
from grpo_lightning._common.models import causal_lm, vocabulary_size
from grpo_lightning._common.modes import evaluating, replaced_forwards
from grpo_lightning.distributed.weights import ranks_sharing
from grpo_lightning.policy import flash
from grpo_lightning.policy.attention import Layout
from grpo_lightning.policy.head import logprobs_in_chunks
from grpo_lightning.policy.linears import training_linears
from grpo_lightning.policy.norms import fused_norms
from grpo_lightning.policy.partial_attention import Block, BlockAttention, has_cpu_kernel
from grpo_lightning.policy.prefix_tree import PrefixTree
from grpo_lightning.policy.routing import routing_totals
from grpo_lightning.policy.split import SplitModel
from grpo_lightning.policy.types import Group, Summarise, TokenLogprobs

# The CPU kernel computes whole tiles, hidden or not, so smaller blocks waste less on the causal diagonal.
CPU_BLOCK_KEYS = 256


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
    """Each token attends to the tokens before it in its own sequence. A group with no completions is its prompt alone.

    Attributes:
        token_ids: The row, [1, tokens].
        positions: Each token's position in its own sequence, [1, tokens].
        targets: Every token that the model wrote.
        predictors: For each target, the index in the row of the token before it.
    """

    def __init__(self, groups: Sequence[Group], device: torch.device) -> None:
        self.tree = PrefixTree([group.prompt + own[:-1] for group in groups for own in group.completions or [[]]])
        self._device, self._longest = device, max(map(len, self.tree.paths))
        self._masks: dict[tuple[int, int, int | None], Tensor] = {}
        targets: list[int] = []
        predictors: list[int] = []
        paths = iter(self.tree.paths)
        for group in groups:
            for member, completion in enumerate(group.completions or [[]]):
                before = next(paths)[len(group.prompt) - 1 :].tolist()
                for place in group.written_places(member) if completion else ():
                    predictors.append(before[place])
                    targets.append(completion[place])
        self.token_ids, self.positions = to_device([[self.tree.token_ids], [self.tree.positions]], device)
        self.targets, self.predictors = to_device([targets, predictors], device, torch.long)

    def counts(self) -> Tensor:
        """In how many sequences each token of the row is."""
        return to_device(np.bincount(np.concatenate(self.tree.paths)), self._device)

    @override
    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        if flash.can_flash(key, value):
            return self._attend_in_one_launch(query, key, value, scale, window)
        if has_cpu_kernel(query, value) and (window is None or window >= self._longest):
            return BlockAttention.apply(query, key, value, self._blocks, scale)
        return self.attend_by_sequence(query, key, value, scale, window)

    @cached_property
    def _blocks(self) -> list[Block]:
        return [
            Block(slice(start, end), slice(start, min(start + CPU_BLOCK_KEYS, node.stop)))
            for node, end in self.tree.nodes()
            for start in node[::CPU_BLOCK_KEYS]
        ]

    @cached_property
    def _lengths(self) -> tuple[list[int], list[int]]:
        """How many queries and how many keys each branch has."""
        return [len(branch.own) for branch in self.tree.branches], [len(branch.path) for branch in self.tree.branches]

    @cached_property
    def _paths(self) -> Tensor:
        return to_device(np.concatenate([branch.path for branch in self.tree.branches]), self._device)

    @cached_property
    def _sequences(self) -> flash.Sequences:
        starts = (to_device(list(accumulate(own, initial=0)), self._device, torch.int32) for own in self._lengths)
        return flash.Sequences(*starts, *map(max, self._lengths))  # type: ignore[arg-type]

    def _attend_in_one_launch(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        key, value = (tensor[0].transpose(0, 1).index_select(0, self._paths) for tensor in (key, value))
        output = flash.attend_causally(query[0].transpose(0, 1), key, value, self._sequences, scale, window)
        return output.transpose(0, 1)[None]

    def attend_by_sequence(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        keys, values = (tensor.index_select(2, self._paths).split(self._lengths[1], dim=2) for tensor in (key, value))
        branches = zip(query.split(self._lengths[0], dim=2), keys, values, strict=True)
        outputs = [self._attend_causally(*branch, scale, window) for branch in branches]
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
