import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel, PromptTuningConfig
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from grpo_lightning import GRPOModule, Objective
from grpo_lightning.callbacks import HFExport
from tests import tiny
from tests.ranks import RankFailure, on_ranks, spread, whole_weights
from tests.runs import TOLERANCE, assert_identical, fit, grpo, hashed, prompts, saving, update_error, weights


@pytest.fixture
def adapter_folder(model_folder):
    tiny.trained_adapter(AutoModelForCausalLM.from_pretrained(model_folder)).save_pretrained("adapter")
    return "adapter"


def test_a_saved_adapter_trains_on_as_the_built_one_does(adapter_folder):
    saved, built = (grpo(model, objective=Objective(beta=0.1)) for model in (adapter_folder, tiny.trained_adapter()))
    fit(saved)
    fit(built)
    assert_identical(weights(saved.model), weights(built.model))


def test_nothing_to_train_is_an_error(model_folder, adapter_folder):
    frozen_adapter = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model_folder), adapter_folder)
    for model in (frozen_adapter, tiny.model().requires_grad_(False)):
        with pytest.raises(ValueError, match=r"Nothing to train.*is_trainable=True"):
            grpo(model)


def test_a_second_adapter_and_virtual_tokens_are_refused(adapter_folder):
    with pytest.raises(ValueError, match="already has an adapter"):
        fit(grpo(adapter_folder, peft_config=tiny.lora()))
    with pytest.raises(ValueError, match="virtual tokens"):
        grpo(peft_config=PromptTuningConfig(num_virtual_tokens=2))


def test_weights_saved_in_bf16_load_in_fp32_unless_asked_otherwise():
    tiny.model().bfloat16().save_pretrained("half")
    assert grpo("half").model.dtype == torch.float32
    model = grpo("half", model_init_kwargs={"dtype": "auto", "attn_implementation": "eager"}).model
    assert (model.dtype, model.config._attn_implementation) == (torch.bfloat16, "eager")


def test_a_missing_folder_is_named():
    with pytest.raises(FileNotFoundError, match=r"no folder '\./absent'"):
        fit(grpo("./absent"))


def test_remote_code_runs_only_when_asked_for(model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr("builtins.input", lambda *_: "y")
    folder, marker = Path(shutil.copytree(model_folder, "custom")), tmp_path / "ran"
    (folder / "custom.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        f"open({str(marker)!r}, 'w').close()\n"
        "class Config(LlamaConfig):\n    model_type = 'custom_llama'\n"
        "class Model(LlamaForCausalLM):\n    config_class = Config\n"
    )
    classes = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "custom_llama", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))

    with pytest.raises(ValueError, match="trust_remote_code=True"):
        fit(grpo(folder))
    assert not marker.exists()
    assert fit(grpo(folder, trust_remote_code=True)).global_step == 2
    assert marker.exists()


def edit_weights(file, change):
    save_file(change(load_file(file)), file, {"format": "pt"})


def assert_same_logits(first, second):
    tokens = torch.tensor([[1, 7, 8, 9, 10]])
    assert torch.allclose(*(model.eval()(input_ids=tokens).logits for model in (first, second)), atol=1e-5)


CHANGES = {
    "renamed": lambda weights: {name.replace(".mlp.", ".wrapped.mlp."): x for name, x in weights.items()},
    "missing": lambda weights: dict(list(weights.items())[:-1]),
    "unused": lambda weights: weights | {next(iter(weights)) + "_more": torch.ones(1)},
}


@pytest.mark.parametrize("change", CHANGES)
def test_missing_or_unused_weights_are_an_error(change, adapter_folder):
    edit_weights(Path(tiny.saved(tiny.model(), "whole"), "model.safetensors"), CHANGES[change])
    edit_weights(Path(adapter_folder, "adapter_model.safetensors"), CHANGES[change])
    for folder in ("whole", adapter_folder):
        with pytest.raises(ValueError, match="the run would not start from it"):
            fit(grpo(folder))


def test_missing_weights_are_noticed_under_zero3():
    edit_weights(Path(tiny.saved(tiny.model(), "whole"), "model.safetensors"), CHANGES["renamed"])
    with pytest.raises(RankFailure, match="lacks 6 weights"):
        on_ranks(lambda: fit(grpo("whole"), **spread("zero3")).global_step)


@pytest.mark.parametrize("family", tiny.TOWERS)
def test_the_class_that_a_checkpoint_names_is_trained_without_its_tower(family):
    start = tiny.with_tower(family)
    module = grpo(tiny.saved(start, "base"))
    fit(module)
    assert type(module.model) is type(start)
    moved = [name for name, weight in module.model.named_parameters() if not weight.equal(start.get_parameter(name))]
    assert moved == list(weights(module.model))
    assert all("language_model" in name or "lm_head" in name for name in moved)


