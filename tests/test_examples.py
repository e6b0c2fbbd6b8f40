"""The scripts in examples/, and the rewards that the agents in the manual return."""

import math
import re
import runpy
import sys
from operator import itemgetter
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from examples import distill, shelves, suitcase
from examples.dpo import DPO
from grpo_lightning import RewardModel
from tests import tiny
from tests.ranks import on_ranks, spread, whole_weights
from tests.rollout.test_episodes import Talk, byte_tokenizer
from tests.runs import TOLERANCE, fit, grpo, trainer, update_error, weights


def run_example(name, model_folder, *arguments):
    options = ["--model.model", model_folder, "--model.learning_rate", "0.01", "--seed_everything", "0"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PL_GLOBAL_SEED", "0")
        patch.setattr(sys, "argv", [name, "fit", *options, "--trainer.accelerator", "cpu", *arguments])
        patch.delitem(sys.modules, f"examples.{name}", raising=False)
        runpy.run_module(f"examples.{name}", run_name="__main__")


class SeededDPO(DPO):
    def __init__(self, folder, lora):
        torch.manual_seed(0)
        super().__init__(folder, lora, beta=1.0)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(list(super().train_dataloader())[:2], collate_fn=itemgetter(0))

    val_dataloader = test_dataloader = lambda self: super().train_dataloader()

    def configure_optimizers(self):
        return torch.optim.SGD([weight for weight in self.parameters() if weight.requires_grad], lr=0.05)


def test_dpo_from_the_command_line(model_folder):
    run_example("dpo", model_folder)
    assert not torch.allclose(
        *(grpo(name).model.eval()(torch.tensor([[1, 7]])).logits for name in ("runs/dpo", model_folder))
    )


@pytest.mark.parametrize("lora", [True, False])
@pytest.mark.parametrize("strategy", ["ddp", "zero3"])
@pytest.mark.parametrize("first", ["alone", "on ranks"])
def test_dpo_after_validate_and_test(model_folder, lora, strategy, first):
    """By default Lightning runs `validate` and `test` in inference mode, which must not break a later `fit`."""

    def train(layout, earlier_layout):
        module = SeededDPO(model_folder, lora)
        for stage in ("validate", "test"):
            getattr(trainer(limit_val_batches=2, limit_test_batches=2, **earlier_layout()), stage)(
                module, verbose=False
            )
        run = trainer(max_steps=5, limit_val_batches=1, use_distributed_sampler=False, **layout())
        run.fit(module)
        return whole_weights(module.model), [row["loss"] for row in run.logger.rows if "loss" in row]

    expected, losses = train(dict, dict)
    assert losses[0] == pytest.approx(math.log(2))
    assert losses[-1] < 0.9 * losses[0]

    def layout():
        return spread(strategy)

    trained, _ = on_ranks(lambda: train(layout, dict if first == "alone" else layout))[1]
    assert update_error(weights(SeededDPO(model_folder, lora).model), trained, expected) < TOLERANCE


def test_the_reward_models_export_is_a_reward_for_grpo(model_folder):
    options = ["--trainer.max_epochs", "12", "--model.learning_rate", "0.005", "--trainer.limit_val_batches", "1"]
    run_example("reward_model", model_folder, *options)
    classifier = AutoModelForSequenceClassification.from_pretrained("runs/reward_model")

    def score(text):
        return classifier(**tiny.tokenizer()(text, return_tensors="pt")).logits.item()

    sums = [(a, b) for a in range(2, 9) for b in range(2, 9)]
    assert sum(score(f"{a}+{b}? {a + b}") > score(f"{a}+{b}? {a + b + 1 + a % 3}") for a, b in sums) > 0.75 * len(sums)

    def same_classifier(prompts, completions):
        return [score(prompt + completion) for prompt, completion in zip(prompts, completions, strict=True)]

    log = fit(grpo(rewards=[RewardModel("runs/reward_model"), same_classifier])).logger
    assert log["rewards/reward_model/mean"] == pytest.approx(log["rewards/same_classifier/mean"], abs=1e-4)


def test_the_multi_turn_example(capsys):
    model = tiny.model(vocab_size=258, max_position_embeddings=512, eos_token_id=0)
    model.save_pretrained("bytes")
    byte_tokenizer().save_pretrained("bytes")
    shelves.main("bytes", steps=1)
    assert "Held-out reward: 0.000 before" in capsys.readouterr().out


def test_the_game_and_the_distillation(capsys):
    words = byte_tokenizer()
    for seed, folder in enumerate(("student", "teacher")):
        tiny.shallow(seed=seed, vocab_size=264, max_position_embeddings=1024, eos_token_id=0).save_pretrained(folder)
        words.save_pretrained(folder)
    suitcase.main("student", steps=1)
    assert "Held-out reward: 0.000 before" in capsys.readouterr().out
    for teacher in ("student", "teacher"):
        distill.main("student", teacher, steps=1)
    to_itself, to_another = map(float, re.findall(r"token: (\S+) before", capsys.readouterr().out))
    assert to_itself == 0 < to_another


@pytest.mark.parametrize(("right", "reward"), [(0, 0), (2, 0.5), (4, 1)])
def test_the_games_reward_is_the_share_of_the_rounds(right, reward):
    [game] = suitcase.games(shelves.ITEMS, 1)
    turns = [", ".join(game["things"][: suitcase.SHOWN + number]) for number in range(1, right + 1)]
    assert Talk(*turns, tools=(), rewards=[], agent=suitcase.suitcase, rows=[game]).metrics["val/reward"] == reward


@pytest.mark.parametrize(
    ("page", "name", "reward"), [("agents", "guessing", 0.5), ("agents", "answering", 0), ("tools", "Riddle", 0.5)]
)
def test_the_manuals_agents(page, name, reward):
    text = (Path(__file__).parents[1] / f"docs/{page}.md").read_text()
    [code] = [block for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL) if f" {name}" in block]
    exec(code.partition("module =")[0], names := {})
    rows, option = (
        [{"prompt": tiny.chat("Guess."), "secret": "sky", "answer": "sky"}],
        "environment_factory" if name == "Riddle" else "agent",
    )
    metrics = Talk("sea", "sky", tools=(), rewards=[], rows=rows, **{option: names[name]}).metrics
    assert (metrics[f"val/rewards/{name}/mean"], metrics["val/episodes/failure_frequency"]) == (reward, 0)
