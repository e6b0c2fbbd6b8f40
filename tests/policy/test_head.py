"""The head's hand-written gradient is autograd's, however it is cut."""

import random

import pytest
import torch

from grpo_lightning.policy import head


@pytest.mark.parametrize("seed", range(10))
def test_scores_and_gradients_follow_the_formulas(seed, monkeypatch):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    tokens, words, temperature = draw.randint(1, 30), draw.randint(3, 20), draw.choice([1.0, 0.6, 1.7])
    monkeypatch.setattr(head, "CPU_CHUNK_LOGITS", draw.randint(1, 200))
    monkeypatch.setattr(head, "CPU_BLOCK_LOGITS", draw.randint(1, 60))
    states, weight = torch.randn(tokens, 4, requires_grad=True), torch.randn(4, words, requires_grad=True)
    targets, pulls = torch.randint(1, words, [tokens]), torch.randn(2, tokens).unbind()
    forbidden = torch.tensor([-torch.inf] + [0.0] * (words - 1))

    def to_logits(chunk):
        return chunk @ weight + forbidden

    scores = head.logprobs_in_chunks(to_logits, states, targets, temperature, words, lambda logprobs: logprobs.amax(-1))
    expected = torch.distributions.Categorical(logits=to_logits(states)[:, 1:] / temperature)
    exact = expected.log_prob(targets - 1), expected.entropy(), expected.logits.amax(-1)
    torch.testing.assert_close(scores[:3], exact)
    used = [slice(0, 1), slice(1, 2), slice(0, 2)][seed % 3]
    torch.testing.assert_close(
        torch.autograd.grad(scores[used], [states, weight], pulls[used]),
        torch.autograd.grad(exact[used], [states, weight], pulls[used]),
    )
