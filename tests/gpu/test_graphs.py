"""Decoding replays CUDA graphs, and gives what the eager decoder gives."""

import copy
import random
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import pytest
import torch
from peft import LoraConfig, get_peft_model

from grpo_lightning import Objective, Sampling
from grpo_lightning._common.modes import replaced_forwards
from grpo_lightning.engines import Request, TorchEngine
from grpo_lightning.policy.linears import decoding_linears
from grpo_lightning.policy.paths import FAST
from grpo_lightning.policy.policy import Policy
from grpo_lightning.policy.types import Capacity
from tests import pretend_cuda, tiny
from tests.gpu.devices import ON_ONE_GPU
from tests.gpu.test_training import TOLERANCES, ZERO, run
from tests.oracle import Oracle, logprobs
from tests.ranks import whole_weights
from tests.runs import LEARNING_RATE, SAMPLING, Recorder, fit, grpo, prompts, saving, update_error, weights
from tests.test_endings import logged

REQUESTS = [Request([1, *range(6, 20)], [0, 1, 2]), Request([1, 6, 7, 9], [4, 5, 6, 7, 8, 9])]
STOPS = frozenset({tiny.EOS, tiny.END})


def engine_for(model, **options):
    policy, engine = Policy(model.cuda()), TorchEngine(**options)
    policy.path = FAST
    engine.connect(policy)
    return engine


def sample(engine, requests=REQUESTS, length=12, stops=STOPS, dtype=None, **options):
    with torch.autocast("cuda", dtype, enabled=dtype is not None):
        return engine.generate(requests, Sampling(max_completion_length=length, **options), stops)


def check_same(actual, expected, tolerance=1e-4):
    assert [one.token_ids for one in actual] == [one.token_ids for one in expected]
    for one, other in zip(actual, expected, strict=True):
        assert one.logprobs == pytest.approx(other.logprobs, abs=tolerance)


@contextmanager
def counting_captures():
    with mock.patch.object(torch.cuda, "graph", wraps=torch.cuda.graph) as captures:
        yield captures


def test_a_token_of_a_28_layer_qwen3_with_lora(pretend):
    def count():
        base = tiny.model("qwen3", num_hidden_layers=28).bfloat16()
        engine, totals = engine_for(get_peft_model(base, LoraConfig(r=16, target_modules="all-linear"))), []
        for length in (3, 4, 20):
            before = pretend_cuda.counts()
            sample(engine, length=length, stops=frozenset(), dtype=torch.bfloat16)
            totals.append(torch.tensor(pretend_cuda.counts()[:3]) - torch.tensor(before[:3]))
        return ((totals[2] - totals[1]) / 16).tolist()

    launches, waits, replayed = pretend.run(count)
    assert launches <= 40
    assert launches + replayed <= 1100
    assert waits <= 1 / 8


@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=str)
@pytest.mark.parametrize("family", ["qwen2", "qwen3", "gpt2", "gemma3_text", "qwen3_5_text", "lfm2"])
def test_the_samples_are_the_eager_decoders(gpu, family, dtype):
    def both():
        model = tiny.model(family) if family == "gpt2" else tiny.trained_adapter(tiny.model(family))
        with counting_captures() as captures:
            engines = [engine_for(model, cuda_graphs=replays) for replays in (True, False)]
            samples = [sample(engine, dtype=dtype, top_p=0.9) for engine in engines]
        assert engines[0]._graphs.is_on
        return samples, captures.call_count

    (replayed, eager), captures = gpu.run(both)
    check_same(replayed, eager, 0.1 if dtype else 1e-4)
    assert captures in (1, 2)


@pytest.mark.parametrize("seed", range(4))
def test_a_seeds_sample_depends_neither_on_its_neighbours_nor_on_waiting(gpu, seed, monkeypatch):
    draw = random.Random(seed)
    requests = [
        Request(draw.choices(range(6, 8), k=draw.randint(2, 15)), draw.sample(range(1000), draw.randint(1, 9)))
        for _ in range(7)
    ]
    capacity = Capacity(draw.randint(9, 24), draw.randint(2, 5), 2, copies_weights=seed % 2)
    family, dtype = ("mistral", None) if seed < 2 else ("llama", torch.bfloat16)

    def both():
        engine = engine_for(tiny.model(family, num_hidden_layers=1))
        alone = [sample(engine, [Request(one.prompt, one.seeds[-1:])], 30, dtype=dtype)[0] for one in requests]
        with mock.patch("grpo_lightning.engines.torch_engine.capacity_within", return_value=capacity):
            together = iter(sample(engine, requests, 30, dtype=dtype))
        return [[next(together) for _ in one.seeds][-1] for one in requests], alone, engine._graphs.is_on

    together, alone, is_on = gpu.run(both)
    check_same(together, alone, 0.1 if dtype else 1e-4)
    assert is_on


