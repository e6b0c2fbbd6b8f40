"""Samples tokens, with a separate random stream for each completion."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from grpo_lightning._common.devices import to_device
from grpo_lightning.engines.ending import Ending
from grpo_lightning.engines.protocol import Completion, Request
from grpo_lightning.engines.sampling import Sampling
from grpo_lightning.policy.head import tempered_logprobs

# Sampling takes two searches: first for a block of this many tokens, and then for the token within that block.
BLOCK = 256
NO_TOKEN = -1


class Sampler:
    """A `Chooser` that samples. A row's tokens depend only on its seed and logits, never on the rest of the batch."""

    def __init__(self, requests: Sequence[Request], sampling: Sampling, ending: Ending, device: torch.device) -> None:
        self.max_tokens = sampling.max_completion_length
        self._sampling, self._ending = sampling, ending
        self._requests = [request for request in requests for _ in request.seeds]
        seeds = [seed for request in requests for seed in request.seeds]
        self._stop_ids = to_device(sorted(ending.stop_ids), device, torch.long)
        self._limits = to_device([request.max_tokens(sampling) for request in self._requests], device)
        self._lengths_read = [0] * len(seeds)
        self._have_strings: set[int] = set()
        # The random numbers are in (0, 1]. A 0 could select a token that has no probability.
        shares = 1 - np.stack([np.random.default_rng(seed).random(self.max_tokens) for seed in seeds])
        # A running sum in fp32 cannot resolve the rare tokens of a large vocabulary. Apple's GPUs have no fp64.
        self._shares = to_device(shares, device, torch.float32 if device.type == "mps" else torch.float64)
        self._tokens = torch.full(shares.shape, NO_TOKEN, device=device)
        self._logprobs = torch.zeros(shares.shape, dtype=torch.float32, device=device)

    def choose(self, logits: Tensor, rows: Tensor, position: Tensor | int) -> Tensor:
        logprobs = tempered_logprobs(logits, self._sampling.temperature)
        tokens = _quantiles(
            candidates(_unsuppressed(logprobs, self._sampling)[0], self._sampling), self._shares[rows, position, None]
        )
        self._tokens[rows, position] = tokens[:, 0]
        self._logprobs[rows, position] = logprobs.gather(1, tokens)[:, 0]
        return tokens[:, 0]

    def finished(self, rows: Tensor) -> Tensor:
        tokens = self._tokens[rows]
        lengths = (tokens != NO_TOKEN).sum(1)
        finished = (tokens[..., None] == self._stop_ids).flatten(1).any(1) | (lengths >= self._limits[rows])
        if self._ending.strings:
            finished |= to_device(self._have_stop_strings(rows.tolist(), lengths.tolist(), tokens.cpu()), rows.device)
        return finished

    def completions(self) -> list[Completion]:
        completions = []
        for request, tokens, logprobs in zip(
            self._requests, self._tokens.tolist(), self._logprobs.tolist(), strict=True
        ):
            limit = min(request.max_tokens(self._sampling), len(tokens) - tokens.count(NO_TOKEN))
            completions.append(self._ending.completion(request.prompt, tokens[:limit], logprobs[:limit]))
            if np.isnan(completions[-1].logprobs).any():
                raise FloatingPointError(
                    "The model's logits are not finite. If it has been training, resume an earlier checkpoint with a"
                    " lower learning rate. In float16, switch to bfloat16 or float32."
                )
        return completions

    def _have_stop_strings(self, rows: list[int], lengths: list[int], token_ids: Tensor) -> list[bool]:
        for row, length, tokens in zip(rows, lengths, token_ids, strict=True):
            if self._ending.has_string(self._requests[row].prompt, tokens[:length].tolist(), self._lengths_read[row]):
                self._have_strings.add(row)
            self._lengths_read[row] = length
        return [row in self._have_strings for row in rows]


def _quantiles(probabilities: Tensor, shares: Tensor) -> Tensor:
    """In each row, the first token at which the cumulative probability reaches `shares` [rows, 1] of the total.

    It searches in blocks, because an fp64 cumsum over the whole vocabulary is a large part of a small model's GPU step.
    """
    rows, size = probabilities.shape
    blocks = (F.pad(probabilities, (0, -size % BLOCK)) if size % BLOCK else probabilities).view(rows, -1, BLOCK)
    starts = F.pad(blocks.sum(-1), (1, 0)).cumsum(-1, dtype=shares.dtype)
    target = shares * starts[:, -1:]
    # A NaN can give any index, hence the clamp. `completions` reports the NaN later, on the host.
    block = torch.searchsorted(starts, target).sub_(1).clamp_(0, blocks.shape[1] - 1)
    inner = blocks.gather(1, block[..., None].expand(-1, -1, BLOCK))[:, 0].cumsum(-1, dtype=shares.dtype)
    rest = torch.minimum(target - starts.gather(1, block), inner[:, -1:])
    return torch.searchsorted(inner, rest).add_(block, alpha=BLOCK).clamp_(max=size - 1)


def candidates(probabilities: Tensor, sampling: Sampling) -> Tensor:
    """`probabilities`, zeroed where min-p, top-k and top-p exclude a token, in vLLM's order. Ties are kept."""
    if sampling.min_p:
        probabilities = probabilities * (probabilities >= sampling.min_p * probabilities.amax(-1, keepdim=True))
    if 0 < sampling.top_k < probabilities.shape[-1]:
        probabilities = probabilities * (probabilities >= probabilities.topk(sampling.top_k).values[:, -1:])
    if sampling.top_p < 1:
        ranked = probabilities.sort(descending=True).values
        cumulative = ranked.cumsum(-1)
        last_needed = (cumulative < sampling.top_p * cumulative[:, -1:]).sum(-1, keepdim=True)
        probabilities = probabilities * (probabilities >= ranked.gather(1, last_needed))
    return probabilities


def candidates_log_mass(sampling: Sampling) -> Callable[[Tensor], Tensor] | None:
    """A function from log-probs to the log of the total probability of the tokens that `sampling` allows.

    Returns None if `sampling` allows every token.
    """
    if sampling.top_p == 1 and not sampling.top_k and not sampling.min_p and not sampling.suppress_tokens:
        return None

    def log_mass(logprobs: Tensor) -> Tensor:
        probabilities, left = _unsuppressed(logprobs, sampling)
        return candidates(probabilities, sampling).sum(-1).log() + left

    return log_mass


def _unsuppressed(logprobs: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor | float]:
    """The probabilities, renormalised without `suppress_tokens`, and the log of the probability that remained."""
    if not sampling.suppress_tokens:
        return logprobs.exp(), 0.0
    logprobs = logprobs.index_fill(-1, to_device(sampling.suppress_tokens, logprobs.device), -torch.inf)
    return logprobs.softmax(-1), logprobs.logsumexp(-1)
