"""Resuming is exact under every strategy, from inside a window, and on another layout."""

from pathlib import Path

import lightning as L
import pytest
import torch

from grpo_lightning import RewardModel
from tests import tiny
from tests.ranks import RankFailure, on_ranks, spread, whole_weights
from tests.runs import TOLERANCE, assert_identical, fit, grpo, prompts, trainer, update_error, weights
from tests.test_resume import STEPS, build, saving, without_time

# Adam would turn rounding errors in tiny gradients into whole steps.
MOMENTUM = {"optimizer": lambda weights: torch.optim.SGD(weights, lr=0.1, momentum=0.5), "learning_rate": None}


def train(strategy, kind="full", ckpt_path=None, devices=2, module_options=None, **options):
    module, _ = build(kind, **module_options or {})
    layout = spread(strategy, devices) if strategy else {}
    log = fit(module, max_steps=STEPS, ckpt_path=ckpt_path, **layout, **options).logger
    return whole_weights(module.model), without_time(log.rows)


@pytest.mark.parametrize(
    ("strategy", "kind", "stops"),
    [("zero3", kind, range(1, STEPS + 1)) for kind in ("full", "fresh")]
    + [("zero3", "trained", [3]), ("zero1", "full", [3]), ("zero2", "trained", [3, 6]), ("ddp", "full", [3, 6])]
    + [("fsdp2", kind, [3, 6]) for kind in ("full", "fresh", "trained")],
)
def test_from_each_step(strategy, kind, stops):
    expected, rows = on_ranks(lambda: train(strategy, kind, **saving(every_n_train_steps=1)))[0]
    resumed = on_ranks(lambda: [train(strategy, kind, f"saved/{step}.ckpt") for step in stops])[0]
    for step, (trained, later_rows) in zip(stops, resumed, strict=True):
        assert_identical(trained, expected)
        assert later_rows == rows[step:]


class SavesEveryBatch(L.Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        trainer.save_checkpoint(f"saved/{trainer.fit_loop.total_batch_idx + 1}.ckpt")


@pytest.mark.parametrize("strategy", [None, "zero2", "zero3", "fsdp2"])
def test_from_inside_a_window(strategy):
    """Batch 1 is in the first step, 3 in the middle of `num_iterations`, and 13 opens the second epoch."""
    launch = (lambda work: on_ranks(work)[0]) if strategy else (lambda work: work())
    expected, rows = launch(lambda: train(strategy))
    assert_identical(launch(lambda: train(strategy, callbacks=[SavesEveryBatch()]))[0], expected)
    for batch in (1, 3, 13):
        trained, later_rows = launch(lambda batch=batch: train(strategy, ckpt_path=f"saved/{batch}.ckpt"))
        assert_identical(trained, expected)
        assert later_rows == rows[batch // 2 :]


def test_from_the_stock_checkpoint_of_a_validation_inside_a_window():
    unbroken, resumed = build()[0], build()[0]
    fit(unbroken, prompts(val=["1"]), max_steps=STEPS, val_check_interval=7, **saving())
    fit(resumed, prompts(val=["1"]), max_steps=STEPS, val_check_interval=7, ckpt_path="saved/3.ckpt")
    assert_identical(weights(resumed.model), weights(unbroken.model))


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
        def work():
            return train(strategy, devices=devices, module_options=MOMENTUM, **options)[0]

        return on_ranks(work, devices)[0] if strategy else work()

    expected = run(*first, **saving(every_n_train_steps=1))
    trained = run(*second, ckpt_path="saved/3.ckpt", accumulate_grad_batches=3)
    assert update_error(weights(tiny.model()), trained, expected) < TOLERANCE


@pytest.mark.parametrize("strategy", ["ddp", "zero2", "zero3", "fsdp2"])
def test_checkpoints_hold_no_frozen_weights_and_validate(strategy):
    def large():
        base = {"hidden_size": 128, "intermediate_size": 2048}
        reward = RewardModel(tiny.classifier(**base), tiny.tokenizer())
        return grpo(tiny.model(**base), [reward], peft_config=tiny.lora(r=1))

    def save_and_validate():
        module, restored = large(), large()
        fit(module, **spread(strategy)).save_checkpoint("saved/last.ckpt")
        trainer(**spread(strategy)).validate(restored, prompts(val=["1"]), "saved/last.ckpt", verbose=False)
        return whole_weights(module.model), whole_weights(restored.model)

    assert_identical(*on_ranks(save_and_validate)[1])
    size = sum(path.stat().st_size for path in Path("saved").rglob("*") if path.is_file())
    assert size < 0.1 * 4 * large().model.num_parameters()


@pytest.mark.parametrize("strategy", ["zero3", "fsdp2"])
def test_a_new_learning_rate_wins_over_a_sharded_checkpoint(strategy):
    constant = {"lr_scheduler_type": "constant", "warmup_ratio": 0}
    on_ranks(lambda: train(strategy, module_options=constant, **saving(every_n_train_steps=7)))
    faster = constant | {"learning_rate": 0.5}
    _, [row] = on_ranks(lambda: train(strategy, ckpt_path="saved/7.ckpt", module_options=faster))[0]
    assert row["learning_rate"] == 0.5


def test_deepspeed_explains_that_it_cannot_continue_an_unsharded_checkpoint():
    fit(build()[0]).save_checkpoint("stopped.ckpt")
    with pytest.raises(RankFailure, match="no sharding, which one with DeepSpeed cannot continue"):
        on_ranks(lambda: train("zero3", ckpt_path="stopped.ckpt"))


def test_deepspeed_explains_that_it_cannot_change_its_stage():
    on_ranks(lambda: fit(build()[0], max_steps=1, **spread("zero2")).save_checkpoint("stopped.ckpt"))
    with pytest.raises(RankFailure, match="ZeRO-1 or 2 on 2 ranks"):
        on_ranks(lambda: train("zero3", ckpt_path="stopped.ckpt"))
