import math
from functools import partial

import pytest
import torch
from lightning.pytorch.cli import ReduceLROnPlateau
from transformers import Adafactor, SchedulerType, get_scheduler

from grpo_lightning.callbacks import AlignedCheckpoint
from grpo_lightning.training.health import OVERFLOWS_BEFORE_STOPPING, GradientGuard
from tests import tiny
from tests.runs import fit, grpo, prompts, weights


def rates(trainer_options, **options):
    return fit(grpo(**{"optimizer": None, "learning_rate": 0.01} | options), **trainer_options).logger["learning_rate"]


def test_the_default_is_adamw_at_a_constant_rate_with_no_decay():
    [optimizer] = fit(grpo(optimizer=None)).optimizers
    assert type(optimizer) is torch.optim.AdamW
    assert {(group["lr"], group["weight_decay"]) for group in optimizer.param_groups} == {(1e-6, 0)}


@pytest.mark.parametrize("length", [{"max_steps": 6}, {"max_epochs": 2}, {"max_epochs": 2, "max_steps": 100}])
@pytest.mark.parametrize(
    ("decay", "expected"),
    [
        ("constant", [1, 1, 1, 1]),
        ("linear", [1, 0.75, 0.5, 0.25]),
        ("cosine", [1, (1 + math.sqrt(0.5)) / 2, 0.5, (1 - math.sqrt(0.5)) / 2]),
    ],
)
def test_warm_up_then_decay(length, decay, expected):
    actual = rates(length, lr_scheduler_type=decay, warmup_ratio=1 / 3)
    assert actual == pytest.approx([0.01 * factor for factor in [0, 0.5, *expected]])


def test_any_scheduler_advances_once_per_optimizer_step():
    scheduler = partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5)
    assert rates({"max_steps": 4}, lr_scheduler=scheduler) == pytest.approx([0.01, 0.005, 0.0025, 0.00125])


def test_a_plateau_scheduler_follows_a_metric():
    scheduler = partial(ReduceLROnPlateau, monitor="num_tokens", patience=0, factor=0.5)
    assert rates({"max_steps": 3}, lr_scheduler=scheduler) == pytest.approx([0.01, 0.01, 0.005])
    with pytest.raises(ValueError, match="needs a metric"):
        rates({}, lr_scheduler=torch.optim.lr_scheduler.ReduceLROnPlateau)


@pytest.mark.filterwarnings("ignore:The reward")
@pytest.mark.parametrize("options", [{}, {"optimizer": None, "learning_rate": 0.2}], ids=["own", "default"])
def test_weight_decay_spares_norms_and_biases(options):
    model = tiny.model("gpt2")
    for parameter in model.parameters():
        parameter.data += 0.1
    start = weights(model)
    fit(grpo(model, [lambda completions: [0] * len(completions)], weight_decay=0.5, **options), max_steps=1)
    for name, weight in weights(model).items():
        is_spared = "ln_" in name or name.endswith("bias")
        torch.testing.assert_close(weight, start[name] * (1 if is_spared else 0.9))


def test_the_trainers_clipping_applies():
    module = grpo()
    fit(module, max_steps=1, gradient_clip_val=0.01)
    start = weights(tiny.shallow())
    moved = torch.cat([(weight - start[name]).flatten() for name, weight in weights(module.model).items()]).norm()
    assert moved == pytest.approx(0.2 * 0.01, rel=1e-3)


def test_lightnings_stand_in_for_no_length_is_no_length():
    with pytest.raises(ValueError, match="needs the run's length"):
        fit(grpo(warmup_ratio=0.1), max_steps=-1)


def test_an_optimizer_with_no_rate_of_its_own():
    assert len(fit(grpo(optimizer=Adafactor)).logger["grad_norm"]) == 2


def test_a_plateau_is_judged_once_per_validation():
    def halving(optimizer):
        return ReduceLROnPlateau(optimizer, "val/reward", "max", factor=0.5, patience=0, threshold=1e9)

    module = grpo(lr_scheduler=halving, val_every_n_steps=4, optimizer=lambda weights: torch.optim.SGD(weights, 0.5))
    assert fit(module, prompts(val=["1"]), max_steps=9).logger["learning_rate"] == [0.5] * 8 + [0.25]


def test_a_loss_scale_cannot_hide_a_gradient_that_is_never_finite():
    guard = GradientGuard()
    for step in range(OVERFLOWS_BEFORE_STOPPING - 1):
        guard.observe(torch.nan, step, loss_is_scaled=True)
    with pytest.raises(FloatingPointError):
        guard.observe(torch.nan, 40, loss_is_scaled=True)


