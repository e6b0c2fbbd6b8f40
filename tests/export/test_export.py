"""An export is the model that was trained, as its users will load it."""

import random
import re
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    GenerationConfig,
    LlamaForCausalLM,
)

from grpo_lightning.callbacks import HFExport
from grpo_lightning.export.read_back import ExportError
from tests import chats, tiny
from tests.callbacks.test_hf_export import export_command, logits
from tests.ranks import on_ranks, spread
from tests.runs import fit, grpo

pytestmark = pytest.mark.filterwarnings("error:The export in", "error:The base's")

OPTIONS = {
    "init_lora_weights": [True, "gaussian", "pissa", "pissa_niter_2", "olora"],
    "use_rslora": [False, True],
    "use_dora": [False, False, True],
    "rank_pattern": [{}, {"v_proj": 2, "c_attn": 2}],
    "alpha_pattern": [{}, {"v_proj": 3}],
    "modules_to_save": [None, None, ["lm_head"]],
}


def reloaded(folder, kind=AutoModelForCausalLM):
    if Path(folder, "adapter_config.json").exists():
        return PeftModel.from_pretrained(kind.from_pretrained("base"), folder, strict_adapter_check="error")
    return kind.from_pretrained(folder)


def assert_reloads(folder, trained, kind=AutoModelForCausalLM):
    assert torch.allclose(logits(reloaded(folder, kind)), logits(trained), atol=2e-4)


@pytest.mark.parametrize("seed", range(16))
def test_any_export_reloads_to_the_trained_logits(seed):
    draw = random.Random(seed)
    family = ["llama", "qwen2", "gpt2", "gemma3_text"][seed % 4]
    options = {name: draw.choice(values) for name, values in OPTIONS.items()}
    if family == "gpt2" and options["init_lora_weights"] == "olora":
        options["init_lora_weights"] = "pissa"  # PEFT's OLoRA does not take its transposed weights.
    module = grpo(tiny.saved(tiny.model(family), "base"), peft_config=tiny.lora(**options))
    fit(module, max_steps=1, callbacks=[HFExport("adapter"), HFExport("merged", merge=True)]).save_checkpoint("a.ckpt")
    export_command("--ckpt_path", "a.ckpt", "--dirpath", "offline")
    assert not torch.allclose(logits(module.model), logits(reloaded("base")), atol=0.01)
    for folder in ("adapter", "merged", "offline"):
        assert_reloads(folder, module.model)


def test_an_adapter_on_experts_reloads():
    module = grpo(tiny.saved(tiny.model("mixtral"), "base"), peft_config=tiny.lora(lora_dropout=0.0))
    fit(module, max_steps=1, callbacks=[HFExport("adapter"), HFExport("merged", merge=True)])
    assert_reloads("adapter", module.model)
    assert_reloads("merged", module.model)


@pytest.mark.parametrize("family", tiny.TOWERS)
@pytest.mark.parametrize("lora", [None, tiny.lora()], ids=["full", "lora"])
def test_it_acts_on_the_class_that_servers_build(family, lora):
    module = grpo(tiny.saved(tiny.with_tower(family), "base"), peft_config=lora)
    Path("base/preprocessor_config.json").write_text("{}")
    fit(module, max_steps=1, callbacks=[HFExport("out")])
    assert_reloads("out", module.model, AutoModelForImageTextToText)
    assert list(Path("out").glob("*processor_config.json"))


@pytest.mark.parametrize("options", [{}, {"target_modules": r"model\..*\.up_proj", "init_lora_weights": "pissa"}])
def test_so_does_an_adapter_that_was_trained_on_the_language_model_alone(options):
    base = AutoModelForCausalLM.from_pretrained(tiny.saved(tiny.with_tower("qwen3_5"), "base"))
    module = grpo(base, peft_config=tiny.lora(**options))
    fit(module, max_steps=1, callbacks=[HFExport("out")])
    assert_reloads("out", module.model, AutoModelForImageTextToText)


@pytest.mark.parametrize("strategy", [None, "fsdp2"])
def test_an_adapter_on_tied_embeddings_reloads_even_if_sharding_untied_it(strategy):
    folder = tiny.saved(tiny.shallow(tie_word_embeddings=True), "base")
    lora = tiny.lora(target_modules=["v_proj", "embed_tokens"], ensure_weight_tying=True)

    def train(**options):
        fit(grpo(folder, peft_config=lora), callbacks=[HFExport("out"), HFExport("merged", merge=True)], **options)

    assert (on_ranks(partial(train, **spread(strategy))) if strategy else [train()])[0] is None
    assert_reloads("out", reloaded("merged"))


