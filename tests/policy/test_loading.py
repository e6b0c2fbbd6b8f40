import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel, PromptTuningConfig
from transformers import AutoModelForCausalLM

from grpo_lightning import Objective
from tests import tiny
from tests.runs import assert_identical, fit, grpo, weights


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
