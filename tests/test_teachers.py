"""All of the guarantees hold for on-policy distillation."""

import copy
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM

from grpo_lightning import GRPOModule, Objective, Sampling, Teacher
from grpo_lightning.cli import main
from tests import tiny
from tests.oracle import logprobs
from tests.ranks import on_ranks, spread, stored_share, whole_weights
from tests.rollout.agents import Diary, EpisodeOracle, playing, score_of
from tests.runs import (
    SAMPLING,
    TOLERANCE,
    assert_identical,
    fit,
    grpo,
    hashed,
    prompts,
    saving,
    trainer,
    update_error,
    weights,
)
from tests.test_layouts import check_same_as_one_process

DISTIL = Objective(distillation_coef=0.3)
OFF_POLICY = replace(DISTIL, beta=0.1, num_iterations=2, epsilon=0.05, loss_type="grpo")


@pytest.fixture(scope="module")
def teacher_folder(tmp_path_factory):
    """A teacher that differs from the policy in family and depth, and has a padded vocabulary."""
    return tiny.saved(tiny.model("qwen3", seed=5, vocab_size=32), tmp_path_factory.mktemp("teacher"))


class Recording(GRPOModule):
    def generate(self, prompts):
        rollout = super().generate(prompts)
        self.episodes = [*getattr(self, "episodes", []), [[SimpleNamespace(**vars(one))] for one in rollout.samples]]
        return rollout


def tied(completions):
    return [1.0] * len(completions)


@pytest.mark.parametrize(
    ("rewards", "objective", "sampling"),
    [
        ([], DISTIL, replace(SAMPLING, num_generations=1)),
        ([hashed], DISTIL, replace(SAMPLING, num_generations=1)),
        ([tied], DISTIL, SAMPLING),
        ([hashed], OFF_POLICY, replace(SAMPLING, temperature=0.7)),
    ],
)
@pytest.mark.parametrize("lora", [False, True])
def test_the_update_is_the_oracles(rewards, objective, sampling, lora, teacher_folder):
    options = {"objective": objective, "sampling": sampling, "peft_config": tiny.lora() if lora else None}
    module = grpo(rewards=rewards, kind=Recording, teacher=teacher_folder, **options)
    teacher, start = AutoModelForCausalLM.from_pretrained(teacher_folder), weights(module.model)
    oracle = EpisodeOracle(module, teacher)
    log = fit(module, max_steps=4).logger
    for episodes in module.episodes:
        token_ids = [reply.token_ids for (reply,) in episodes]
        oracle.train(episodes, (rewards[0] if rewards else tied)(token_ids))
    assert update_error(start, weights(module.model), weights(oracle.policy)) < TOLERANCE
    assert log["distillation/kl"] == pytest.approx(oracle.gaps, abs=1e-4)
    assert_identical(weights(module.teacher_models[0], trainable=False), weights(teacher))
    assert bool(log["reward"]) == bool(rewards)


def test_an_agent_learns_from_a_teacher_on_the_plain_path():
    teacher = tiny.model("bloom", seed=5)
    module = playing(diary := Diary(), teacher=Teacher(teacher, tiny.tokenizer()), objective=OFF_POLICY)
    oracle, start = EpisodeOracle(module, teacher), weights(module.model)
    fit(module, max_steps=4)
    for episodes in diary.rollouts([3, 3]):
        oracle.train(episodes, list(map(score_of, episodes)))
    assert update_error(start, weights(module.model), weights(oracle.policy)) < TOLERANCE


def test_validation_logs_the_mean_gap_of_all_tokens(teacher_folder):
    module = grpo(rewards=[], kind=Recording, teacher=teacher_folder, objective=DISTIL)
    [metrics] = trainer().validate(module, prompts(val=tiny.PROMPTS), verbose=False)
    models = module.model.eval(), AutoModelForCausalLM.from_pretrained(teacher_folder)
    replies = [reply for episodes in module.episodes for (reply,) in episodes]
    own, other = (torch.cat([logprobs(model, one.prompt_ids, one.token_ids) for one in replies]) for model in models)
    assert metrics["val/distillation/kl"] == pytest.approx((own - other).mean().item(), abs=1e-5)


@pytest.mark.parametrize("strategy", ["zero3", "fsdp2", "ddp"])
def test_on_two_ranks(strategy, model_folder, teacher_folder):
    def build():
        return grpo(model_folder, teacher=teacher_folder, objective=OFF_POLICY)

    check_same_as_one_process(strategy, build, lambda: prompts(val=tiny.PROMPTS[:1]), steps=6, case="teacher")


