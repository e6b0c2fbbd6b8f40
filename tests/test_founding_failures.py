"""The five failures that this package exists to end, on real ranks and the real libraries.

In each class, naive code fails with the real error, and this package in the same setting trains to the right weights.
"""

import contextlib

import deepspeed
import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from peft import get_peft_model
from transformers import AutoModelForSequenceClassification
from transformers.integrations import HfDeepSpeedConfig

from examples.reward_model import PairwiseRanker
from grpo_lightning import Objective, RewardModel
from grpo_lightning.callbacks import Zero3Cleanup
from tests import tiny
from tests.ranks import RankFailure, on_ranks, spread, stored_share, whole_weights
from tests.runs import TOLERANCE, assert_identical, fit, grpo, prompts, trainer, update_error, weights

TOKENS = torch.tensor([[1, 7, 8, 9, 10]])


class Naive(L.LightningModule):
    """Fine-tunes on five batches an epoch, and calls `before_forward(self)` first in each."""

    def __init__(self, model, before_forward=lambda module: None):
        super().__init__()
        self.model, self.before_forward = model.eval(), before_forward

    def training_step(self, batch):
        self.before_forward(self)
        return self.model(input_ids=batch, labels=batch).loss

    def train_dataloader(self):
        return torch.utils.data.DataLoader(TOKENS.repeat(5 * self.trainer.world_size, 1))

    def configure_optimizers(self):
        return torch.optim.SGD([weight for weight in self.parameters() if weight.requires_grad], lr=0.1)


def naive_fit(module, strategy="zero3", **options):
    def train():
        run = trainer(**{"max_steps": 4} | options | spread(strategy))
        run.strategy.config["zero_allow_untested_optimizer"] = True
        run.fit(module)
        return whole_weights(module.model), run.global_step, getattr(run.strategy.model, "global_steps", None)

    return on_ranks(train)[0]


def check_trains_right(build, strategy="zero3", validates_first=False, callbacks=(), steps=4):
    def train(**layout):
        module = build()
        if validates_first:
            trainer(**layout and spread(strategy)).validate(module, prompts(val=tiny.PROMPTS[:4]), verbose=False)
        fit(module, max_steps=steps, **layout)
        return whole_weights(module.model), stored_share(module)

    (first, share), (second, _) = on_ranks(lambda: train(callbacks=list(callbacks), **spread(strategy)))
    assert share == pytest.approx(0.5, abs=0.01)
    assert_identical(first, second)
    assert update_error(weights(build().model), first, train()[0]) < TOLERANCE


def infer(module):
    with torch.inference_mode():
        module.model(input_ids=TOKENS)


class Test1InferenceTensorsCannotBeSavedForBackward:
    def test_naive(self):
        with pytest.raises(RankFailure, match="Inference tensors cannot be saved for backward"):
            naive_fit(Naive(tiny.shallow(), infer))

    def test_ours(self, model_folder):
        check_trains_right(lambda: grpo(model_folder, objective=Objective(num_iterations=2)), validates_first=True)


class Test2SettingRequiresGradOnAnInferenceTensor:
    def test_naive(self):
        def score_with_reference(module):
            infer(module)
            with module.model.disable_adapter(), torch.no_grad():
                module.model(input_ids=TOKENS)

        with pytest.raises(RankFailure, match="Setting requires_grad=True on inference tensor"):
            naive_fit(Naive(get_peft_model(tiny.shallow(), tiny.narrow_lora()), score_with_reference))

    def test_ours(self, model_folder):
        options = {"peft_config": tiny.narrow_lora(), "objective": Objective(beta=0.1)}
        check_trains_right(lambda: grpo(model_folder, **options), validates_first=True, steps=2)


class Test3WeightMustBe2DInTheRewardModel:
    def test_naive(self, classifier_folder):
        class WithRewardModel(Naive):
            def configure_model(self):
                self.sharded_loading = HfDeepSpeedConfig(self.trainer.strategy.config)
                self.rewards = [AutoModelForSequenceClassification.from_pretrained(classifier_folder)]

        with pytest.raises(RankFailure, match="'weight' must be 2-D"):
            naive_fit(WithRewardModel(tiny.shallow(), lambda module: module.rewards[0](input_ids=TOKENS)))

    def test_ours(self, model_folder, classifier_folder):
        check_trains_right(lambda: grpo(model_folder, [RewardModel(classifier_folder)]), steps=2)


def gather(module):
    with deepspeed.zero.GatheredParameters(list(module.parameters())):
        assert all(weight.numel() for weight in module.parameters())


class AbortsAForward(L.Callback):
    """As a caught out-of-memory error would."""

    def on_train_batch_end(self, trainer, module, *_):
        with contextlib.suppress(IndexError), torch.no_grad():
            module.model(input_ids=TOKENS + 1000)


