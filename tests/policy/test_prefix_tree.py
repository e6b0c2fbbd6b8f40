"""Text that several sequences begin with goes through the model once."""

import random

import pytest
import torch

from grpo_lightning import Objective, Sampling
from grpo_lightning.engines import Request
from grpo_lightning.policy.paths import PLAIN
from grpo_lightning.policy.prefix_tree import PrefixTree
from grpo_lightning.policy.types import Capacity
from tests import tiny
from tests.engines.test_torch_engine import generate, passes_of, token_ids
from tests.oracle import Oracle
from tests.runs import LEARNING_RATE, TOLERANCE, Recorder, fit, grpo, prompts, update_error, weights


def distinct_tokens(sequences):
    return len({tuple(sequence[: end + 1]) for sequence in sequences for end in range(len(sequence))})


@pytest.mark.parametrize("seed", range(50))
def test_each_token_is_there_once_and_sees_just_its_own_past(seed):
    draw = random.Random(seed)
    sequences = [draw.choices(range(2), k=draw.randint(1, 9)) for _ in range(draw.randint(1, 12))]
    tree = PrefixTree(sequences)
    assert len(tree.token_ids) == distinct_tokens(sequences)
    seen = [(query, key) for node, end in tree.nodes() for key in node for query in range(key, end)]
    pasts = {(query, key) for path in tree.paths for query in path.tolist() for key in path.tolist() if key <= query}
    assert sorted(seen) == sorted(pasts)
    for sequence, path in zip(sequences, tree.paths, strict=True):
        assert [(tree.positions[place], tree.token_ids[place]) for place in path] == list(enumerate(sequence))


def test_the_turns_of_an_episode_cost_what_its_last_one_does():
    episode = list(range(100))
    assert PrefixTree([episode[:end] for end in (60, 10, 100, 35)]).token_ids == episode


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_six_prompts_with_one_preamble(micro_batches):
    draw, sampling = random.Random(0), Sampling(num_generations=4, max_completion_length=8)
    preamble = "".join(draw.choices("0123456789", k=299))
    texts = [preamble + "".join(draw.choices("abcde", k=draw.randint(3, 12))) for _ in range(6)]
    model, recorder, objective = tiny.model(max_position_embeddings=512), Recorder(), Objective(beta=0.1)
    module = grpo(model, [recorder], peft_config=tiny.lora(), objective=objective, sampling=sampling)
    start, oracle = weights(module.model), Oracle(module.model, objective, sampling, LEARNING_RATE)
    passes, _ = [], module._policy.path
    model.get_input_embeddings().register_forward_hook(
        lambda _, ids, __: passes.append((module._stopwatch._phase, ids[0].numel()))
    )
    fit(module, prompts(texts, prompts_per_step=6), max_steps=1, accumulate_grad_batches=micro_batches)

    [(prompt_ids, completion_ids, _)] = recorder.rollouts
    distinct = distinct_tokens([prompt + own for prompt, own in zip(prompt_ids, completion_ids, strict=True)])
    for phase, repeats in (("generate", 0), ("reference", micro_batches - 1), ("train", micro_batches - 1)):
        embedded = sum(count for name, count in passes if name == phase)
        assert 300 < embedded - 300 * repeats <= 1.2 * distinct
    oracle.train(*recorder.rollouts[0])
    assert update_error(start, weights(module.model), weights(oracle.policy)) < TOLERANCE


@pytest.mark.parametrize("slots", [1, 2, 6])
def test_prompts_that_start_later_take_the_preamble_from_the_cache(slots, monkeypatch):
    model, capacity = tiny.model(), Capacity(4, slots, 1, copies_weights=False)
    requests = [Request([1, *[7 + number % 2] * 40, 10 + number], [number, 9 + number]) for number in range(6)]
    expected, passes = generate(model, requests, PLAIN), passes_of(model)
    monkeypatch.setattr("grpo_lightning.engines.torch_engine.capacity_within", lambda *args, **kwargs: capacity)
    completions = generate(model, requests)
    assert token_ids(completions) == token_ids(expected)
    torch.testing.assert_close(
        [one.logprobs for one in completions], [one.logprobs for one in expected], atol=1e-4, rtol=0
    )
    decoded = sum(len(one.token_ids) - 1 for one in completions)
    assert sum(rows * tokens for rows, tokens in passes) - decoded == distinct_tokens([one.prompt for one in requests])
