"""Attention over a prefix tree, with gradients. Tensors are [1, heads, the row's tokens, head size]."""

from functools import cached_property
from itertools import accumulate

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right

from grpo_lightning._common.devices import to_device
from grpo_lightning.policy import flash
from grpo_lightning.policy.attention import Attention
from grpo_lightning.policy.partial_attention import Block, BlockAttention, has_cpu_kernel
from grpo_lightning.policy.prefix_tree import PrefixTree

# The CPU kernel computes whole tiles even where they are masked, so smaller blocks waste less on the causal diagonal.
CPU_BLOCK_KEYS = 256
# The fused kernels want a head's size to be a multiple of this.
HEAD_MULTIPLE = 8


class TreeAttention:
    """Each token attends to the earlier tokens of its own sequence. Negative ids in `tree` mark image tokens.

    If only some tokens have a query, `is_new` marks them. They must be the last tokens of their branch.
    """

    def __init__(self, tree: PrefixTree, device: torch.device, is_new: np.ndarray | None = None) -> None:
        self._tree, self._device, self._longest, self._is_new = tree, device, max(map(len, tree.paths)), is_new
        self._masks: dict[tuple[int, int, int | None, int | None, bool], Tensor] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, how: Attention) -> Tensor:
        if how.looks_ahead:
            return self.by_sequence(query, key, value, how)
        if flash.can_flash(key, value):
            return self.in_one_launch(query, key, value, how)
        is_plain = self._is_new is None and how.sinks is None and (how.window or self._longest) >= self._longest
        if is_plain and has_cpu_kernel(query, value):
            return BlockAttention.apply(query, key, value, self._blocks, how.scale)
        return self.by_sequence(query, key, value, how)

    def in_one_launch(self, query: Tensor, key: Tensor, value: Tensor, how: Attention) -> Tensor:
        key, value = (tensor[0].transpose(0, 1).index_select(0, self._paths) for tensor in (key, value))
        return flash.attend_causally(query[0].transpose(0, 1), key, value, self._sequences, how).transpose(0, 1)[None]

    def by_sequence(self, query: Tensor, key: Tensor, value: Tensor, how: Attention) -> Tensor:
        keys, values = (tensor.index_select(2, self._paths).split(self._lengths[1], dim=2) for tensor in (key, value))
        branches = enumerate(zip(query.split(self._lengths[0], dim=2), keys, values, strict=True))
        outputs = [self._attend_in_branch(number, *tensors, how) for number, tensors in branches]
        # Concatenate in [tokens, heads] order, the memory layout that the model expects.
        return torch.cat([output.transpose(1, 2) for output in outputs], dim=1).transpose(1, 2)

    @cached_property
    def _blocks(self) -> list[Block]:
        return [
            Block(slice(start, end), slice(start, min(start + CPU_BLOCK_KEYS, node.stop)))
            for node, end in self._tree.nodes()
            for start in node[::CPU_BLOCK_KEYS]
        ]

    @cached_property
    def _lengths(self) -> tuple[list[int], list[int]]:
        """How many queries and how many keys each branch has."""
        branches, is_new = self._tree.branches, self._is_new
        queries = [len(one.own) if is_new is None else int(is_new[one.own].sum()) for one in branches]
        return queries, [len(one.path) for one in branches]

    @cached_property
    def _paths(self) -> Tensor:
        return to_device(np.concatenate([branch.path for branch in self._tree.branches]), self._device)

    @cached_property
    def _sequences(self) -> flash.Sequences:
        starts = (to_device(list(accumulate(own, initial=0)), self._device, torch.int32) for own in self._lengths)
        return flash.Sequences(*starts, *map(max, self._lengths))  # type: ignore[arg-type]

    @cached_property
    def _images(self) -> np.ndarray:
        """For each token, the number of its image, or 0 for a text token."""
        is_image = np.array(self._tree.token_ids) < 0
        return np.cumsum(is_image & ~np.r_[False, is_image[:-1]]) * is_image

    def _attend_in_branch(self, number: int, query: Tensor, key: Tensor, value: Tensor, how: Attention) -> Tensor:
        """Attention of the last tokens of a sequence to all of it."""
        queries, keys, size, has_sinks = query.shape[2], key.shape[2], value.shape[3], how.sinks is not None
        window = how.window if how.window is not None and how.window < keys else None
        own = self._tree.branches[number].own
        with_image = number if how.looks_ahead and self._images[own.start : own.stop].any() else None
        if how.sinks is not None:
            query, key, value = _with_sinks(query, key, value, how.sinks / how.scale)
        if query.is_cuda:
            # The fused kernel for fp32 and for old GPUs needs one key head per query head.
            key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))

        mask: Tensor | None
        is_causal = window is None and with_image is None and not has_sinks
        if is_causal and queries == keys:
            mask = None
        elif is_causal and query.is_cuda:
            mask = causal_lower_right(queries, keys)
        else:
            mask = self._mask(query, keys, window, with_image, has_sinks)
        shares_keys = query.shape[1] != key.shape[1]
        return F.scaled_dot_product_attention(
            query, key, value, mask, is_causal=mask is None, scale=how.scale, enable_gqa=shares_keys
        )[..., :size]

    def _mask(self, query: Tensor, keys: int, window: int | None, with_image: int | None, has_sinks: bool) -> Tensor:
        """An additive mask. It is cached, so that all layers save the same tensor for the backward pass.

        `with_image` is the index of the branch, if the branch has an image with two-way attention.
        """
        queries = query.shape[2]
        if (kind := (queries, keys, window, with_image, has_sinks)) not in self._masks:
            positions = torch.arange(keys, device=query.device)
            distance = positions[-queries:, None] - positions
            is_ahead = distance < 0
            if with_image is not None:
                images = to_device(self._images[self._tree.branches[with_image].path], query.device)
                is_ahead &= (images[-queries:, None] != images) | (images == 0)
            mask = query.new_zeros(queries, keys).masked_fill_(is_ahead | (distance >= (window or keys)), -torch.inf)
            self._masks[kind] = F.pad(mask, (0, 1)) if has_sinks else mask
        return self._masks[kind]


def _with_sinks(query: Tensor, key: Tensor, value: Tensor, products: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Add a sink: one more key, whose value is 0 and whose product with each query of head h is `products[h]`."""
    size, column = query.shape[3], products.to(query.dtype).view(1, -1, 1, 1).expand(*query.shape[:3], 1)
    key, value = (F.pad(tensor, (0, HEAD_MULTIPLE, 0, 1)) for tensor in (key, value))
    key[:, :, -1, size] = 1
    return F.pad(torch.cat([query, column], dim=3), (0, HEAD_MULTIPLE - 1)), key, value
