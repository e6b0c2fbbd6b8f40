"""Stop strings and a request's own limit only ever cut what would have been drawn without them."""

import random
from dataclasses import replace

import pytest

from grpo_lightning import Sampling
from grpo_lightning.engines import Request, TorchEngine
from grpo_lightning.engines.ending import Ending
from grpo_lightning.policy import decoding
from grpo_lightning.policy.paths import FAST, PLAIN, UNCACHED
from grpo_lightning.policy.policy import Policy
from tests import tiny
from tests.rollout.talking import SAMPLING, chats, talker
from tests.rollout.test_episodes import byte_tokenizer
from tests.runs import fit

STOP_IDS = frozenset({tiny.EOS})


def check_cuts(engine, seed=0):
    """For any engine that has the tiny tokenizer."""
    draw, sampling, decode = random.Random(seed), Sampling(max_completion_length=16), tiny.tokenizer().decode
    requests = [Request([1, 7, 8 + number], [3 * number + member for member in range(3)]) for number in range(4)]
    whole = [one.token_ids for one in engine.generate(requests, sampling, STOP_IDS)]
    strings = [decode(token_ids[2:4]) for token_ids in draw.sample([ids for ids in whole if len(ids) > 5], 3)]
    limits = [None, 3, 9, 16]

    limited = [replace(request, limit=limit) for request, limit in zip(requests, limits, strict=True)]
    completions = engine.generate(limited, replace(sampling, stop_strings=strings), STOP_IDS)
    for place, (completion, token_ids) in enumerate(zip(completions, whole, strict=True)):
        token_ids = token_ids[: limits[place // 3]]
        ends = [end for end in range(len(token_ids) + 1) if any(text in decode(token_ids[:end]) for text in strings)]
        assert completion.token_ids == token_ids[: min(ends, default=None)]
        assert len(completion.logprobs) == len(completion.token_ids)
        assert completion.truncated == (not ends and token_ids[-1] != tiny.EOS)


@pytest.mark.parametrize(("path", "tokens_per_check"), [(FAST, 1), (FAST, 5), (PLAIN, 1), (UNCACHED, 1)])
@pytest.mark.parametrize("seed", range(2))
def test_on_every_path(path, tokens_per_check, seed, monkeypatch):
    monkeypatch.setattr(decoding, "CPU_TOKENS_PER_CHECK", tokens_per_check)
    policy, engine = Policy(tiny.model()), TorchEngine()
    policy.path, engine.tokenizer = path, tiny.tokenizer()
    engine.connect(policy)
    check_cuts(engine, seed)


def test_a_row_that_ends_at_the_models_last_position(monkeypatch):
    monkeypatch.setattr(decoding, "CPU_TOKENS_PER_CHECK", 8)
    engine = TorchEngine()
    engine.connect(Policy(tiny.model("gpt2")))
    [completion] = engine.generate([Request([7] * 126, [0], limit=2)], Sampling(max_completion_length=30), frozenset())
    assert len(completion.token_ids) == 2


def test_a_string_across_characters_of_several_tokens_is_found_at_once_and_never_in_the_prompt():
    tokenizer = byte_tokenizer()
    ending = Ending(frozenset(), Sampling(stop_strings=["é→"]), tokenizer)
    prompt, token_ids = tokenizer.encode("é→é"), tokenizer.encode("→ é é→ more")
    end = len(tokenizer.encode("→ é é→"))
    assert ending.completion(prompt, token_ids, token_ids).token_ids == token_ids[:end]
    assert [ending.has_string(prompt, token_ids[:count], count - 1) for count in range(1, end + 1)].index(
        True
    ) == end - 1


def test_a_turn_that_a_string_ends_is_closed_by_the_template():
    module = talker(sampling=replace(SAMPLING, stop_strings=["</tool_call>"]))
    fit(module, chats(), max_steps=1)
    assert {
        sample.token_ids[sample.observations[0]] for sample in module._queue.current.samples if sample.observations
    } == {tiny.END}


def test_an_engine_without_a_tokenizer_says_so():
    with pytest.raises(ValueError, match="need a tokenizer"):
        TorchEngine().generate([], Sampling(stop_strings=["."]), STOP_IDS)
