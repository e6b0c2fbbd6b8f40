"""What VLLMWeightSync sends, whoever receives it."""

import copy
import weakref

import pytest
import torch
from safetensors.torch import load_file

from grpo_lightning.distributed.ranks import Ranks
from grpo_lightning.weight_sync.adapter import adapter_rank_limit
from grpo_lightning.weight_sync.buckets import check_finite, stream
from tests import tiny
from tests.ranks import SHARDED, RankFailure, on_ranks, spread
from tests.runs import assert_identical, fit, grpo

LIMIT = 10_000
ADAPTERS = [{}, {"use_dora": True}, {"modules_to_save": ["lm_head", "norm"]}, {"target_modules": ["embed_tokens"]}]


def buckets(model, merge=True, dtype=torch.float32):
    return stream(model, merge=merge, with_head=False, dtype=dtype, limit=LIMIT)


def sent(model, **options):
    return {name: weight.clone() for bucket in buckets(model, **options) for name, weight in bucket}


@pytest.mark.parametrize("options", ADAPTERS, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_merging_gives_pefts_weights_and_leaves_the_model_alone(options, dtype):
    model = tiny.trained_adapter(tiny.model(), **options).to(dtype)
    before = copy.deepcopy(model)
    assert_identical(sent(model, dtype=dtype), copy.deepcopy(model).merge_and_unload().state_dict())
    assert_identical(sent(model, merge=False, dtype=dtype), tiny.model().to(dtype).state_dict())
    assert_identical(model.state_dict(), before.state_dict())


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_weights_are_named_and_shaped_as_in_a_checkpoint(family):
    """transformers fuses experts as it loads them."""
    folder = tiny.saved(tiny.model(family), "base")
    assert_identical(sent(grpo(folder).model), load_file("base/model.safetensors"))


def test_a_tied_head_travels_only_once_an_adapter_has_parted_it():
    assert "lm_head.weight" not in sent(tiny.trained_adapter(tiny.model("qwen2")))
    parted = sent(tiny.trained_adapter(tiny.model("qwen2"), target_modules=["lm_head"]))
    assert torch.equal(parted["model.embed_tokens.weight"], tiny.model("qwen2").lm_head.weight)
    assert not torch.equal(parted["lm_head.weight"], parted["model.embed_tokens.weight"])


@pytest.mark.parametrize("strategy", SHARDED)
@pytest.mark.parametrize("lora", [False, True])
def test_a_sharded_model_is_never_whole_on_a_rank(strategy, lora):
    def most_bytes_at_once():
        module = grpo(tiny.model(num_hidden_layers=6), peft_config=tiny.narrow_lora() if lora else None)
        fit(module, max_steps=1, accumulate_grad_batches=1, **spread(strategy))
        seen, most = [], 0
        for bucket in buckets(module.model):
            seen += [(weakref.ref(weight.untyped_storage()), weight.nbytes) for _, weight in bucket]
            gathered = sum(p.nbytes for p in module.model.parameters() if type(p) is torch.nn.Parameter)
            most = max(most, gathered + sum(size for storage, size in seen if storage() is not None))
        return most, sum(size for _, size in seen)

    most, total = on_ranks(most_bytes_at_once)[0]
    assert 0 < most <= 2 * LIMIT < total / 8


def test_weights_that_are_not_finite_on_one_rank_are_refused_on_all():
    def poison():
        module = grpo()
        run = fit(module, max_steps=1, **spread("zero3"))
        if run.global_rank == 1:
            module.model.lm_head.weight.ds_tensor.data[0] = torch.nan
        check_finite(dict(module.model.named_parameters()), torch.float32, Ranks.of(run))

    with pytest.raises(RankFailure) as raised:
        on_ranks(poison)
    assert str(raised.value).count("`lm_head.weight` is not finite") == 2

    model = tiny.model()
    model.lm_head.weight.data[0, 0] = 1e5
    with pytest.raises(FloatingPointError, match="float16"):
        check_finite(dict(model.named_parameters()), torch.float16, Ranks())


@pytest.mark.parametrize(
    ("options", "limit"),
    [({}, 8), ({"r": 9}, 16), ({"rank_pattern": {"q_proj": 20}}, 32), ({"target_modules": ["lm_head"]}, None)]
    + [(options, None) for options in (*ADAPTERS[1:], {"bias": "all"}, {"init_lora_weights": "pissa"})],
    ids=str,
)
def test_which_adapters_vllm_takes(options, limit):
    assert adapter_rank_limit(tiny.trained_adapter(tiny.model(attention_bias=True), **options)) == limit