def test_a_merge_keeps_what_bf16_would_round_away_and_says_what_less_costs():
    options = {"peft_config": tiny.narrow_lora(), "model_init_kwargs": {"dtype": "bfloat16"}}
    module = grpo(tiny.saved(tiny.shallow().bfloat16(), "base"), optimizer=None, learning_rate=1e-4, **options)
    exports = [HFExport("wide", merge=True), HFExport("narrow", merge=True, dtype="bfloat16")]
    with pytest.warns(UserWarning, match="of the size of what the adapter had learned") as said:
        fit(module, precision="bf16-mixed", callbacks=exports)
    layers = {name: layer for name, layer in module.model.get_base_model().named_modules() if hasattr(layer, "lora_A")}
    learned = torch.cat([layer.get_delta_weight("default").flatten() for layer in layers.values()])

    def lost(merged):
        changes = [merged.get_submodule(name).weight.float() - layer.weight for name, layer in layers.items()]
        return ((torch.cat([change.flatten() for change in changes]) - learned).norm() / learned.norm()).item()

    [share] = [float(found[1]) / 100 for one in said if (found := re.search(r"error of ([\d.]+)%", str(one.message)))]
    assert (reloaded("wide").dtype, reloaded("narrow").dtype) == (torch.float32, torch.bfloat16)
    assert lost(reloaded("wide")) < 1e-3
    assert lost(reloaded("narrow")) == pytest.approx(share, abs=1e-3)
    assert share > 0.5
    assert module.model.config.dtype == torch.bfloat16


@pytest.mark.parametrize("lora", [None, tiny.narrow_lora()], ids=["full", "lora"])
def test_it_has_the_template_and_the_stop_tokens_of_training(lora):
    words, source = chats.tokenizer(), chats.template(end="<over>", opening="{{ 'Hm' if thinks is not false }}")
    chats.model_for(words).save_pretrained("base")
    words.save_pretrained("base")
    run = chats.talk(
        words,
        [[chats.user("Hello")]],
        "Hi<over>",
        callbacks=[HFExport("out")],
        module={"model": "base", "tokenizer": words, "peft_config": lora},
        chat_template_kwargs={"chat_template": source, "thinks": False},
    )
    run.trainer.save_checkpoint("a.ckpt")
    export_command("--ckpt_path", "a.ckpt", "--dirpath", "offline", "--tokenizer", "base")
    for folder in ("out", "offline"):
        exported, chat = AutoTokenizer.from_pretrained(folder), [chats.user("Hello")]
        render = partial(exported.apply_chat_template, chat, add_generation_prompt=True, tokenize=False)
        assert (render(), render(thinks=True)) == (run.prompt, f"{run.prompt}Hm")
        assert exported.decode(GenerationConfig.from_pretrained(folder).eos_token_id) == "<eos><over>"
    assert words.chat_template == chats.template()
    assert run.module.model.generation_config.eos_token_id == words.eos_token_id


def test_a_generation_config_that_transformers_would_not_save_does_not_lose_the_model():
    module = grpo()
    module.model.generation_config.temperature = 0.6
    fit(module, callbacks=[HFExport("out")])
    assert GenerationConfig.from_pretrained("out").temperature == 0.6


def test_a_wrong_export_does_not_replace_the_earlier_one(monkeypatch):
    fit(earlier := grpo(), callbacks=[HFExport("out")])
    save = LlamaForCausalLM.save_pretrained

    def save_rounded(model, folder):
        save(model, folder, state_dict={name: x.bfloat16().float() for name, x in model.state_dict().items()})

    monkeypatch.setattr(LlamaForCausalLM, "save_pretrained", save_rounded)
    with pytest.raises(ExportError, match=r"has other values when it is loaded\. It is in out/unverified"):
        fit(grpo(), max_steps=1, callbacks=[HFExport("out")])
    assert_reloads("out", earlier.model)
    assert Path("out/unverified/model.safetensors").exists()


@pytest.mark.parametrize("lora", [None, tiny.lora()], ids=["full", "lora"])
def test_a_layer_that_no_loader_would_build_is_noticed(lora):
    model = tiny.shallow()
    model.model.layers[0].mlp.extra = torch.nn.Linear(48, 48)
    with pytest.raises(ExportError, match="not where a loader looks"):
        fit(grpo(model, peft_config=lora), callbacks=[HFExport("out")])


def test_a_base_that_was_changed_in_memory_is_reported():
    base = AutoModelForCausalLM.from_pretrained(tiny.saved(tiny.shallow(), "base"))
    merged = tiny.trained_adapter(base).merge_and_unload()
    vars(merged).pop("peft_config", None)
    with warnings.catch_warnings(), pytest.warns(UserWarning, match="only on the base as you changed it"):
        fit(grpo(merged, peft_config=tiny.lora()), callbacks=[HFExport("out")])


def test_fast_pissa_without_its_base_on_disk_is_refused_before_training():
    module = grpo(peft_config=tiny.lora(init_lora_weights="pissa_niter_2"))
    with pytest.raises(ValueError, match="merge=True"):
        fit(module, callbacks=[HFExport("out")])
    assert module.global_step == 0


def test_loading_it_onto_the_language_model_alone_is_an_error_and_not_the_base():
    module = grpo(tiny.saved(tiny.with_tower("qwen3_5"), "base"), peft_config=tiny.narrow_lora())
    fit(module, max_steps=1, callbacks=[HFExport("out")])
    with pytest.raises(ValueError, match="not found in the base model"):
        reloaded("out")
