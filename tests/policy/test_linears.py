"""The stand-ins for linear layers compute what the layers do. Tiny weights get them only once the floor is lowered."""

import random

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from grpo_lightning import Objective
from grpo_lightning._common.modes import replaced_forwards
from grpo_lightning._compat.torch import onednn_linear
from grpo_lightning.engines import Request
from grpo_lightning.policy import linears, onednn
from grpo_lightning.policy.paths import FAST, PLAIN, choose_path
from grpo_lightning.policy.policy import Policy
from grpo_lightning.policy.types import Group
from tests import tiny
from tests.engines.test_torch_engine import generate
from tests.oracle import Oracle
from tests.runs import LEARNING_RATE, SAMPLING, TOLERANCE, Recorder, fit, grpo, update_error, weights

GROUPS = [Group([1, 9, 7, 8], [[6, 7, 8], [9], [11, 12]]), Group([1, 10], [[13, 6], [7, 7, 7]])]
MODELS = {
    "full": lambda family: tiny.model(family),
    "adapter": lambda family: tiny.trained_adapter(tiny.model(family)),
    "dora": lambda family: tiny.trained_adapter(tiny.model(family), use_dora=True),
}


@pytest.fixture
def products(monkeypatch):
    calls = []
    monkeypatch.setattr(linears, "FEWEST_WEIGHTS_FOR_ONEDNN", 0)
    for user in (linears, onednn):
        monkeypatch.setattr(user, "onednn_linear", lambda *a, **k: calls.append(1) or onednn_linear(*a, **k))
    yield
    assert bool(calls) == onednn.suits(torch.zeros(1, 1))


def logprobs_and_gradient(model, **options):
    model.zero_grad()
    logprobs = Policy(model, **options).logprobs(GROUPS, 0.7).logprobs
    (logprobs * torch.linspace(-1, 2, len(logprobs))).sum().backward()
    return logprobs, torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad])


@pytest.mark.parametrize("family", ["llama", "qwen2"])
@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("recomputes", [False, True])
def test_logprobs_and_gradients_are_the_models_own(family, kind, recomputes, products, monkeypatch):
    monkeypatch.setattr("grpo_lightning.policy.head.CPU_CHUNK_LOGITS", 100)
    # The norms' stand-ins have tests of their own. Here they would only add their rounding to that of the products.
    monkeypatch.setattr("grpo_lightning.policy.packed.fused_norms", lambda model: {})
    model = MODELS[kind](family)
    expected = logprobs_and_gradient(model, fast_path=False)
    torch.testing.assert_close(logprobs_and_gradient(model, gradient_checkpointing=recomputes), expected)
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("peft_config", [None, tiny.lora()], ids=["full", "lora"])
def test_a_run_on_them_ends_at_the_oracles_weights(peft_config, products):
    recorder, objective = Recorder(), Objective(beta=0.1, num_iterations=2)
    module = grpo(tiny.model("qwen2"), [recorder], peft_config=peft_config, objective=objective)
    start, oracle = weights(module.model), Oracle(module.model, objective, SAMPLING, LEARNING_RATE)
    fit(module, max_steps=4)
    for rollout in recorder.rollouts:
        oracle.train(*rollout)
    assert module._policy.path is FAST
    assert update_error(start, weights(module.model), weights(oracle.policy)) < TOLERANCE


def test_the_check_of_the_fast_path_covers_their_gradients(products, monkeypatch):
    backward = onednn.Linear.backward
    halved = staticmethod(lambda *args: tuple(None if one is None else one / 2 for one in backward(*args)))
    assert choose_path(tiny.model()) is FAST
    monkeypatch.setattr(onednn.Linear, "backward", halved)
    assert choose_path(tiny.model()) is (PLAIN if onednn.suits(torch.zeros(1, 1)) else FAST)


@pytest.mark.parametrize("kind", MODELS)
def test_decoding_gives_what_pytorchs_products_give(kind, products):
    model, requests = MODELS[kind]("qwen2"), [Request([1, 9, 7], range(5)), Request([1, 8], range(3))]
    with torch.backends.mkldnn.flags(enabled=False):
        expected = generate(model, requests)
    for completion, other in zip(generate(model, requests), expected, strict=True):
        assert completion.token_ids == other.token_ids
        assert completion.logprobs == pytest.approx(other.logprobs, abs=1e-4)


@pytest.mark.parametrize("seed", range(10))
def test_inputs_of_any_shape_and_strides(seed, products):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    layer = nn.Linear(draw.randint(1, 40), draw.randint(1, 40), bias=seed % 2)
    # An expert that no token chose gets no rows.
    shape = [draw.randint(0, 3) for _ in range(draw.randint(0, 3))]
    inputs = torch.randn(*shape, 2 * layer.in_features, requires_grad=True)

    def results():
        outputs = layer(inputs[..., ::2])
        return outputs, torch.autograd.grad(outputs.sum(), [inputs, *layer.parameters()])

    expected = results()
    with replaced_forwards(linears.training_linears(layer)):
        torch.testing.assert_close(results(), expected)
    with replaced_forwards(linears.decoding_linears(layer, 4)), torch.no_grad():
        torch.testing.assert_close(layer(inputs[..., ::2]), expected[0])


@pytest.mark.parametrize("seed", range(5))
def test_siblings_may_be_called_in_any_order_and_on_other_inputs(seed, products):
    draw, inputs = random.Random(seed), torch.randn(2, 3, 8).unbind()
    layers = nn.ModuleDict({name: nn.Linear(8, draw.randint(1, 9)) for name in linears.SIBLINGS[0]})
    calls = [(draw.choice(list(layers.values())), draw.choice(inputs)) for _ in range(30)]
    expected = [-layer(rows) for layer, rows in calls]
    with replaced_forwards(linears.decoding_linears(layers, 3)), torch.no_grad():
        torch.testing.assert_close([layer(rows).neg_() for layer, rows in calls], expected)


def with_an_adapter_on_a_parameter():
    options = {"target_modules": [], "target_parameters": ["mlp.down_proj.weight"], "lora_dropout": 0.0}
    return tiny.trained_adapter(tiny.model(), **options)


def with_a_weight_that_a_hook_sets():
    model = tiny.model()
    layer = prune.l1_unstructured(model.model.layers[0].mlp.up_proj, "weight", 0.3)
    layer.weight_orig.data *= 3
    return model


@pytest.mark.parametrize("build", [with_an_adapter_on_a_parameter, with_a_weight_that_a_hook_sets])
def test_a_weight_that_is_changed_for_each_call_is_not_copied(build, products):
    model, requests = build(), [Request([1, 9, 7], range(3))]
    completions, expected = generate(model, requests, FAST), generate(model, requests, PLAIN)
    for completion, other in zip(completions, expected, strict=True):
        assert completion.logprobs == pytest.approx(other.logprobs, abs=1e-4)


@pytest.mark.parametrize("under_autocast", [False, True])
def test_the_check_of_the_fast_path_covers_the_copies(under_autocast, monkeypatch):
    model = tiny.model() if under_autocast else tiny.trained_adapter(tiny.model())
    with torch.autocast("cpu", torch.bfloat16, enabled=under_autocast):
        assert choose_path(model) is FAST
        copies = linears._on_copies
        monkeypatch.setattr(linears, "_on_copies", lambda layers, rows, _: copies(layers, rows, torch.neg))
        assert choose_path(model) is PLAIN
