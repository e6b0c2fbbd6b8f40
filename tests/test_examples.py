"""The callbacks in projects that do not use GRPOModule."""

import math
import runpy
import sys
from operator import itemgetter

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from examples import shelves
from examples.dpo import DPO
from grpo_lightning import RewardModel
from tests import tiny
from tests.ranks import on_ranks, spread, whole_weights
from tests.rollout.test_episodes import byte_tokenizer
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
    """Lightning would run both in inference mode."""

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
