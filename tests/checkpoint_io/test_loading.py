"""GRPOModule.load_from_checkpoint. Sharded checkpoints are covered beside their exports."""

from pathlib import Path

import pytest
import torch

from grpo_lightning import GRPOModule, Objective, RewardModel
from tests import tiny
from tests.runs import SAMPLING, assert_identical, fit, grpo, hashed, weights


def load(**options):
    return GRPOModule.load_from_checkpoint("stopped.ckpt", rewards=[hashed], **options)


@pytest.mark.parametrize("kind", ["full", "fresh", "built adapter", "partly frozen"])
def test_the_module_comes_back_with_its_options(kind, model_folder):
    options = {"objective": Objective(beta=0.1, loss_type="grpo"), "seed": 7, "model": model_folder}
    if kind == "fresh":
        options["peft_config"] = tiny.lora(modules_to_save=["lm_head"])
    elif kind != "full":
        base = grpo(model_folder).model
        base.lm_head.requires_grad_(False)
        options["model"] = tiny.trained_adapter(base) if kind == "built adapter" else base
    module = grpo(**options)
    fit(module).save_checkpoint("stopped.ckpt")

    loaded = load()
    assert_identical(loaded.model.state_dict(), module.model.state_dict())
    assert weights(loaded.model).keys() == weights(module.model).keys()
    assert (loaded.objective, loaded.sampling, loaded.seed) == (options["objective"], SAMPLING, 7)
    assert load(seed=8).seed == 8


def test_it_continues_a_run_exactly(model_folder):
    options = {"objective": Objective(beta=0.1), "optimizer": None, "learning_rate": 0.01}
    unbroken = grpo(model_folder, **options)
    fit(unbroken, max_steps=4)
    fit(grpo(model_folder, **options)).save_checkpoint("stopped.ckpt")
    loaded = load()
    fit(loaded, max_steps=4, ckpt_path="stopped.ckpt")
    assert_identical(weights(loaded.model), weights(unbroken.model))


def test_secrets_permissions_and_reward_models_stay_out(model_folder, classifier_folder):
    init_kwargs = {"token": "hf_secret", "trust_remote_code": True, "dtype": torch.float32}
    fit(grpo(model_folder, [RewardModel(classifier_folder)], model_init_kwargs=init_kwargs)).save_checkpoint(
        "stopped.ckpt"
    )
    checkpoint = torch.load("stopped.ckpt", weights_only=True)
    assert checkpoint["hyper_parameters"]["model_init_kwargs"] == {"dtype": "float32"}
    assert b"hf_secret" not in Path("stopped.ckpt").read_bytes()
    assert all(name.startswith("model.") for name in checkpoint["state_dict"])


def test_what_is_missing_or_wrong_is_named():
    module = grpo()
    fit(module).save_checkpoint("stopped.ckpt")
    built = {"model": tiny.shallow(), "tokenizer": tiny.tokenizer()}
    assert_identical(weights(load(**built).model), weights(module.model))
    with pytest.raises(TypeError, match="rewards="):
        GRPOModule.load_from_checkpoint("stopped.ckpt")
    with pytest.raises(ValueError, match="built in memory"):
        load()
    with pytest.raises(ValueError, match=r"does not fit.*lora_A"):
        load(**built, peft_config=tiny.lora())

    Path("stopped.ckpt").write_bytes(Path("stopped.ckpt").read_bytes()[:5000])
    with pytest.raises(ValueError, match="damaged"):
        load()
    Path("stopped.ckpt").unlink()
    with pytest.raises(FileNotFoundError, match="no checkpoint at"):
        load()


def test_an_adapter_is_never_put_on_another_base_unnoticed(model_folder):
    merged = tiny.trained_adapter(grpo(model_folder).model).merge_and_unload()
    fit(grpo(merged, peft_config=tiny.lora())).save_checkpoint("stopped.ckpt")
    with pytest.raises(ValueError, match="other base weights"):
        load()
    with pytest.warns(UserWarning, match="other base weights"):
        fit(grpo(model_folder, peft_config=tiny.lora()), ckpt_path="stopped.ckpt")