@pytest.mark.parametrize("strategy", [None, "zero3", "fsdp2"])
def test_it_is_sharded_and_frozen_and_a_resume_needs_none_of_it_saved(strategy, model_folder, teacher_folder):
    def train(**options):
        module = grpo(model_folder, [], teacher=teacher_folder, objective=OFF_POLICY)
        fit(module, max_steps=4, **options, **spread(strategy) if strategy else {})
        assert stored_share(module.teacher_models) == pytest.approx(0.5 if strategy else 1, abs=0.03)
        assert_identical(whole_weights(module.teacher_models[0], trainable=False), untouched)
        return whole_weights(module.model)

    def compare():
        unbroken = train(**saving(every_n_train_steps=1))
        for step in (1, 2):
            assert_identical(train(ckpt_path=f"saved/{step}.ckpt"), unbroken)

    untouched = weights(AutoModelForCausalLM.from_pretrained(teacher_folder))
    on_ranks(compare) if strategy else compare()
    assert not any(b"q_norm.weight" in file.read_bytes() for file in Path("saved").rglob("*") if file.is_file())
    assert GRPOModule.load_from_checkpoint("saved/4.ckpt", rewards=[]).hparams["teacher"] == teacher_folder


def test_a_built_teacher_with_less_padding_than_the_policy():
    module = grpo(tiny.shallow(vocab_size=40), [], teacher=tiny.model(seed=5), objective=DISTIL)
    with pytest.warns(UserWarning, match="its tokenizer cannot be compared"):
        log = fit(module).logger
    assert max(token for sample in module._queue.current.samples for token in sample.token_ids) >= len(tiny.VOCABULARY)
    assert 0 < log["distillation/kl"][0] < 10


def test_a_tokenizer_of_the_same_size_with_two_tokens_swapped_is_refused():
    swapped = [*tiny.VOCABULARY[:-3], " ", "+", "?"]
    tiny.shallow().save_pretrained("other")
    tiny.tokenizer(swapped).save_pretrained("other")
    for teacher in (
        "other",
        AutoModelForCausalLM.from_pretrained("other"),
        Teacher(tiny.model(), tiny.tokenizer(swapped)),
    ):
        with pytest.raises(ValueError, match=r"the id 21 is '\+' for the policy and ' ' for the teacher"):
            fit(grpo(teacher=teacher, objective=DISTIL))


SHARED = tiny.shallow()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objective": Objective()}, "Set `objective=Objective"),
        ({"teacher": None}, "needs a `teacher`"),
        ({"teacher": 3}, "must be a hub id"),
        ({"model": SHARED, "teacher": SHARED}, "shares weights"),
        ({"teacher": tiny.model(vocab_size=20)}, "has 20 tokens"),
        ({"teacher": tiny.model(max_position_embeddings=16)}, "reads at most 16"),
        ({"objective": replace(DISTIL, dynamic_sampling_rounds=1)}, "still learn"),
        (
            {"teacher": "http://127.0.0.1:1", "sampling": Sampling(temperature=0.5, max_completion_length=4)},
            "of 1 only",
        ),
    ],
)
def test_what_could_not_work_is_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit(grpo(**{"teacher": copy.deepcopy(SHARED), "objective": DISTIL} | options))


def test_a_teacher_alone_is_validated_and_reported(model_folder, teacher_folder, capsys, monkeypatch):
    options = {"rewards": [], "teacher": teacher_folder, "objective": {"distillation_coef": 1.0}}
    model = options | {"model": model_folder, "sampling": {"num_generations": 1, "max_completion_length": 4}}
    run_commands(model, monkeypatch, ["report", "run"], val="prompts.jsonl")
    assert "Reward models and teacher" in capsys.readouterr().out
    assert "KL from the teacher" in (page := Path("run/report.html").read_text())
    assert "0 steps" not in page
    assert "val/distillation/kl" in Path("run/metrics.csv").read_text()


def run_commands(model, monkeypatch, last, **data):
    Path("prompts.jsonl").write_text('{"prompt": "1+2"}\n{"prompt": "34"}\n')
    run = {"max_steps": 1, "accelerator": "cpu", "default_root_dir": "run"}
    config = {"model": model, "data": {"train": "prompts.jsonl"} | data, "trainer": run}
    Path("run.yaml").write_text(yaml.safe_dump(config))
    for command in (["check", "--config", "run.yaml"], ["fit", "--config", "run.yaml"], last):
        monkeypatch.setattr(sys, "argv", ["grpo-lightning", *command])
        main()


@pytest.mark.parametrize("has_options", [False, True])
def test_a_teacher_and_an_agent_on_the_command_line(has_options, model_folder, teacher_folder, capsys, monkeypatch):
    with_options = {"class_path": "grpo_lightning.Teacher", "init_args": {"model": teacher_folder, "fast_path": False}}
    model = {
        "model": model_folder,
        "rewards": [],
        "agent": "tests.rollout.agents.wanderer",
        "teacher": with_options if has_options else teacher_folder,
        "objective": {"distillation_coef": 1.0},
        "sampling": {"num_generations": 2, "max_completion_length": 16},
    }
    run_commands(model, monkeypatch, ["export", "--ckpt_path=run", "--dirpath=out"])
    assert "wanderer: 0." in capsys.readouterr().out
    assert "distillation/kl" in next(Path("run").rglob("metrics.csv")).read_text()
    assert Path("out/model.safetensors").exists()
