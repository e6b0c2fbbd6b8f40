import random

import pytest
import torch
from torch.overrides import TorchFunctionMode

from grpo_lightning import Sampling
from grpo_lightning.engines import TorchEngine
from grpo_lightning.engines.protocol import Request
from grpo_lightning.policy import decoding
from grpo_lightning.policy.cache import Cache
from grpo_lightning.policy.linears import copied_bytes
from grpo_lightning.policy.paths import FAST, PLAIN, UNCACHED
from grpo_lightning.policy.policy import Policy
from grpo_lightning.policy.types import Capacity
from tests import oracle, tiny
from tests.runs import assert_identical, weights

REQUESTS = [Request([1, *range(6, 20)], [0, 1, 2, 3]), Request([1], [4]), Request([1, 9, 9], [5, 6, 7, 8, 9, 10])]
SAMPLING = Sampling(max_completion_length=20, temperature=1.3)


def generate(model, requests=REQUESTS, path=FAST, **options):
    policy, engine = Policy(model), TorchEngine(**options)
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
    assert sum(computed) == 1 + sum(len(request.prompt) - 1 for request in REQUESTS) + sum(lengths) - len(lengths)


def passes_of(model):
    """The shape of each pass's token ids."""
    shapes = []
    model.get_input_embeddings().register_forward_hook(lambda _, ids, __: shapes.append(tuple(ids[0].shape)))
    return shapes


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3_text"])
@pytest.mark.parametrize("seed", range(6))
def test_any_room_gives_the_same_completions_and_is_kept_to(family, seed, monkeypatch):
    draw, model = random.Random(seed), tiny.model(family)
    requests = [
        Request(draw.choices(range(6, 8), k=draw.randint(2, 15)), draw.sample(range(1000), draw.randint(1, 6)))
        for _ in range(5)
    ]
    expected, passes = generate(model, requests), passes_of(model)
    capacity = Capacity(draw.randint(1, 7), draw.randint(1, 3), draw.randint(1, 2), copies_weights=False)
    monkeypatch.setattr("grpo_lightning.engines.torch_engine.capacity_within", lambda *args, **kwargs: capacity)
    for path in (FAST, PLAIN):
        completions = generate(model, requests, path)
        assert token_ids(completions) == token_ids(expected)
        for completion, unbounded in zip(completions, expected, strict=True):
            assert completion.logprobs == pytest.approx(unbounded.logprobs, abs=1e-4)
    assert max(rows for rows, _ in passes) <= capacity.rows


def test_waiting_rows_take_the_places_of_finished_ones():
    model = tiny.model()
    passes = passes_of(model)
    lengths = [len(one.token_ids) for one in generate(model, [Request([1, 9], range(40))], decoding_gigabytes=2.4e-5)]
    assert passes[0] == (1, 2)
    sizes = [rows for rows, _ in passes[1:]]
    assert max(sizes) == 4
    assert sum(sizes) == sum(lengths) - len(lengths)
    assert len(sizes) < sum(lengths) / 4 + SAMPLING.max_completion_length


@pytest.mark.parametrize("gigabytes", [2e-5, 5e-5, 1e-4])
def test_the_cache_stays_within_the_bound(gigabytes, monkeypatch):
    caches = []
    monkeypatch.setattr(decoding, "Cache", lambda *args: caches.append(Cache(*args)) or caches[-1])
    generate(tiny.model(), REQUESTS * 4, decoding_gigabytes=gigabytes)
    held = sum(store.flat.nbytes for layer in caches[0].layers for store in layer)
    assert 0.5 * gigabytes < held / 1e9 <= gigabytes


def test_a_bound_too_small_for_one_completion_is_refused():
    with pytest.raises(ValueError, match="Raise TorchEngine's `decoding_gigabytes`"):
        generate(tiny.model(), decoding_gigabytes=1e-6)


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_what_a_gpu_runs_reads_nothing_back_between_checks(family, monkeypatch):
    """The GPU's attention and its rare checks, on the CPU."""
    model, reads = tiny.model(family), []
    expected, passes = generate(model), passes_of(model)

    class Reads(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            waits = (
                "tolist",
                "item",
                "__bool__",
                "__int__",
                "__float__",
                "__index__",
                "nonzero",
                "cpu",
                "tensor",
                "as_tensor",
            )
            if function.__name__ in waits:
                reads.append(len(passes))
            return function(*args, **kwargs or {})

    monkeypatch.setattr(decoding, "CPU_TOKENS_PER_CHECK", decoding.GPU_TOKENS_PER_CHECK)
    monkeypatch.setattr("grpo_lightning.policy.partial_attention.has_cpu_kernel", lambda *_: False)
    with Reads():
        assert token_ids(generate(model)) == token_ids(expected)
    assert len(passes) > 16
    assert set(reads) <= {0, 1, 8, 16, len(passes)}
    assert token_ids(generate(model, decoding_gigabytes=3e-5)) == token_ids(expected)


@pytest.mark.parametrize("options", [{}, {"use_rslora": True, "rank_pattern": {"v_proj": 2}}, {"use_dora": True}])
def test_an_adapter_is_merged_for_decoding_in_a_copy(options):
    model, calls = tiny.trained_adapter(tiny.model(attention_bias=True), **options), []
    before, expected = weights(model, trainable=False), generate(model, path=PLAIN)
    model.get_decoder().layers[0].mlp.up_proj.lora_A["default"].register_forward_hook(lambda *_: calls.append(1))
    for completion, unmerged in zip(generate(model), expected, strict=True):
        assert completion.logprobs == pytest.approx(unmerged.logprobs, abs=1e-4)
    assert bool(calls) == ("use_dora" in options)
    assert_identical(weights(model, trainable=False), before)


def test_weights_cast_once_give_what_autocast_gives():
    model = tiny.model(attention_bias=True)
    with torch.autocast("cpu", torch.bfloat16):
        assert copied_bytes(model) > 3e4
        cast_each_time, cast_once = (generate(model, decoding_gigabytes=size) for size in (5.5e-5, 1))
    assert cast_once == cast_each_time
