"""Fast paths are checked, and give way with one log line."""

import random
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

from grpo_lightning.policy import flash, packed, tree_attention
from grpo_lightning.policy.attention import Attention
from grpo_lightning.policy.paths import FAST, PLAIN, UNCACHED, choose_path
from grpo_lightning.policy.policy import Policy
from grpo_lightning.policy.types import Group
from tests import oracle, tiny
from tests.ranks import on_ranks, spread
from tests.runs import fit, grpo


@pytest.fixture
def lines(caplog):
    return lambda: [record.getMessage() for record in caplog.records if record.name.startswith("grpo_lightning")]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", tiny.FAST_FAMILIES)
def test_families_that_stay_on_the_fast_path(family, dtype, lines):
    assert choose_path(tiny.model(family).to(dtype)) is FAST
    assert lines() == []


@pytest.mark.parametrize("family", tiny.PLAIN_FAMILIES)
def test_the_others_say_so_once_in_a_run(family, lines):
    fit(grpo(tiny.model(family)))
    [line] = lines()
    assert "takes the slower plain path" in line


def test_a_layer_that_mixes_tokens_outside_attention_is_caught(lines):
    model = tiny.model()

    def leak(_, __, output):
        return output + 0.01 * output.cumsum(1)

    model.model.layers[0].mlp.register_forward_hook(leak)
    assert choose_path(model) is UNCACHED
    assert "with no cache" in lines()[0]


@pytest.mark.parametrize("window", [40, 4096])
def test_a_window_that_attention_is_not_told_of_is_caught_however_long(window):
    model = tiny.model("qwen2", use_sliding_window=True, sliding_window=window, max_window_layers=0)
    assert choose_path(model) is FAST
    for layer in model.model.layers:
        layer.self_attn.sliding_window = None
    assert choose_path(model) is PLAIN


@pytest.mark.parametrize("family", tiny.FAST_FAMILIES)
@pytest.mark.parametrize("seed", range(3))
def test_packed_groups_of_any_shape_have_the_logprobs_of_single_rows(family, seed):
    draw, model = random.Random(seed), tiny.model(family).eval()

    def tokens():
        """Of few words, so that many begin alike."""
        return [9] * draw.choice([0, 0, 7]) + draw.choices(range(6, 9), k=draw.choice([1, 2, 5, 6, 30]))

    groups = [Group(tokens(), [tokens() for _ in range(draw.randint(1, 4))]) for _ in range(draw.randint(1, 4))]
    expected = [oracle.logprobs(model, group.prompt, own, 0.7) for group in groups for own in group.completions]
    torch.testing.assert_close(
        Policy(model).logprobs(groups, 0.7).logprobs, torch.cat(expected).float(), atol=1e-4, rtol=0
    )


def test_a_prompt_is_computed_once_and_the_head_sees_only_completions(monkeypatch):
    monkeypatch.setattr("grpo_lightning.policy.head.CPU_CHUNK_LOGITS", 4 * len(tiny.VOCABULARY))
    model = tiny.model()
    policy, trunk, head = Policy(model), [], []
    assert policy.path is FAST
    model.model.layers[0].register_forward_hook(lambda _, inputs, __: trunk.append(inputs[0].shape[:2].numel()))
    model.lm_head.register_forward_hook(lambda _, inputs, __: head.append(inputs[0].shape[:2].numel()))
    policy.logprobs([Group([7] * 20, [[8] * 2, [9] * 5]), Group([6] * 3, [[8] * 3])], 1.0)
    assert trunk == [20 + 1 + 4 + 3 + 2]
    assert head == [4, 3, 3]


@pytest.mark.parametrize("strategy", [None, "zero3", "fsdp2"])
def test_a_shortcut_whose_values_agree_but_whose_gradient_does_not_gives_way(strategy, monkeypatch):
    def attend(self, query, key, value, *options):
        return self.by_sequence(query, key.detach(), value.detach(), *options)

    def path_taken():
        fit(module := grpo(), max_steps=1, **spread(strategy) if strategy else {})
        return module._policy.path

    monkeypatch.setattr(tree_attention.TreeAttention, "attend", attend)
    assert (on_ranks(path_taken)[0] if strategy else path_taken()) == PLAIN


def test_the_model_is_left_as_it_was():
    model = tiny.model()
    fit(grpo(model, gradient_checkpointing=True))
    assert model.config._attn_implementation == "sdpa"
    assert all(module.training and "forward" not in vars(module) for module in model.modules())


def flash_varlen(query, key, value, query_starts, key_starts, max_queries, max_keys, *, scale, window_size, **options):
    """What torch documents for its GPU kernel, spelled out. Before torch 2.12, it shared key heads unasked."""
    enable_gqa = options.get("enable_gqa", torch.__version__ < "2.12")
    outputs, log_masses = [], []
    for (first, last), (start, end) in zip(pairwise(query_starts), pairwise(key_starts), strict=True):
        assert last - first <= max_queries
        assert end - start <= max_keys
        distance = torch.arange(end - start)[first - last :, None] - torch.arange(end - start)
        visible = (distance >= -window_size[1]) & ((distance <= window_size[0]) | (window_size[0] < 0))
        inputs = [tensor.transpose(0, 1) for tensor in (query[first:last], key[start:end], value[start:end])]
        outputs.append(F.scaled_dot_product_attention(*inputs, visible, scale=scale, enable_gqa=enable_gqa))
        scores = scale * inputs[0] @ inputs[1].repeat_interleave(len(inputs[0]) // len(inputs[1]), 0).mT
        log_masses.append(scores.detach().masked_fill(~visible, -torch.inf).logsumexp(-1))
    output = torch.cat(outputs, 1).transpose(0, 1)
    return (output, torch.cat(log_masses, 1)) if options.get("return_aux") else output


@pytest.mark.parametrize("has_sinks", [False, True])
@pytest.mark.parametrize("window", [None, 4])
@pytest.mark.parametrize("seed", range(8))
def test_every_way_to_attend_in_a_packed_row_gives_the_same_values_and_gradients(seed, window, has_sinks, monkeypatch):
    draw = random.Random(seed)
    monkeypatch.setattr(flash, "varlen_attn", flash_varlen)
    monkeypatch.setattr(tree_attention, "CPU_BLOCK_KEYS", draw.choice([7, 256, 1000]))

    def tokens():
        return [0] * draw.choice([0, 1, 40]) + draw.choices(range(2), k=draw.choice([1, 2, 9, 70, 600]))

    groups = [Group(tokens(), [tokens() for _ in range(draw.randint(0, 3))]) for _ in range(draw.randint(1, 3))]
    row, generator = packed.PackedRow(groups, torch.device("cpu")), torch.Generator().manual_seed(seed)
    *inputs, gradient = (
        torch.randn(1, row.token_ids.shape[1], heads, 8, generator=generator).transpose(1, 2).requires_grad_()
        for heads in (4, 2, 2, 4)
    )

    def results(attend):
        output = attend(*inputs, Attention(0.4, window, *sinks))
        return output, *torch.autograd.grad(output, inputs + sinks, gradient)

    sinks = [torch.randn(4, generator=generator, requires_grad=True)] * has_sinks
    for attend in (row.attend, row.attention.in_one_launch):
        torch.testing.assert_close(results(attend), results(row.attention.by_sequence), atol=1e-4, rtol=0)
