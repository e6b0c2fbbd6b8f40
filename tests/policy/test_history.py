"""Whatever prompts follow each other, kept turns change nothing but the work."""

import random

import pytest
import torch

from grpo_lightning import Sampling
from grpo_lightning.engines import Request, TorchEngine
from grpo_lightning.policy.policy import Policy
from tests import tiny
from tests.oracle import logprobs


@pytest.mark.parametrize("family", ["llama", "gemma4_text", "gpt_oss", "qwen3_5_text", "falcon_h1"])
@pytest.mark.parametrize("gigabytes", [None, 1e-4])
def test_prompts_that_extend_cut_repeat_and_branch_from_earlier_ones(family, gigabytes):
    draw, model, engine = random.Random(family), tiny.model(family).eval(), TorchEngine(decoding_gigabytes=gigabytes)
    engine.connect(policy := Policy(model))
    earlier, reused = [[tiny.BOS]], 0

    def request():
        start = draw.choice(earlier)
        start = start if draw.random() < 0.6 else start[: draw.randint(1, len(start))]
        seeds = [draw.randrange(2**30) for _ in range(draw.randint(1, 2))]
        return Request(start + draw.choices([7, 8], k=draw.choice([0, 0, 1, 2, 5])), seeds, draw.randint(1, 4))

    with engine.multi_turn():
        assert policy.can_continue
        for _ in range(6):
            requests = [request() for _ in range(draw.randint(3, 7))]
            reused += sum(len(one.prompt) - engine._new_length(one) for one in requests)
            completions = engine.generate(requests, Sampling(max_completion_length=4), frozenset({tiny.EOS}))
            for prompt, own in zip([one.prompt for one in requests for _ in one.seeds], completions, strict=True):
                with torch.no_grad():
                    assert own.logprobs == pytest.approx(logprobs(model, prompt, own.token_ids).tolist(), abs=1e-4)
                earlier.append(prompt + own.token_ids)
    assert reused > 10
    assert engine._history is None
