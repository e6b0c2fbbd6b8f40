"""LoRA on a 4-bit base, on bitsandbytes' CPU backend."""

import bitsandbytes as bnb
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from grpo_lightning import GRPOModule, Objective, RewardModel
from grpo_lightning.callbacks import HFExport
from grpo_lightning.engines import VLLMEngine
from grpo_lightning.policy.paths import FAST
from grpo_lightning.policy.quantization import prepare_for_training
from tests import tiny
from tests.ranks import RankFailure, on_ranks, spread
from tests.runs import TOLERANCE, assert_identical, fit, grpo, hashed, saving, update_error, weights

OBJECTIVE = Objective(beta=0.1, num_iterations=2)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.saved(tiny.model(hidden_size=64, intermediate_size=128), tmp_path_factory.mktemp("base"))


def qlora(base, **options):
    defaults = {"peft_config": tiny.lora(), "quantization_config": tiny.FOUR_BITS, "objective": OBJECTIVE}
    return grpo(base, **defaults | options)


def quantized(base):
    return AutoModelForCausalLM.from_pretrained(base, quantization_config=BitsAndBytesConfig(**tiny.FOUR_BITS))


@pytest.mark.parametrize("checkpointing", [False, True])
def test_it_trains_as_lora_on_the_rounded_weights_does_and_the_base_never_changes(base, checkpointing):
    rounded = AutoModelForCausalLM.from_pretrained(base)
    for name, layer in quantized(base).named_modules():
        if isinstance(layer, bnb.nn.Linear4bit):
            whole = bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
            rounded.get_submodule(name).weight.data = whole
    expected = grpo(rounded, peft_config=tiny.lora(), objective=OBJECTIVE)
    module = qlora(base, gradient_checkpointing=checkpointing)
    start, frozen = weights(module.model), weights(module.model, trainable=False)
    for one in (expected, module):
        fit(one, max_steps=4)
    assert update_error(start, weights(module.model), weights(expected.model)) < TOLERANCE
    assert module._policy.path is FAST
    assert torch.uint8 in {weight.dtype for weight in frozen.values()}
    assert_identical(weights(module.model, trainable=False), frozen)


def test_checkpoints_hold_only_the_adapter_and_resume_exactly(base):
    unbroken, resumed = qlora(base, quantization_config=BitsAndBytesConfig(**tiny.FOUR_BITS)), qlora(base)
    fit(unbroken, max_steps=3, **saving(every_n_train_steps=1))
    assert all("lora_" in name for name in torch.load("saved/1.ckpt", weights_only=True)["state_dict"])
    fit(resumed, ckpt_path="saved/1.ckpt", max_steps=3)
    assert_identical(weights(resumed.model), weights(unbroken.model))
    loaded = GRPOModule.load_from_checkpoint("saved/3.ckpt", rewards=[hashed])
    for trainable in (True, False):
        assert_identical(weights(loaded.model, trainable), weights(unbroken.model, trainable))


def test_the_export_loads_and_trains_on(base):
    module = qlora(base)
    fit(module, callbacks=[HFExport("export")])
    ids = torch.tensor([[1, 7, 8, 9]])
    exported = PeftModel.from_pretrained(quantized(base), "export")
    prepare_for_training(exported)  # Or, on some CPUs, bitsandbytes would multiply in bf16.
    torch.testing.assert_close(exported(ids).logits, module.model.eval()(ids).logits)
    kl = fit(qlora("export", peft_config=None)).logger["kl"]
    assert kl[0] == pytest.approx(0, abs=1e-6)
    assert kl[1] > 1e-4


@pytest.mark.parametrize("strategy", ["ddp", "zero2"])
def test_two_ranks_end_where_one_does(base, strategy):
    def run(**options):
        module = qlora(base)
        fit(module, **options)
        return weights(module.model)

    for trained in on_ranks(lambda: run(**spread(strategy))):
        assert update_error(weights(qlora(base).model), trained, run()) < TOLERANCE


@pytest.mark.parametrize("strategy", ["zero3", "fsdp2"])
def test_sharding_is_refused(base, strategy):
    with pytest.raises(RankFailure, match="cannot shard quantized weights"):
        on_ranks(lambda: fit(qlora(base), **spread(strategy)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"peft_config": None}, "Quantized weights cannot be trained"),
        ({"quantization_config": {"load_in_4bits": True}}, r"has no \['load_in_4bits'\]"),
        ({"quantization_config": {"load_in_8bit": True}}, "with `load_in_4bit`"),
        ({"quantization_config": "nf4"}, "must be a BitsAndBytesConfig"),
        ({"model_init_kwargs": {"quantization_config": tiny.FOUR_BITS}}, "Give it once"),
    ],
)
def test_bad_options(base, options, message):
    with pytest.raises(ValueError, match=message):
        fit(qlora(base, **options))


def test_it_is_never_merged_into(base):
    with pytest.raises(ValueError, match="would round the adapter away"):
        fit(qlora(base), callbacks=[HFExport("export", merge=True)])


def test_vllm_is_told_which_files_hold_the_base(base):
    engine = VLLMEngine()
    module = qlora(base, engine=engine, model_init_kwargs={"revision": "v2", "cache_dir": "hub"})
    engine._device = torch.device("cpu")
    engine.locate_base(module._models.source.base_options)
    options = engine._options(module.model, torch.float32)
    assert (options["model"], options["revision"], options["download_dir"]) == (base, "v2", "hub")
    engine.locate_base({"subfolder": "final"})
    with pytest.raises(ValueError, match="cannot load a model from a `subfolder`"):
        engine._options(module.model, torch.float32)


def test_a_reward_model_may_have_8_bits(classifier_folder):
    options = {"quantization_config": BitsAndBytesConfig(load_in_8bit=True)}
    classifier = RewardModel(classifier_folder, model_init_kwargs=options).load()
    assert isinstance(classifier.model.layers[0].mlp.up_proj, bnb.nn.Linear8bitLt)
