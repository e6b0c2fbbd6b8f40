"""From logits to log-probs, without ever holding tokens x vocabulary numbers."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from grpo_lightning.distributed.ranks import Ranks
from grpo_lightning.policy.types import Summarise, TokenScores

# Logits held at once. A GPU needs more rows than a CPU to keep its matrix units busy.
CPU_CHUNK_LOGITS = 2**24
GPU_CHUNK_LOGITS = 2**26


def tempered_logprobs(logits: Tensor, temperature: float) -> Tensor:
    """The policy's distribution, for sampler and trainer alike: fp32, tempered, over the whole vocabulary."""
    logits = logits.float()
    return (logits if temperature == 1 else logits / temperature).log_softmax(-1)


def score_in_chunks(
    to_logits: Callable[[Tensor], Tensor],
    states: Tensor,
    targets: Tensor,
    temperature: float,
    vocabulary_size: int,
    summarise: Summarise,
    ranks: Ranks = Ranks(),
) -> TokenScores:
    """Score `targets` [tokens] under `to_logits(states)`, a few rows at a time. Backward recomputes each chunk.

    All `ranks` run equally many chunks, as a head that is sharded over them needs.
    """

    def score(chunk: Tensor, chunk_targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logprobs = tempered_logprobs(to_logits(chunk), temperature)
        chosen, logprobs = logprobs.gather(-1, chunk_targets[:, None])[:, 0], logprobs.detach()
        return chosen, _entropy(logprobs), summarise(logprobs) if summarise else torch.zeros_like(chosen)

    rows = max(1, (CPU_CHUNK_LOGITS if states.is_cpu else GPU_CHUNK_LOGITS) // vocabulary_size)
    tokens, count = len(targets), ranks.maximum(math.ceil(len(targets) / rows))
    if tokens < count:
        repeated = torch.arange(count, device=states.device) % tokens
        states, targets = states[repeated], targets[repeated]
    chunks = list(zip(states.tensor_split(count), targets.tensor_split(count), strict=True))
    # The last chunk is the first that backward needs, so it is cheaper kept than recomputed.
    scores = [checkpoint(score, *chunk, use_reentrant=False) for chunk in chunks[:-1]] + [score(*chunks[-1])]
    return TokenScores(*(torch.cat(parts)[:tokens] for parts in zip(*scores, strict=True)))


def _entropy(logprobs: Tensor) -> Tensor:
    # A forbidden token contributes 0 * -inf.
    return -logprobs.exp().mul_(logprobs).nansum(-1)