def test_rows_that_outgrow_a_graphs_reach(gpu, monkeypatch):
    monkeypatch.setattr("grpo_lightning.policy.decoding.FEWEST_TOKENS", 4)
    model = tiny.shallow()
    check_same(*gpu.run(lambda: [sample(engine_for(model, cuda_graphs=on), length=20) for on in (True, False)]))


def test_the_attention_of_torch_2_11(pretend, monkeypatch):
    expected = pretend.run(lambda: sample(engine_for(tiny.model()), dtype=torch.bfloat16))
    monkeypatch.setattr("grpo_lightning.policy.flash.IS_RECENT", False)
    monkeypatch.setattr("grpo_lightning.policy.tree_attention.flash", mock.Mock(can_flash=lambda *_: False))
    check_same(pretend.run(lambda: sample(engine_for(tiny.model()), dtype=torch.bfloat16)), expected, 0.1)


@pytest.mark.parametrize(
    ("strategy", "lora", "precision"),
    [
        (None, False, "32-true"),
        (None, True, "32-true"),
        (None, False, "bf16-mixed"),
        (None, True, "bf16-mixed"),
        pytest.param(*ZERO[3].values, False, "32-true", marks=ZERO[3].marks),
        ("fsdp2", False, "32-true"),
    ],
)
def test_one_capture_serves_every_step_of_a_run(gpu, strategy, lora, precision):
    def build(rewards):
        return grpo(None, rewards, peft_config=tiny.lora() if lora else None, max_logprob_gap=0.03)

    def train(**layout):
        module = build([recorder := Recorder()])
        with counting_captures() as captures:
            fit(module, prompts(tiny.PROMPTS[:6], prompts_per_step=2), max_steps=4, precision=precision, **layout)
        return recorder.rollouts, whole_weights(module.model), captures.call_count, module.engine._graphs.is_on

    rollouts, (trained, *_), captures, are_on = zip(*run(gpu, strategy, train), strict=True)
    start = build([Recorder()]).model
    oracle = Oracle(start, Objective(), SAMPLING, LEARNING_RATE)
    for step in zip(*rollouts, strict=True):
        oracle.train(*([one for part in parts for one in part] for parts in zip(*step, strict=True)))
    assert update_error(weights(start), trained, weights(oracle.policy)) < TOLERANCES[precision]
    assert all(are_on)
    # A real allocator may put the optimizer's first state where the cache was.
    assert set(captures) <= ({1} if type(gpu).__name__ == "Pretend" else {1, 2})


@pytest.mark.parametrize("strategy", [ZERO[3], "fsdp2"])
def test_a_model_that_stays_sharded_is_not_captured_even_on_one_rank(gpu, strategy):
    def train(**layout):
        with counting_captures() as captures:
            fit(grpo(engine=TorchEngine(ds3_gather_for_generation=False)), max_steps=1, **layout)
        return captures.call_count

    gpu.ranks = 1
    assert run(gpu, strategy, train) == [0]


