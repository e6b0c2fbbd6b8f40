"""Samples tokens, each completion from a random stream of its own."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from grpo_lightning.engines.ending import Ending
from grpo_lightning.engines.protocol import Completion, Request
from grpo_lightning.engines.sampling import Sampling
from grpo_lightning.policy.head import tempered_logprobs


class Sampler:
    """A `Chooser` that samples. A row's tokens depend on its seed and logits alone, never on its neighbours."""

    def __init__(self, requests: Sequence[Request], sampling: Sampling, ending: Ending, device: torch.device) -> None:
        self.max_tokens = sampling.max_completion_length
        self._sampling, self._ending = sampling, ending
        self._requests = [request for request in requests for _ in request.seeds]
        seeds = [seed for request in requests for seed in request.seeds]
        self._stop_tensor = torch.tensor(sorted(ending.stop_ids), dtype=torch.long, device=device)
        self._limits = torch.tensor([request.max_tokens(sampling) for request in self._requests], device=device)
        self._lengths, self._lengths_read = torch.zeros_like(self._limits), [0] * len(seeds)
        uniforms = np.stack([np.random.default_rng(seed).random(self.max_tokens) for seed in seeds])
        # A running sum in fp32 cannot resolve the rare tokens of a large vocabulary. Apple's GPUs have no fp64.
        self._uniforms = torch.from_numpy(uniforms).to(device, torch.float32 if device.type == "mps" else torch.float64)
        self._tokens = torch.zeros(uniforms.shape, dtype=torch.long, device=device)
        self._logprobs = torch.zeros(uniforms.shape, dtype=torch.float32, device=device)
        self._finished = torch.zeros(len(seeds), dtype=torch.bool, device=device)

    def choose(self, logits: Tensor, rows: Tensor, position: Tensor | int) -> Tensor:
        logprobs = tempered_logprobs(logits, self._sampling.temperature)
        cumulative = candidates(logprobs.exp(), self._sampling).cumsum(-1, dtype=self._uniforms.dtype)
        # The threshold lies in (0, total], so the first entry to reach it is a token with some probability.
        thresholds = (1 - self._uniforms[rows, position, None]) * cumulative[:, -1:]
        # NaN logits sort past the end. They are reported once the rows are back on the host.
        tokens = torch.searchsorted(cumulative, thresholds).clamp_(max=logits.shape[-1] - 1)
        self._tokens[rows, position] = tokens[:, 0]
        self._logprobs[rows, position] = logprobs.gather(1, tokens)[:, 0]
        self._finished[rows] |= (tokens == self._stop_tensor).any(-1)
        self._lengths[rows] += 1
        return tokens[:, 0]

    def finished(self, rows: Tensor) -> Tensor:
        if self._ending.strings:
            self._finished[rows] |= self._finished.new_tensor(self._have_stop_strings(rows))
        return (self._finished | (self._lengths >= self._limits))[rows]

    def completions(self) -> list[Completion]:
        completions = []
        for request, tokens, logprobs in zip(
            self._requests, self._tokens.tolist(), self._logprobs.tolist(), strict=True
        ):
            limit = request.max_tokens(self._sampling)
            completions.append(self._ending.completion(request.prompt, tokens[:limit], logprobs[:limit]))
            if np.isnan(completions[-1].logprobs).any():
                raise FloatingPointError(
                    "The model's logits are not finite. If it has been training, resume an earlier checkpoint with a"
                    " lower learning rate. In float16, switch to bfloat16 or float32."
                )
        return completions

    def _have_stop_strings(self, rows: Tensor) -> list[bool]:
        found = []
        for row, length, tokens in zip(
            rows.tolist(), self._lengths[rows].tolist(), self._tokens[rows].cpu(), strict=True
        ):
            found.append(
                self._ending.has_string(self._requests[row].prompt, tokens[:length].tolist(), self._lengths_read[row])
            )
            self._lengths_read[row] = length
        return found


def candidates(probabilities: Tensor, sampling: Sampling) -> Tensor:
    """`probabilities` with zeros for what min-p, top-k and top-p exclude, in vLLM's order. Ties at a boundary stay."""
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
    """What takes log-probs to the log of the probability that `sampling` leaves, or None if it leaves all."""
    if sampling.top_p == 1 and not sampling.top_k and not sampling.min_p:
        return None
    return lambda logprobs: candidates(logprobs.exp(), sampling).sum(-1).log()
