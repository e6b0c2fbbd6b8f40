"""Resuming is exact under every strategy, from inside a window, and on another layout."""

from functools import cache
from pathlib import Path

import lightning as L
import pytest
import torch

from grpo_lightning import RewardModel
from tests import tiny
from tests.ranks import RankFailure, on_ranks, spread, whole_weights
from tests.runs import TOLERANCE, assert_identical, fit, grpo, prompts, saving, trainer, update_error, weights
from tests.test_resume import build, without_time

STEPS = 6  # In `train`, two steps a rollout and two rollouts an epoch.
# Adam would turn rounding errors in tiny gradients into whole steps.
MOMENTUM = {"optimizer": lambda weights: torch.optim.SGD(weights, lr=0.1, momentum=0.5), "learning_rate": None}


def train(strategy, kind="full", ckpt_path=None, devices=2, module_options=None, **options):
    module, _ = build(kind, **module_options or {})
    layout = spread(strategy, devices) if strategy else {}
    log = fit(module, prompts(tiny.PROMPTS[:5]), max_steps=STEPS, ckpt_path=ckpt_path, **layout, **options).logger
    return whole_weights(module.model), without_time(log.rows)


def launch(strategy, work, devices=2):
    return on_ranks(work, devices)[0] if strategy else work()


@cache
def unbroken(strategy, kind):
    """Its weights, its metrics, and the folder with the checkpoint of each step."""
    return *launch(strategy, lambda: train(strategy, kind, **saving(every_n_train_steps=1))), Path("saved").resolve()


@pytest.mark.parametrize(
    ("strategy", "kind", "stops"),
    [("zero3", kind, range(1, STEPS + 1)) for kind in ("full", "fresh")]
    + [("zero3", "trained", [3]), ("zero1", "full", [3]), ("zero2", "trained", [3, 4]), ("ddp", "full", [3, 4])]
    + [("fsdp2", kind, [3, 4]) for kind in ("full", "fresh", "trained")],
)
def test_from_each_step(strategy, kind, stops):
    expected, rows, saved = unbroken(strategy, kind)
    resumed = launch(strategy, lambda: [train(strategy, kind, saved / f"{step}.ckpt") for step in stops])
    for step, (trained, later_rows) in zip(stops, resumed, strict=True):
        assert_identical(trained, expected)
        assert later_rows == rows[step:]


class SavesInsideEachWindow(L.Callback):
    def on_train_batch_end(self, trainer, *_):
        if (batch := trainer.fit_loop.total_batch_idx + 1) % 2:
            trainer.save_checkpoint(f"inside/{batch}.ckpt")


@pytest.mark.parametrize("strategy", [None, "zero2", "zero3", "fsdp2"])
def test_from_inside_a_window(strategy):
    """Batch 1 is in the first step, 7 in the middle of `num_iterations`, and 9 opens the second epoch."""
    expected, rows, _ = unbroken(strategy, "full")
    assert_identical(launch(strategy, lambda: train(strategy, callbacks=[SavesInsideEachWindow()]))[0], expected)
    batches = (1, 7, 9)
    resumed = launch(strategy, lambda: [train(strategy, ckpt_path=f"inside/{batch}.ckpt") for batch in batches])
    for batch, (trained, later_rows) in zip(batches, resumed, strict=True):
        assert_identical(trained, expected)
        assert later_rows == rows[batch // 2 :]


def test_from_the_stock_checkpoint_of_a_validation_inside_a_window():
    saver, resumed = build()[0], build()[0]
    fit(saver, prompts(val=["1"]), max_steps=8, val_check_interval=7, **saving())
    fit(resumed, prompts(val=["1"]), max_steps=8, val_check_interval=7, ckpt_path="saved/3.ckpt")
    assert_identical(weights(resumed.model), weights(saver.model))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ((None, 1), ("ddp", 2)),
        (("ddp", 2), (None, 1)),
        (("ddp", 2), ("ddp", 3)),
        (("fsdp2", 2), ("fsdp2", 3)),
        (("zero3", 2), ("zero3", 2)),
    ],
    ids=str,
)
def test_on_another_layout_in_the_middle_of_num_iterations(first, second):
    def run(strategy, devices, **options):
        return launch(strategy, lambda: train(strategy, devices=devices, module_options=MOMENTUM, **options), devices)[
            0
        ]

    expected = run(*first, **saving(every_n_train_steps=1))
    trained = run(*second, ckpt_path="saved/3.ckpt", accumulate_grad_batches=3)
    assert update_error(weights(tiny.shallow()), trained, expected) < TOLERANCE


@pytest.mark.parametrize("strategy", ["ddp", "zero2", "zero3", "fsdp2"])
def test_checkpoints_hold_no_frozen_weights_and_validate(strategy):
    def large():
        base = {"hidden_size": 128, "intermediate_size": 4096, "num_hidden_layers": 1}
        reward = RewardModel(tiny.classifier(**base), tiny.tokenizer())
        return grpo(tiny.model(**base), [reward], peft_config=tiny.lora(r=1))

    def save_and_validate():
        module, restored = large(), large()
        fit(module, prompts(["1+2"]), accumulate_grad_batches=1, **spread(strategy)).save_checkpoint("saved/last.ckpt")
        trainer(**spread(strategy)).validate(restored, prompts(val=["1"]), "saved/last.ckpt", verbose=False)
        return whole_weights(module.model), whole_weights(restored.model)

    assert_identical(*on_ranks(save_and_validate)[1])
    size = sum(path.stat().st_size for path in Path("saved").rglob("*") if path.is_file())
    assert size < 0.1 * 4 * large().model.num_parameters()


@pytest.mark.parametrize("strategy", ["zero3", "fsdp2"])
def test_a_new_learning_rate_wins_over_a_sharded_checkpoint(strategy):
    _, rows, saved = unbroken(strategy, "full")
    faster = {"learning_rate": 0.5}
    _, [row] = launch(strategy, lambda: train(strategy, ckpt_path=saved / "5.ckpt", module_options=faster))
    assert row["learning_rate"] == pytest.approx(50 * rows[5]["learning_rate"])
    assert row["learning_rate"] > 0


def test_deepspeed_explains_that_it_cannot_change_its_stage():
    on_ranks(lambda: fit(build()[0], max_steps=1, **spread("zero2")).save_checkpoint("stopped.ckpt"))
    with pytest.raises(RankFailure, match="by ZeRO-1 or 2 on 2 ranks, and DeepSpeed needs the same stage"):
        on_ranks(lambda: train("zero3", ckpt_path="stopped.ckpt"))