def test_a_larger_graph_serves_the_later_turns_of_an_episode(pretend):
    def turns():
        engine = engine_for(tiny.shallow())
        requests = [Request([1, 6 + number % 9, 6 + number // 9], [number]) for number in range(16)]
        sample(engine, requests, dtype=torch.bfloat16)
        with counting_captures() as captures:
            later = [sample(engine, requests[:count], dtype=torch.bfloat16) for count in (11, 6, 3, 1)]
        return captures.call_count, later[1], sample(engine_for(tiny.shallow()), requests[:6], dtype=torch.bfloat16)

    captures, on_the_larger, on_its_own = pretend.run(turns)
    assert captures == 0
    assert on_the_larger == on_its_own


@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=str)
@pytest.mark.parametrize("family", ["qwen3", "gemma3_text", "qwen3_5_text"])
def test_later_turns_read_the_keys_of_earlier_ones(gpu, family, dtype):
    def turns(engine):
        requests = [Request(one.prompt, [seed], 5) for one in REQUESTS for seed in one.seeds]
        for _ in range(2):
            replies = zip(requests, sample(engine, requests, dtype=dtype), strict=True)
            requests = [replace(one, prompt=[*one.prompt, *reply.token_ids, 7, 8]) for one, reply in replies]
        return requests, sample(engine, requests, dtype=dtype)

    def both():
        engine = engine_for(tiny.model(family))
        with torch.autocast("cuda", dtype, enabled=dtype is not None), engine.multi_turn():
            requests, kept = turns(engine)
            assert {engine._new_length(replace(one, prompt=[*one.prompt, 0, 0])) for one in requests} == {2}
        assert engine._graphs.is_on
        with torch.no_grad():
            model = tiny.model(family).eval()
            return kept, [
                logprobs(model, one.prompt, own.token_ids).tolist() for one, own in zip(requests, kept, strict=True)
            ]

    for completion, expected in zip(*gpu.run(both), strict=True):
        assert completion.logprobs == pytest.approx(expected, abs=0.1 if dtype else 1e-4)


def test_a_bound_that_is_enough_without_graphs_is_enough_with_them(gpu):
    model = tiny.shallow()
    check_same(
        *gpu.run(lambda: [sample(engine_for(model, cuda_graphs=on, decoding_gigabytes=1e-5)) for on in (True, False)])
    )


def test_memory_that_runs_out_inside_a_capture(gpu):
    def run_out_once(*_):
        if torch.cuda.is_current_stream_capturing() and not failures:
            failures.append(1)
            raise torch.OutOfMemoryError("CUDA out of memory.")

    def both():
        model.model.norm.register_forward_hook(run_out_once)
        return sample(engine := engine_for(model)), sample(engine_for(model, cuda_graphs=False)), engine._most_rows

    model, failures = tiny.shallow(), []
    replayed, eager, most_rows = gpu.run(both)
    check_same(replayed, eager)
    assert most_rows == 4


def test_graphs_from_before_a_resume_see_the_restored_weights(gpu):
    def train():
        module = grpo(rewards=[recorder := Recorder()])
        fit(module, max_steps=2, **saving(every_n_train_steps=1), **ON_ONE_GPU)
        fit(module, max_steps=2, ckpt_path="saved/1.ckpt", **ON_ONE_GPU)
        return recorder.rollouts, copy.deepcopy(module.engine)._graphs._graphs

    (_, second, again), graphs_of_a_copy = gpu.run(train)
    assert again == second
    assert graphs_of_a_copy == {}


@pytest.mark.parametrize("change", ["memory moves", "a weight is replaced", "a hook is added"])
def test_a_graph_that_no_longer_holds_is_captured_again(gpu, change):
    def both():
        model = tiny.shallow()
        sample(engine := engine_for(model))
        if change == "memory moves":
            torch.cuda.empty_cache()
        elif change == "a weight is replaced":
            model.model.norm.weight.data = 2 * model.model.norm.weight.data
        else:
            model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: -output)
        return sample(engine), sample(engine_for(model, cuda_graphs=False)), engine._graphs.is_on

    replayed, eager, is_on = gpu.run(both)
    check_same(replayed, eager)
    assert is_on


def reads_a_value(_, __, output):
    return output * (output.abs().max().item() > 0)


def counts_its_calls(module, _, output):
    """The first tokens pass unchanged, and a graph would go on like that."""
    module.calls = getattr(module, "calls", 0) + 1
    return output * (1 if module.calls <= 3 else -1)


@pytest.mark.parametrize(
    ("hook", "reason"), [(reads_a_value, "it waits for the GPU"), (counts_its_calls, "a replay differs")]
)
def test_a_model_that_cannot_be_captured_decodes_eagerly_with_one_warning(gpu, hook, reason):
    def both():
        model, results = tiny.shallow(), []
        model.model.layers[0].mlp.register_forward_hook(hook)
        engine = engine_for(model)
        lines = logged(lambda: results.extend([sample(engine), sample(engine)]))
        return lines, results[1], sample(engine_for(model, cuda_graphs=False))

    [line], completions, expected = gpu.run(both)
    assert line.startswith(f"LlamaForCausalLM generates without CUDA graphs, which is slower: {reason}")
    check_same(completions, expected)


def test_the_cache_and_the_copies_are_freed_for_the_training_pass(gpu):
    def measure():
        engine = engine_for(tiny.trained_adapter(tiny.shallow(max_position_embeddings=4096)))
        sample(engine, [Request([1, 7], [0])], length=3)
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        sample(engine, [Request([1, 7], range(8))], length=4000, stops=frozenset(range(12)))
        return torch.cuda.max_memory_allocated() - before, torch.cuda.memory_allocated() - before

    peak, kept = gpu.run(measure)
    assert kept < peak / 10


@pytest.mark.parametrize("most_weights_to_join", [0, 2**24])
def test_a_young_adapter_is_not_rounded_away(gpu, most_weights_to_join, monkeypatch):
    """Each weight changes by less than half a step of bf16, and all in one direction."""
    monkeypatch.setattr("grpo_lightning.policy.linears.MOST_WEIGHTS_TO_JOIN", most_weights_to_join)
    layer = torch.nn.Sequential(torch.nn.Linear(64, 8, bias=False, dtype=torch.bfloat16))
    layer[0].weight.data = torch.tensor([1.0, -1.0]).bfloat16().repeat(8, 32)
    model = get_peft_model(layer, LoraConfig(r=1, lora_alpha=1, target_modules=["0"]))
    for factor, value in ((layer[0].lora_A, 1.0), (layer[0].lora_B, 2**-10)):
        factor["default"].weight.data.fill_(value)

    def product():
        with torch.no_grad(), replaced_forwards(decoding_linears(model.cuda(), 1)):
            return model(torch.ones(1, 64, dtype=torch.bfloat16, device="cuda"))

    assert gpu.run(product).unique().tolist() == [64 * 2**-10]
