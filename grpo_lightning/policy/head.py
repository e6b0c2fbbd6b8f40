"""Computes log-probs from logits in chunks, so that no tensor of tokens x vocabulary is ever held."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from grpo_lightning.distributed.ranks import Ranks
from grpo_lightning.policy.types import Summarise

# Logits held at once. A GPU needs more rows than a CPU to keep its matrix units busy.
CPU_CHUNK_LOGITS = 2**24
GPU_CHUNK_LOGITS = 2**26
# This many logits stay in a CPU's cache from one operation to the next.
CPU_BLOCK_LOGITS = 2**19


def tempered_logprobs(logits: Tensor, temperature: float) -> Tensor:
    """Log-probs in fp32 at `temperature`, over the whole vocabulary. The sampler and the trainer both use this."""
    logits = logits.float()
    return (logits if temperature == 1 else logits / temperature).log_softmax(-1)


def logprobs_in_chunks(
    to_logits: Callable[[Tensor], Tensor],
    states: Tensor,
    targets: Tensor,
    temperature: float,
    vocabulary_size: int,
    summarise: Summarise,
    ranks: Ranks = Ranks(),
) -> tuple[Tensor, Tensor, Tensor]:
    """The log-prob, entropy and summary for each of `targets` [tokens], from `to_logits(states)` in chunks.

    The backward pass recomputes each chunk. All `ranks` run the same number of chunks, which a sharded head requires.
    """

    def compute(chunk: Tensor, chunk_targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return _Logprobs.apply(to_logits(chunk), chunk_targets, temperature, summarise)

    rows = max(1, (CPU_CHUNK_LOGITS if states.is_cpu else GPU_CHUNK_LOGITS) // vocabulary_size)
    tokens, count = len(targets), ranks.maximum(math.ceil(len(targets) / rows))
    if tokens < count:
        repeated = torch.arange(count, device=states.device) % tokens
        states, targets = states[repeated], targets[repeated]
    chunks = list(zip(states.tensor_split(count), targets.tensor_split(count), strict=True))
    # The backward pass needs the last chunk first, so keeping that chunk is cheaper than recomputing it.
    results = [checkpoint(compute, *chunk, use_reentrant=False) for chunk in chunks[:-1]] + [compute(*chunks[-1])]
    logprobs, entropy, summary = (torch.cat(parts)[:tokens] for parts in zip(*results, strict=True))
    return logprobs, entropy, summary


class _Logprobs(torch.autograd.Function):
    """One chunk of `logprobs_in_chunks`. Plain autograd would make five more tensors as large as the logits."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, temperature: float, summarise: Summarise) -> Any:
        results = logits.new_zeros(3, len(logits), dtype=torch.float32)
        for rows in _blocks(logits):
            logprobs = tempered_logprobs(logits[rows], temperature)
            results[0, rows], results[1, rows] = logprobs.gather(1, targets[rows, None])[:, 0], _entropy(logprobs)
            if summarise:
                results[2, rows] = summarise(logprobs)
        chosen, entropy, summary = map(torch.clone, results)
        ctx.save_for_backward(logits, targets)
        ctx.mark_non_differentiable(summary)
        ctx.set_materialize_grads(False)
        ctx.temperature = temperature
        return chosen, entropy, summary

    @staticmethod
    def backward(ctx: Any, of_chosen: Tensor | None, of_entropy: Tensor | None, _: None) -> Any:
        logits, targets = ctx.saved_tensors
        of_chosen = logits.new_zeros(len(logits), dtype=torch.float32) if of_chosen is None else of_chosen
        scale, result = of_chosen[:, None] / ctx.temperature, torch.empty_like(logits)
        for rows in _blocks(logits):
            logprobs, factor = tempered_logprobs(logits[rows], ctx.temperature), -scale[rows]
            if of_entropy is not None:
                centred = (logprobs + _entropy(logprobs)[:, None]).nan_to_num_(neginf=0.0)
                factor = factor - centred.mul_(of_entropy[rows, None] / ctx.temperature)
            result[rows] = logprobs.exp_().mul_(factor).scatter_add_(1, targets[rows, None], scale[rows])
        return result, None, None, None


def _blocks(logits: Tensor) -> list[slice]:
    size = max(1, (CPU_BLOCK_LOGITS if logits.is_cpu else GPU_CHUNK_LOGITS) // logits.shape[1])
    return [slice(start, start + size) for start in range(0, len(logits), size)]


def _entropy(logprobs: Tensor) -> Tensor:
    # `nansum`, because a token with probability 0 contributes 0 * -inf, which is NaN.
    return -logprobs.exp().mul_(logprobs).nansum(-1)
