"""Every export loads in plain transformers or PEFT, and gives the trained model's logits."""

import sys
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from grpo_lightning import GRPOModule, Objective
from grpo_lightning.callbacks import HFExport
from grpo_lightning.cli import main
from tests import tiny
from tests.ranks import on_ranks, spread, whole_weights
from tests.runs import assert_identical, fit, grpo, hashed, weights

TOKENS = torch.tensor([[1, 7, 8, 9, 10]])


@pytest.fixture
def tied():
    return tiny.saved(tiny.model(tie_word_embeddings=True), "base")


def logits(model):
    return model.eval()(input_ids=TOKENS).logits


def check_export(folder, expected, is_adapter):
    assert Path(folder, "adapter_config.json").exists() == is_adapter
    loaded = (AutoPeftModelForCausalLM if is_adapter else AutoModelForCausalLM).from_pretrained(folder)
    assert torch.allclose(logits(loaded), logits(expected), atol=1e-4)
    assert AutoTokenizer.from_pretrained(folder).encode("1+2") == tiny.tokenizer().encode("1+2")


def export_command(*arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["grpo-lightning", "export", *arguments])
        patch.setattr(sys, "path", list(sys.path))
        main()


@pytest.mark.parametrize("strategy", ["ddp", "zero2", "zero3", "fsdp2"])
@pytest.mark.parametrize("lora", [False, True])
def test_from_the_callback_and_from_a_checkpoint(strategy, lora, tied):
    def build():
        return grpo(tied, peft_config=tiny.narrow_lora() if lora else None, objective=Objective(beta=0.1))

    def train():
        module, callbacks = build(), [HFExport("plain"), HFExport("merged", merge=True, every_n_train_steps=1)]
        fit(module, callbacks=callbacks, **spread(strategy)).save_checkpoint("run/checkpoints/last.ckpt")
        return whole_weights(module.model)

    trained, expected = on_ranks(train)[0], build().model
    expected.load_state_dict(trained, strict=False)
    assert not torch.allclose(logits(expected), logits(build().model), atol=0.01)

    export_command("--ckpt_path", "run/checkpoints/last.ckpt", "--dirpath", "offline")
    export_command("--ckpt_path", "run", "--dirpath", "offline-merged", "--merge", "true")
    for folder in ("plain", "offline", "merged", "merged/step-2", "offline-merged"):
        check_export(folder, expected, is_adapter=lora and "merged" not in folder)
    loaded = GRPOModule.load_from_checkpoint("run/checkpoints/last.ckpt", rewards=[hashed])
    assert_identical(weights(loaded.model), trained)


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"modules_to_save": ["lm_head"]},
        {"use_dora": True},
    ],
    ids=str,
)
def test_merging_changes_neither_a_tied_weight_nor_the_run(options, tied):
    module, unexported = (grpo(tied, peft_config=tiny.lora(**options)) for _ in range(2))
    fit(module, callbacks=[HFExport("merged", merge=True, every_n_train_steps=1), HFExport("adapter")])
    fit(unexported)
    assert torch.equal(logits(module.model), logits(unexported.model))
    assert module.model.config.tie_word_embeddings
    check_export("merged", module.model, is_adapter=False)
    check_export("adapter", module.model, is_adapter=True)


def test_every_n_steps_counts_optimizer_steps():
    fit(grpo(), max_steps=5, accumulate_grad_batches=3, callbacks=[HFExport("out", every_n_train_steps=2)])
    assert sorted(path.name for path in Path("out").iterdir() if path.is_dir()) == ["step-2", "step-4"]


def test_an_earlier_export_is_replaced_and_other_files_stay():
    tiny.model(seed=5).save_pretrained("out", max_shard_size="10KB")
    Path("out/notes.txt").write_text("mine")
    module = grpo()
    fit(module, callbacks=[HFExport("out")])
    check_export("out", module.model, is_adapter=False)
    assert [path.name for path in Path("out").glob("model*")] == ["model.safetensors"]
    assert Path("out/notes.txt").read_text() == "mine"


@pytest.mark.parametrize("merge", [False, True])
def test_an_adapters_base_is_never_written_over(tied, merge):
    with pytest.raises(FileExistsError, match="Export to another folder"):
        fit(grpo(tied, peft_config=tiny.lora()), callbacks=[HFExport(tied, merge=merge)])
