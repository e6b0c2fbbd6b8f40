import pytest

from grpo_lightning import Sampling
from grpo_lightning.engines import TorchEngine
from grpo_lightning.engines.protocol import Request
from grpo_lightning.policy.paths import FAST, PLAIN, UNCACHED
from grpo_lightning.policy.policy import Policy
from tests import oracle, tiny

REQUESTS = [Request([1, *range(6, 20)], [0, 1, 2, 3]), Request([1], [4]), Request([1, 9, 9], [5, 6, 7, 8, 9, 10])]
SAMPLING = Sampling(max_completion_length=20, temperature=1.3)


def generate(model, requests=REQUESTS, path=FAST):
    policy, engine = Policy(model), TorchEngine()
    policy.path = path
    engine.connect(policy)
    return engine.generate(requests, SAMPLING, frozenset({tiny.EOS, tiny.END}))


def token_ids(completions):
    return [completion.token_ids for completion in completions]


@pytest.mark.parametrize("family", tiny.FAST_FAMILIES)
def test_every_path_draws_the_same_tokens_with_the_models_logprobs(family):
    model = tiny.model(family).eval()
    completions = generate(model)
    assert token_ids(completions) == token_ids(generate(model, path=PLAIN)) == token_ids(generate(model, path=UNCACHED))
    prompts = [request.prompt for request in REQUESTS for _ in request.seeds]
    for prompt, completion in zip(prompts, completions, strict=True):
        expected = oracle.logprobs(model, prompt, completion.token_ids, SAMPLING.temperature)
        assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
        assert completion.truncated == (completion.token_ids[-1] not in (tiny.EOS, tiny.END))


def test_a_completion_does_not_depend_on_its_neighbours():
    model = tiny.model("gpt2")
    alone = [generate(model, [Request(request.prompt, [seed])])[0] for request in REQUESTS for seed in request.seeds]
    assert token_ids(alone) == token_ids(generate(model))


def test_prompts_are_computed_once_and_finished_rows_not_at_all():
    model, computed = tiny.model(), []
    model.model.embed_tokens.register_forward_hook(lambda _, ids, __: computed.append(ids[0].numel()))
    lengths = [len(completion.token_ids) for completion in generate(model)]
    assert len(set(lengths)) > 3
    assert sum(computed) == sum(len(request.prompt) for request in REQUESTS) + sum(lengths) - len(lengths)
