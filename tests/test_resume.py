"""Stopping at any optimizer step and resuming gives the unbroken run."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.cli import ReduceLROnPlateau

from grpo_lightning import Objective, Sampling
from grpo_lightning.callbacks import CompletionLogger
from tests import tiny
from tests.runs import (
    TOLERANCE,
    Recorder,
    assert_identical,
    fit,
    grpo,
    is_timing,
    prompts,
    saving,
    trainer,
    update_error,
    weights,
)

STEPS = 8  # Two steps a rollout and three rollouts an epoch, so the run crosses an epoch's end.


def build(kind="full", **options):
    recorder = Recorder()
    defaults = {
        "peft_config": tiny.narrow_lora() if kind == "fresh" else None,
        "objective": Objective(beta=0.1, num_iterations=2),
        "optimizer": None,
        "learning_rate": 0.01,
        "lr_scheduler_type": "cosine",
        "warmup_ratio": 0.2,
    }
    model = tiny.trained_adapter(target_modules=["v_proj", "down_proj"]) if kind == "trained" else None
    return grpo(model, [recorder], **defaults | options), recorder


def without_time(rows):
    return [{name: value for name, value in row.items() if not is_timing(name)} for row in rows]


@pytest.mark.parametrize("kind", ["full", "fresh", "trained"])
def test_from_every_step(kind):
    unbroken, recorder = build(kind)
    log = fit(unbroken, max_steps=STEPS, **saving(every_n_train_steps=1)).logger
    for step in range(1, STEPS + 1):
        resumed, resumed_recorder = build(kind)
        resumed_log = fit(resumed, max_steps=STEPS, ckpt_path=f"saved/{step}.ckpt").logger
        assert_identical(weights(resumed.model), weights(unbroken.model))
        assert resumed_recorder.rollouts == recorder.rollouts[(step + 1) // 2 :]
        assert without_time(resumed_log.rows) == without_time(log.rows[step:])


@pytest.mark.parametrize("on_train_epoch_end", [True, False])
def test_from_an_epochs_end(on_train_epoch_end):
    unbroken, _ = build()
    data = {"val": ["1", "2"]}
    log = fit(unbroken, prompts(**data), max_epochs=3, **saving(save_on_train_epoch_end=on_train_epoch_end)).logger
    for step, validations_left in ((6, 2), (12, 1), (18, 0)):
        resumed, _ = build()
        run = fit(resumed, prompts(**data), max_epochs=3, ckpt_path=f"saved/{step}.ckpt")
        assert run.global_step == 18
        assert run.logger["val/reward"] == log["val/reward"][3 - validations_left :]
        assert_identical(weights(resumed.model), weights(unbroken.model))


def test_after_a_finished_fit_with_another_accumulation():
    options = {"optimizer": lambda p: torch.optim.SGD(p, lr=0.1, momentum=0.5), "learning_rate": None}
    options |= {"lr_scheduler_type": "constant", "warmup_ratio": 0}
    unbroken, _ = build(**options)
    fit(unbroken, max_steps=STEPS)
    for stop in range(1, STEPS):
        (first, _), (second, _) = build(**options), build(**options)
        fit(first, max_steps=stop, accumulate_grad_batches=3).save_checkpoint("stopped.ckpt")
        assert fit(second, max_steps=STEPS, accumulate_grad_batches=5, ckpt_path="stopped.ckpt").global_step == STEPS
        assert update_error(weights(tiny.shallow()), weights(second.model), weights(unbroken.model)) < TOLERANCE, stop


@pytest.mark.parametrize("kind", ["full", "fresh", "trained"])
def test_checkpoints_are_plain_data_and_hold_no_base_weights(kind):
    module, _ = build(kind)
    fit(module, max_steps=3).save_checkpoint("stopped.ckpt")
    checkpoint = torch.load("stopped.ckpt", weights_only=True)
    assert checkpoint["state_dict"].keys() == {f"model.{name}" for name in weights(module.model)}


def test_validation_restores_the_weights():
    module, _ = build("fresh")
    fit(module, max_steps=3).save_checkpoint("stopped.ckpt")
    restored, _ = build("fresh")
    trainer().validate(restored, datamodule=prompts(val=["1"]), ckpt_path="stopped.ckpt", verbose=False)
    assert_identical(weights(restored.model), weights(module.model))


def test_a_new_learning_rate_and_length_win_over_the_checkpoint():
    linear = {"lr_scheduler_type": "linear", "warmup_ratio": 0}
    fit(build(**linear)[0], max_steps=2).save_checkpoint("stopped.ckpt")
    log = fit(build(**linear, learning_rate=0.04)[0], max_steps=4, ckpt_path="stopped.ckpt").logger
    assert log["learning_rate"] == pytest.approx([0.02, 0.01])


def test_changed_settings_are_named_and_the_saved_rollout_is_not_reused():
    fit(build()[0], max_steps=1).save_checkpoint("stopped.ckpt")
    module, recorder = build(sampling=Sampling(num_generations=5, max_completion_length=8))
    with pytest.warns(UserWarning, match="num_generations 3 -> 5"):
        fit(module, max_steps=2, ckpt_path="stopped.ckpt")
    assert [len(completions) for _, completions, _ in recorder.rollouts] == [15]


def test_a_penalty_added_on_resume_is_towards_the_starting_policy():
    fit(build(objective=Objective())[0], max_steps=3).save_checkpoint("stopped.ckpt")
    with pytest.warns(UserWarning, match="beta 0.0 -> 0.1"):
        log = fit(build(objective=Objective(beta=0.1))[0], max_steps=4, ckpt_path="stopped.ckpt").logger
    assert log["kl"][0] > 1e-3


def test_another_optimizer_is_refused():
    fit(build()[0]).save_checkpoint("stopped.ckpt")
    with pytest.raises(ValueError, match=r"AdamW .* SGD"):
        fit(grpo(objective=Objective(beta=0.1, num_iterations=2)), max_steps=4, ckpt_path="stopped.ckpt")


def test_a_checkpoint_from_elsewhere_or_from_the_future_is_refused():
    fit(grpo()).save_checkpoint("stopped.ckpt")
    checkpoint = torch.load("stopped.ckpt")
    checkpoint["grpo_lightning"]["format_version"] += 1
    torch.save(checkpoint, "future.ckpt")
    del checkpoint["grpo_lightning"]
    torch.save(checkpoint, "foreign.ckpt")
    for name, message in (("future", "Upgrade grpo-lightning"), ("foreign", "did not write")):
        with pytest.raises(ValueError, match=message):
            fit(grpo(), ckpt_path=f"{name}.ckpt")


def test_another_kind_of_scheduler_takes_over():
    constant = {"lr_scheduler_type": "constant", "warmup_ratio": 0}
    decaying = build(**constant, lr_scheduler=lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5))
    fit(decaying[0]).save_checkpoint("stopped.ckpt")
    log = fit(build(lr_scheduler_type="linear", warmup_ratio=0)[0], max_steps=4, ckpt_path="stopped.ckpt").logger
    assert log["learning_rate"] == pytest.approx([0.005, 0.0025])


def test_an_adapter_at_another_scale_gets_a_warning():
    fit(build("fresh")[0]).save_checkpoint("stopped.ckpt")
    rescaled, _ = build(peft_config=replace(tiny.narrow_lora(), lora_alpha=64))
    with pytest.warns(UserWarning, match="lora_alpha 8 -> 64"):
        trainer().validate(rescaled, datamodule=prompts(val=["1"]), ckpt_path="stopped.ckpt", verbose=False)


def test_an_optimizer_resumes_fused_or_not_as_it_was_saved():
    def run(fused, **options):
        plateau = partial(ReduceLROnPlateau, monitor="reward", mode="max", patience=0, threshold=10)
        module = grpo(optimizer=partial(torch.optim.AdamW, lr=1e-2, fused=fused), lr_scheduler=plateau)
        return fit(module, max_steps=5, **options)

    unbroken, resumed = run(None, **saving(every_n_train_steps=1)), run(True, ckpt_path="saved/3.ckpt")
    assert resumed.logger["learning_rate"] == unbroken.logger["learning_rate"][3:]
    assert not resumed.optimizers[0].param_groups[0]["fused"]


@pytest.mark.parametrize("monitor", ["reward", "val/reward"])
@pytest.mark.parametrize("saved_in", ["the step", "validation", "the end"])
def test_a_plateau_scheduler_hears_of_every_step_once(monitor, saved_in):
    def run(**options):
        plateau = partial(ReduceLROnPlateau, monitor=monitor, mode="max", patience=0, threshold=10, factor=0.5)
        module = grpo(lr_scheduler=plateau, val_every_n_steps=1)
        return fit(module, prompts(val=["1"]), **{"max_steps": 6} | options)

    if saved_in == "the end":
        run(max_steps=4).save_checkpoint("saved/4.ckpt")
    else:
        run(**saving(every_n_train_steps=1) if saved_in == "the step" else saving(save_on_train_epoch_end=False))
    assert run(ckpt_path="saved/4.ckpt").logger["learning_rate"] == run().logger["learning_rate"][4:]


@pytest.mark.parametrize("interval", [None, 2])
def test_a_validation_that_was_still_to_follow_the_checkpoint_is_made_up_and_recorded_once(interval):
    def run(**options):
        options["callbacks"] = [*options.get("callbacks", []), CompletionLogger(rows := Path("rows.jsonl"), 1, 9, 0)]
        log = fit(grpo(val_every_n_steps=interval), prompts(val=["1"]), max_steps=7, **options).logger
        return [(row["step"] + 1, row["val/reward"]) for row in log.rows if "val/reward" in row], rows.read_text()

    validations, completions = run(**saving(every_n_train_steps=1))
    assert [step for step, _ in validations] == ([2, 4, 6] if interval else [3, 6])
    for start in range(1, 7):
        assert run(ckpt_path=f"saved/{start}.ckpt") == ([one for one in validations if one[0] >= start], completions)


@pytest.mark.parametrize(("interval", "monitor"), [(None, "val/reward"), (3, "val/reward"), (3, "reward")])
def test_early_stopping_and_the_best_checkpoint_hear_of_a_validation_that_is_made_up(interval, monitor):
    def run(folder, callbacks=(), **options):
        best = ModelCheckpoint(folder, monitor=monitor, save_top_k=-1)
        watchers = [EarlyStopping(monitor, min_delta=10, patience=1), best, *callbacks]
        module, options = grpo(val_every_n_steps=interval), options | {"enable_checkpointing": True}
        fitted = fit(module, prompts(val=["1"]), max_steps=12, callbacks=watchers, **options)
        return fitted.global_step, sorted(path.name for path in Path(folder).iterdir())

    unbroken = run("unbroken", **saving(every_n_train_steps=1))
    assert unbroken == (6, ["epoch=0-step=3.ckpt", "epoch=1-step=6.ckpt"])
    with pytest.warns(UserWarning, match="dirpath has changed|used to create the checkpoint"):
        assert run("resumed", ckpt_path="saved/3.ckpt") == unbroken
