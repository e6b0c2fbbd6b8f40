import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from grpo_lightning import Sampling
from grpo_lightning.engines import Request
from grpo_lightning.engines.ending import Ending
from grpo_lightning.engines.sampler import Sampler, candidates


def draw(logits, rows, **options):
    sampling = Sampling(max_completion_length=1, **options)
    sampler = Sampler([Request([1], range(rows))], sampling, Ending(frozenset(), sampling), torch.device("cpu"))
    sampler.choose(logits.expand(rows, -1), torch.arange(rows), 0)
    return sampler.completions()


def test_tokens_are_drawn_in_proportion_to_the_tempered_distribution():
    logits, rows = torch.tensor([0.0, -torch.inf, 1.0, -1.0, 0.5, -torch.inf]), 10_000
    counts = torch.tensor([completion.token_ids[0] for completion in draw(logits, rows, temperature=0.7)]).bincount(
        minlength=6
    )
    expected = (logits / 0.7).softmax(0)
    assert ((counts - rows * expected).abs() <= 4 * (rows * expected * (1 - expected)).sqrt()).all()


def test_logprobs_are_those_before_the_choice_is_narrowed():
    logits = torch.tensor([0.0, 2.0, 1.0])
    [completion] = draw(logits, 1, top_k=1, temperature=0.5)
    assert (completion.token_ids, completion.logprobs) == (
        [1],
        [pytest.approx((logits / 0.5).log_softmax(0)[1].item())],
    )


@pytest.mark.parametrize("seed", range(20))
def test_top_k_top_p_and_min_p_keep_what_transformers_keeps(seed):
    generator = torch.Generator().manual_seed(seed)
    logits = 2 * torch.randn(8, 50, generator=generator)
    top_k, top_p, min_p = 1 + 3 * seed, 0.3 + seed / 30, 0.01 * (seed % 5)
    expected = logits
    for warper in (MinPLogitsWarper(min_p), TopKLogitsWarper(top_k), TopPLogitsWarper(top_p)):
        expected = warper(None, expected)
    actual = candidates(logits.softmax(-1), Sampling(top_k=top_k, top_p=top_p, min_p=min_p))
    assert torch.equal(actual > 0, expected.isfinite())


def test_nan_logits_are_reported():
    with pytest.raises(FloatingPointError, match="logits are not finite"):
        draw(torch.tensor([0.0, torch.nan]), 2)


@pytest.mark.parametrize("size", [5, 256, 1000, 49_152])
def test_a_token_is_where_the_running_sum_reaches_its_seeds_share(size):
    """A continued run must draw what the release that began it drew."""
    logits = 3 * torch.randn(size, generator=torch.Generator().manual_seed(size))
    logits[::3] = -torch.inf
    sums = logits.softmax(0).cumsum(0, dtype=torch.float64)
    shares = torch.tensor([1 - np.random.default_rng(seed).random() for seed in range(200)], dtype=torch.float64)
    expected = torch.searchsorted(sums, shares * sums[-1]).tolist()
    assert [completion.token_ids[0] for completion in draw(logits, 200)] == expected
