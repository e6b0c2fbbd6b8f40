"""Recurrent layers compute a prompt once, and each completion from that prompt's state."""

import random

import pytest
import torch

from grpo_lightning import Objective, Sampling
from grpo_lightning.engines import Request, TorchEngine
from grpo_lightning.policy.paths import FAST
from grpo_lightning.policy.policy import Policy
from grpo_lightning.policy.recurrent import find_mixers
from grpo_lightning.policy.types import Capacity, Group
from tests import oracle, tiny
from tests.ranks import SHARDED
from tests.runs import grpo, prompts
from tests.test_layouts import check_same_as_one_process

KINDS = ["qwen3_5_text", "lfm2", "granitemoehybrid"]


@pytest.mark.parametrize("family", KINDS)
@pytest.mark.parametrize("seed", range(3))
def test_a_preamble_and_completions_of_any_length_have_the_gradient_of_single_rows(family, seed):
    draw, model = random.Random(seed), tiny.model(family).eval()

    def tokens(*lengths):
        return draw.choices(range(6, 9), k=draw.choice(lengths))

    preamble = tokens(40)
    groups = [Group(preamble + tokens(0, 1, 5), [tokens(1, 2, 3, 40, 80) for _ in range(3)]) for _ in range(3)]
    actual = Policy(model, gradient_checkpointing=bool(seed)).logprobs(groups, 1.0).logprobs
    expected = torch.cat([oracle.logprobs(model, group.prompt, own) for group in groups for own in group.completions])
    torch.testing.assert_close(actual, expected.float(), atol=1e-4, rtol=0)
    gradients = (torch.autograd.grad(one.mean(), list(model.parameters())) for one in (actual, expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=0)


def test_a_preamble_and_each_prompt_go_through_the_layer_once_with_checkpointing_too():
    model, tokens = tiny.model("qwen3_5_text"), []
    policy = Policy(model, gradient_checkpointing=True)
    assert policy.path is FAST
    [mixer] = find_mixers(model)
    mixer.module.in_proj_qkv.register_forward_hook(lambda _, inputs, __: tokens.append(tuple(inputs[0].shape[:2])))
    groups = [Group([6] * 40 + [first] * 5, [[8] * 4, [9] * 3]) for first in (7, 8)]
    policy.logprobs(groups, 1.0).logprobs.sum().backward()
    assert tokens == [(1, 40), (2, 5), (4, 3)] * 2


@pytest.mark.parametrize("family", [*KINDS, "gpt_oss"])
def test_rows_that_wait_and_move_keep_their_own_state(family, monkeypatch):
    model, engine, draw = tiny.model(family).eval(), TorchEngine(), random.Random(0)
    engine.connect(Policy(model))
    monkeypatch.setattr("grpo_lightning.engines.torch_engine.capacity_within", lambda *_, **__: Capacity(5, 3, 2, True))
    requests = [Request([1, *draw.choices(range(6, 9), k=at)], [3 * at, 3 * at + 1, 3 * at + 2]) for at in range(5)]
    completions = engine.generate(requests, Sampling(max_completion_length=9), frozenset(range(2, 7)))
    assert len({len(one.token_ids) for one in completions}) > 3
    for number, one in enumerate(completions):
        expected = oracle.logprobs(model, requests[number // 3].prompt, one.token_ids)
        assert one.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


def test_the_decoder_counts_states_and_not_keys_for_a_recurrent_layer():
    convolution, delta_rule = (2 * 32 + 2 * 32 + 4 * 8) * 4, 4 * 32 * 8
    assert Policy(tiny.model("qwen3_5_text")).state_bytes == 4 * (convolution + delta_rule)


@pytest.mark.parametrize("strategy", SHARDED)
@pytest.mark.parametrize("family", [*KINDS, "gpt_oss"])
def test_ranks_whose_micro_batches_need_unequally_many_calls(family, strategy):
    folder, sampling = tiny.saved(tiny.model(family), "base"), Sampling(num_generations=2, max_completion_length=4)
    has_experts = {"model_init_kwargs": {"experts_implementation": "eager"}} if family in ("gpt_oss", KINDS[2]) else {}
    options = {"objective": Objective(beta=0.1), "gradient_checkpointing": family == KINDS[0]} | has_experts
    build = lambda: grpo(folder, sampling=sampling, **options)  # noqa: E731
    outcome = check_same_as_one_process(strategy, build, prompts, steps=2, case=family, accumulate_grad_batches=1)
    assert outcome["is_fast"]