SCHEDULE_OPTIONS = {
    "cosine_with_min_lr": {"min_lr_rate": 0.1},
    "cosine_warmup_with_min_lr": {"min_lr": 0.002, "warmup_lr_rate": 0.3},
    "cosine_with_restarts": {"num_cycles": 2},
    "polynomial": {"power": 2.0},
    "warmup_stable_decay": {"num_decay_steps": 3},
    "reduce_lr_on_plateau": {"patience": 0, "threshold": 1e9, "threshold_mode": "abs"},
    "greedy": {"patience": 0, "threshold": 1e9, "min_lr": 0.0, "max_lr": 1.0},
}


@pytest.mark.parametrize("name", [kind.value for kind in SchedulerType if kind.value != "constant"])
def test_every_schedule_of_transformers_gives_its_rates_and_resumes(name):
    options, follows_reward = SCHEDULE_OPTIONS.get(name, {}), name in ("reduce_lr_on_plateau", "greedy")
    schedule = {"lr_scheduler_type": name, "lr_scheduler_kwargs": options}
    schedule |= {"val_every_n_steps": 1} if follows_reward else {"warmup_steps": 2}

    def train(**trainer_options):
        module = grpo(optimizer=None, learning_rate=0.01, **schedule)
        return fit(module, prompts(val=["1"]), max_steps=6, **trainer_options).logger["learning_rate"]

    optimizer, expected = torch.optim.SGD([torch.zeros(1)], lr=0.01), []
    scheduler = get_scheduler(name, optimizer, 2, 6, options | ({"mode": "max"} if follows_reward else {}))
    for _ in range(6):
        expected.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step(*[0.0] * follows_reward)
    assert len(set(expected)) > 1
    saver = AlignedCheckpoint(".", "{step}", every_n_train_steps=3, save_top_k=-1)
    assert train(callbacks=[saver], enable_checkpointing=True) == pytest.approx(expected)
    assert train(ckpt_path="step=3.ckpt") == pytest.approx(expected[3:])


def test_a_schedule_whose_options_change_on_resuming_applies_from_the_first_step():
    def train(lowest, **trainer_options):
        schedule = {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr_rate": lowest}}
        return rates({"max_steps": 4} | trainer_options, **schedule)

    saver = AlignedCheckpoint(".", "{step}", every_n_train_steps=2, save_top_k=-1)
    train(0.1, callbacks=[saver], enable_checkpointing=True)
    assert train(0.5, ckpt_path="step=2.ckpt") == pytest.approx(train(0.5)[2:])


def test_a_decay_that_does_not_fit_into_the_run_gets_a_warning():
    schedule = {"lr_scheduler_type": "warmup_stable_decay", "lr_scheduler_kwargs": {"num_decay_steps": 2.0}}
    with pytest.warns(UserWarning, match="has 2 steps, which is too few for a warm-up of 1"):
        rates({"max_steps": 2}, warmup_steps=1, **schedule)


@pytest.mark.parametrize("steps", [2, 0.5])
def test_warmup_steps_are_a_count_or_a_share(steps):
    assert rates({"max_steps": 4}, warmup_steps=steps) == pytest.approx([0, 0.005, 0.01, 0.01])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr_scheduler_type": "cosine_min_lr"}, "Did you mean `cosine_with_min_lr`"),
        ({"lr_scheduler_type": "cosine_with_min_lr"}, "needs `min_lr` or `min_lr_rate`"),
        ({"lr_scheduler_type": "polynomial", "lr_scheduler_kwargs": {"powr": 2}}, "Did you mean `power`"),
        ({"lr_scheduler_kwargs": {"min_lr": 0.1}}, "It takes no options"),
        ({"lr_scheduler_type": "warmup_stable_decay"}, "needs `num_decay_steps`"),
        ({"lr_scheduler_type": "greedy"}, "needs `min_lr`"),
        ({"lr_scheduler_type": "reduce_lr_on_plateau", "warmup_steps": 3}, "has no warm-up"),
        ({"lr_scheduler_type": "reduce_lr_on_plateau"}, "needs held-out prompts"),
        ({"warmup_steps": 3, "warmup_ratio": 0.1}, "not both"),
        ({"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr": 0.1}}, "above the learning"),
        ({"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr_rate": 10}}, "at most 1"),
        ({"warmup_steps": 2.5}, "whole number"),
        ({"lr_scheduler_type": "warmup_stable_decay", "lr_scheduler_kwargs": {"num_decay_steps": 0.2}}, "not a share"),
        (
            {"lr_scheduler_type": "greedy", "lr_scheduler_kwargs": {"min_lr": 0, "max_lr": 1e-3, "monitor": "reward"}},
            "below the",
        ),
    ],
)
def test_a_schedule_that_cannot_work_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        rates({}, **options)