class Gathers(L.Callback):
    """As a push to vLLM does."""

    def on_train_batch_start(self, trainer, module, *_):
        gather(module)


class Test4CannotFreeAZero3Parameter:
    def test_naive(self):
        with pytest.raises(RankFailure, match="Cannot free a ZeRO-3 parameter"):
            naive_fit(Naive(tiny.shallow()), callbacks=[AbortsAForward(), Gathers()])

    def test_ours(self, model_folder):
        """The run gathers at the start of `training_step` too, and crosses an epoch's end."""
        check_trains_right(lambda: grpo(model_folder), callbacks=[AbortsAForward(), Gathers()])

    def test_naive_twin_with_a_parameter_in_flight(self):
        with pytest.raises(RankFailure, match="Cannot partition a param in flight"):
            naive_fit(Naive(tiny.shallow(), gather))

    @pytest.mark.parametrize("callbacks", [[], [AbortsAForward(), Gathers()]], ids=["in flight", "active"])
    def test_the_callback_alone_cures_both(self, callbacks):
        alone = Naive(tiny.shallow())
        trainer(max_steps=4).fit(alone)
        trained, *_ = naive_fit(Naive(tiny.shallow(), gather), callbacks=[*callbacks, Zero3Cleanup()])
        assert update_error(weights(tiny.shallow()), trained, weights(alone.model)) < TOLERANCE

    @pytest.mark.parametrize("strategy", ["zero1", "zero2", "zero3"])
    def test_a_short_last_window_parts_the_counters_unless_the_callback_is_there(self, strategy):
        epochs = {"max_steps": -1, "max_epochs": 2, "accumulate_grad_batches": 2}
        assert naive_fit(Naive(tiny.shallow()), strategy, **epochs)[1:] == (4, 5)
        trained, *steps = naive_fit(Naive(tiny.shallow()), strategy, callbacks=[Zero3Cleanup()], **epochs)
        assert steps == [6, 6]

        # The fifth batch makes a step of its own. Lightning and DeepSpeed each divide a batch's loss by 2.
        expected = Naive(tiny.shallow())
        optimizer = expected.configure_optimizers()
        for batches in (2, 2, 1, 2, 2, 1):
            optimizer.zero_grad()
            (expected.training_step(TOKENS) * batches / 4).backward()
            optimizer.step()
        assert update_error(weights(tiny.shallow()), trained, weights(expected.model)) < TOLERANCE


class Ranker(PairwiseRanker):
    """The example, with a seed, no dropout and SGD. A step takes the same 8 pairs on any layout."""

    def __init__(self, folder, batch_size):
        torch.manual_seed(0)
        super().__init__(folder)
        self.batch_size = batch_size

    def train_dataloader(self):
        loader = super().train_dataloader()
        return torch.utils.data.DataLoader(loader.dataset[:8], self.batch_size, collate_fn=loader.collate_fn)

    def configure_optimizers(self):
        return torch.optim.SGD([weight for weight in self.parameters() if weight.requires_grad], lr=0.1)


class Test5MarkedAsReadyTwice:
    @pytest.fixture
    def folder(self):
        return tiny.saved(tiny.model(attention_dropout=0.0), "base")

    def train(self, module, **layout):
        trainer(max_steps=3, limit_val_batches=0, **layout).fit(module)
        return whole_weights(module.model)

    def reentrant(self, folder):
        module = Ranker(folder, batch_size=4)
        # Newer releases of transformers rename this method, and warn of the old name.
        enable = getattr(module.model, "activation_checkpointing_enable", module.model.gradient_checkpointing_enable)
        enable({"use_reentrant": True})
        module.model.enable_input_require_grads()
        return module

    def test_naive(self, folder):
        with pytest.raises(RankFailure, match="marked as ready twice"):
            on_ranks(lambda: self.train(self.reentrant(folder), **spread("ddp")))

    @pytest.mark.parametrize("strategy", ["ddp", "zero3"])
    def test_ours(self, folder, strategy):
        """It validates first. Under ZeRO-3, that must not happen in inference mode, the cause of failures 1 and 2."""

        def validate_and_train():
            module, modes = Ranker(folder, batch_size=4), []
            watch = LambdaCallback(on_validation_batch_start=lambda *_: modes.append(torch.is_inference_mode_enabled()))
            trainer(limit_val_batches=1, callbacks=[watch], **spread(strategy)).validate(module, verbose=False)
            assert modes == [strategy == "ddp"]
            return self.train(module, **spread(strategy))

        first, second = on_ranks(validate_and_train)
        assert_identical(first, second)
        assert update_error(weights(Ranker(folder, 8).model), first, self.train(Ranker(folder, 8))) < TOLERANCE
