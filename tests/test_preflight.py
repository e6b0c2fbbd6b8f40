"""Bad input is refused before the weights are loaded, with the cause and the fix."""

import os
from unittest import mock

import pytest
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from torch.utils.data import DataLoader

from grpo_lightning import Objective, PromptDataModule, Sampling
from grpo_lightning.engines import VLLMEngine, VLLMServerEngine
from tests import tiny
from tests.runs import fit, grpo, prompts, trainer


@pytest.fixture(autouse=True)
def _no_weights(monkeypatch):
    monkeypatch.setattr("transformers.AutoModelForCausalLM.from_pretrained", lambda *_, **__: pytest.fail("Too late."))


def needs_answer(completions, answer):
    return answer


@pytest.mark.parametrize(
    ("module", "data", "options", "message"),
    [
        ({}, {"train": [{"question": "1"}]}, {}, r"no `prompt` column.* are `question`. Set `prompt_column`"),
        ({}, {"train": []}, {}, "`train` has no prompts"),
        ({}, {"val": []}, {}, "`val` has no prompts"),
        ({}, {"train": ["1", "2" * 120]}, {}, "row 1 .* 121 tokens, and .* 128 positions leave 120"),
        ({}, {"val": ["2" * 120]}, {}, "`val`, row 0 .* too long"),
        ({"tokenizer": tiny.tokenizer(chat_template=None)}, {"train": [tiny.chat("1")]}, {}, "no chat template"),
        ({"rewards": [needs_answer]}, {}, {}, "`needs_answer` cannot be called: .*'answer'"),
        ({"val_every_n_steps": 2}, {}, {}, "needs held-out prompts"),
        ({"val_every_n_steps": 2}, {"val": ["1"]}, {"val_check_interval": 2}, "not both"),
        ({"warmup_ratio": 0.1}, {}, {"max_epochs": -1}, "Set `max_steps` or `max_epochs`"),
        ({}, {}, {"limit_train_batches": 3}, "multiple of `accumulate_grad_batches`"),
        ({}, {}, {"overfit_batches": 1}, "only a few prompts"),
        ({}, {}, {"callbacks": [GradientAccumulationScheduler({0: 2})], "accumulate_grad_batches": 1}, "Remove Grad"),
    ],
)
def test_a_run_that_cannot_work(model_folder, module, data, options, message):
    with pytest.raises(ValueError, match=message):
        fit(grpo(model_folder, **module), prompts(**data), **options)


def test_a_dataloader_is_refused_with_the_fix(model_folder):
    with pytest.raises(TypeError, match=r"datamodule=PromptDataModule\(train="):
        trainer(max_steps=1).fit(grpo(model_folder), DataLoader(tiny.PROMPTS))


def test_validation_needs_prompts(model_folder):
    with pytest.raises(ValueError, match="nothing to validate on"):
        trainer().validate(grpo(model_folder), datamodule=prompts())


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (grpo, {"sampling": Sampling(num_generations=1)}, "at least 2, not 1. GRPO learns by comparing"),
        (Sampling, {"max_completion_length": 0}, "at least 1"),
        (Sampling, {"temperature": 0}, "above 0"),
        (Sampling, {"temperature": float("nan")}, "finite"),
        (Sampling, {"top_p": 1.5}, "at most 1"),
        (Sampling, {"top_k": 2.5}, "integer"),
        (Objective, {"loss_type": "ppo"}, "one of 'grpo', 'dr_grpo', 'dapo'"),
        (Objective, {"scale_rewards": "rank"}, "one of"),
        (Objective, {"beta": -1}, "at least 0"),
        (Objective, {"beta": "0.1"}, "not '0.1'"),
        (Objective, {"num_iterations": 0}, "at least 1"),
        (Objective, {"mask_truncated_completions": "no"}, "bool"),
        (Objective, {"loss_type": "sapo", "epsilon": 0.1}, "`epsilon` would have no effect: the loss is sapo"),
        (Objective, {"loss_type": "cispo", "delta": 2}, "`delta` would have no effect"),
        (Objective, {"loss_type": "cispo", "epsilon_high": 0.28}, "caps the ratio itself"),
        (Objective, {"loss_type": "vespo", "importance_sampling_level": "sequence"}, "no effect"),
        (Objective, {"loss_type": "sapo", "loss_fn": abs}, "replaces the term"),
        (Objective, {"loss_fn": "my.loss"}, "must be a function"),
        (Objective, {"vespo_k_pos": 1}, "the loss is dapo"),
        (Objective, {"delta": 1.2}, "above 1.2"),
        (Objective, {"top_entropy_quantile": 0}, "above 0"),
        (Objective, {"entropy_target": 1}, "`use_adaptive_entropy` is off"),
        (Objective, {"use_adaptive_entropy": True, "entropy_coef": 2}, "must start between"),
        (Objective, {"advantage_fn": abs, "baseline": "leave_one_out"}, "takes its place"),
        (Objective, {"multi_objective_aggregation": "normalize_then_sum", "scale_rewards": "none"}, "of its own"),
        (Sampling, {"stop_strings": "END"}, "a list of texts"),
        (Sampling, {"stop_strings": [""]}, "not empty"),
        (grpo, {"sampling": Sampling(max_tool_calling_iterations=2)}, "no effect without `tools`"),
        (grpo, {"tool_timeout": 5}, "no effect without `tools`"),
        (grpo, {"tool_concurrency": 0}, "at least 1"),
        (Objective, {"vllm_importance_sampling_correction": False, "vllm_importance_sampling_clip_max": 9}, "is off"),
        (grpo, {"engine": VLLMEngine(), "objective": Objective(loss_type="vespo")}, "token_truncate"),
        (
            grpo,
            {"engine": VLLMServerEngine(overlap=True), "objective": Objective(dynamic_sampling_rounds=1)},
            "all the prompts of a rollout to the engine at once",
        ),
        (Objective, {"betta": 0.1}, "betta"),
        (PromptDataModule, {"train": ["1"], "prompts_per_step": 0}, "at least 1"),
        (grpo, {"rewards": []}, "at least one reward"),
        (grpo, {"objective": {"beta": 0.1}}, "instance of Objective"),
        (grpo, {"seed": -1}, "at least 0"),
        (grpo, {"tokenizer": None}, "Pass `tokenizer=`"),
        (grpo, {"model_init_kwargs": {"dtype": "bfloat16"}}, "cannot change a built model"),
        (grpo, {"model": tiny.model().model}, "AutoModelForCausalLM"),
        (grpo, {"learning_rate": 0.1}, "for the default optimizer"),
        (grpo, {"lr_scheduler": lambda optimizer: None, "warmup_ratio": 0.1}, "not both"),
    ],
)
def test_a_bad_argument(build, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build(**options)


def test_manual_optimization_that_nothing_performs_is_refused():
    module = grpo()
    module.automatic_optimization = False
    with pytest.raises(ValueError, match="nothing would step the optimizer"):
        fit(module, accumulate_grad_batches=1)


def test_a_compiled_module_is_refused():
    with mock.patch.dict(os.environ, TORCHDYNAMO_DISABLE="0"), pytest.raises(ValueError, match="module uncompiled"):
        fit(torch.compile(grpo()))