@pytest.mark.parametrize("kind", [AutoModelForCausalLM, AutoModelForImageTextToText])
def test_an_adapter_acts_whichever_class_it_was_trained_on(kind):
    base = kind.from_pretrained(tiny.saved(tiny.with_tower("qwen3_5"), "base"))
    adapter = tiny.trained_adapter(base, target_modules=["q_proj", "up_proj"])
    assert_same_logits(grpo(tiny.saved(adapter, "adapter")).model, adapter)


@pytest.mark.parametrize("lora", [None, tiny.narrow_lora()], ids=["full", "lora"])
def test_a_run_on_the_language_model_alone_continues_on_it(lora):
    """As each run of the first release on Qwen3.5 was."""
    folder = tiny.saved(tiny.with_tower("qwen3_5"), "base")
    first, continued = (
        grpo(AutoModelForCausalLM.from_pretrained(folder), peft_config=lora),
        grpo(folder, peft_config=lora, tokenizer=tiny.tokenizer()),
    )
    fit(first, **saving(every_n_train_steps=1))
    checkpoint = torch.load("saved/1.ckpt")
    del checkpoint["grpo_lightning"]["model_class"]
    checkpoint["grpo_lightning"]["format_version"] = 1
    torch.save(checkpoint, "old.ckpt")
    fit(continued, ckpt_path="old.ckpt")
    assert_identical(weights(continued.model), weights(first.model))
    opened = GRPOModule.load_from_checkpoint("old.ckpt", rewards=[hashed], optimizer=None, tokenizer=folder)
    assert weights(opened.model).keys() == weights(first.model).keys()


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"modules_to_save": ["embed_tokens", "lm_head"]}, {"trainable_token_indices": [24, 25]}],
    ids=["frozen", "saved", "tokens"],
)
def test_an_adapter_with_added_tokens(options, tied):
    base = AutoModelForCausalLM.from_pretrained(tiny.saved(tiny.shallow(tie_word_embeddings=tied), "base"))
    base.resize_token_embeddings(26, mean_resizing=False)
    adapter = tiny.trained_adapter(base, **options)
    folder = tiny.saved(adapter, "adapter", vocabulary=[*tiny.VOCABULARY, "x", "y"])
    module = grpo(folder, objective=Objective(beta=0.1))
    assert_same_logits(module.model, adapter)
    fit(module, prompts(["x+y"]), callbacks=[HFExport("out")]).save_checkpoint("last.ckpt")
    assert_same_logits(grpo("out").model, module.model)
    assert_same_logits(GRPOModule.load_from_checkpoint("last.ckpt", rewards=[hashed]).model, module.model)


@pytest.mark.parametrize("strategy", ["zero3", "fsdp2"])
def test_an_adapter_with_added_tokens_sharded(strategy):
    base = AutoModelForCausalLM.from_pretrained(tiny.saved(tiny.shallow(), "base"))
    base.resize_token_embeddings(26, mean_resizing=False)
    tiny.saved(
        tiny.trained_adapter(base, target_modules=["v_proj"]), "adapter", vocabulary=[*tiny.VOCABULARY, "x", "y"]
    )

    def train(**options):
        fit(module := grpo("adapter"), prompts(["x+y", "1"]), max_steps=1, **options)
        return whole_weights(module.model)

    sharded = on_ranks(lambda: train(**spread(strategy)))[0]
    assert update_error(weights(grpo("adapter").model), sharded, train()) < TOLERANCE


def test_an_adapter_on_tied_embeddings_has_a_reference():
    options = {"target_modules": ["q_proj", "embed_tokens"], "ensure_weight_tying": True}
    module = grpo(
        tiny.trained_adapter(tiny.shallow(tie_word_embeddings=True), **options), objective=Objective(beta=0.1)
    )
    first, second = fit(module).logger["kl"]
    assert first == pytest.approx(0, abs=1e-9)
    assert second > 1e-6


def test_an_adapter_whose_change_to_the_base_cannot_be_repeated_is_refused(model_folder):
    base = AutoModelForCausalLM.from_pretrained(model_folder)
    with pytest.raises(ValueError, match="cannot be repeated"):
        fit(grpo(tiny.saved(tiny.trained_adapter(base, init_lora_weights="pissa_niter_2"), "adapter")))


def test_constants_that_old_checkpoints_hold_are_no_unused_weights():
    file = Path(tiny.saved(tiny.model("gpt2"), "old"), "model.safetensors")
    edit_weights(file, lambda weights: weights | {"transformer.h.0.attn.masked_bias": torch.ones(())})
    assert_same_logits(grpo("old").model, tiny.model("gpt2"))


def test_targets_may_name_the_language_model_alone():
    lora = tiny.lora(target_modules=r"model\.layers\.\d+\.mlp\.down_proj")
    assert len(weights(grpo(tiny.saved(tiny.with_tower("qwen3_5"), "base"), peft_config=lora).model)) == 4
