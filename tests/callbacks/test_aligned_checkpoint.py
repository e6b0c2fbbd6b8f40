"""AlignedCheckpoint in a project that is not ours: 7 batches an epoch, in windows of 3."""

import os
import signal
from datetime import timedelta
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

from grpo_lightning.callbacks import AlignedCheckpoint
from tests.ranks import on_ranks, spread
from tests.runs import fit, grpo, trainer


class Line(L.LightningModule):
    def __init__(self, fails_in=None):
        super().__init__()
        self.layer, self.fails_in = torch.nn.Linear(2, 1), fails_in
        self.batches, self.saved_after = 0, []

    def training_step(self, batch):
        self.batches += 1
        if self.fails_in == "forward" and self.batches == 5:
            raise KeyError
        return self.layer(batch).square().sum()

    def optimizer_step(self, *args, **kwargs):
        super().optimizer_step(*args, **kwargs)
        if self.fails_in == "update" and self.batches == 6:
            raise KeyError

    def validation_step(self, batch):
        self.log("score", float(self.batches))

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.ones(7 * self.trainer.world_size, 2))

    def val_dataloader(self):
        return torch.utils.data.DataLoader(torch.ones(2, 2))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def on_save_checkpoint(self, checkpoint):
        self.saved_after.append(self.batches)


def saves(saver, module=None, **options):
    """How many batches had run at each save."""
    module = module or Line()
    defaults = {"max_epochs": 1, "accumulate_grad_batches": 3, "enable_checkpointing": True}
    trainer(callbacks=[saver, *options.pop("callbacks", [])], **defaults | options).fit(module)
    return module.saved_after


def test_the_timer_waits_for_the_windows_end():
    always = {"dirpath": "saved", "train_time_interval": timedelta(microseconds=1)}
    assert saves(AlignedCheckpoint(**always), max_epochs=2) == [3, 6, 7, 10, 13, 14]


@pytest.mark.parametrize("monitor", [None, "score"])
def test_a_save_after_validation_is_deferred_and_never_dropped(monitor):
    options = {"dirpath": "saved", "monitor": monitor, "mode": "max"}
    assert saves(ModelCheckpoint(**options), val_check_interval=2) == [4, 6]
    assert saves(AlignedCheckpoint(**options), val_check_interval=2) == [3, 6]
    assert saves(AlignedCheckpoint(**options), val_check_interval=5) == [6]


def test_a_deferred_save_is_made_if_training_ends_first():
    class Stop(L.Callback):
        def on_validation_end(self, trainer, module):
            trainer.should_stop = True

    assert saves(AlignedCheckpoint("saved"), val_check_interval=4, callbacks=[Stop()]) == [4]


def test_an_epochs_short_last_window_is_applied_before_deepspeed_saves():
    class Counting(Line):
        def on_save_checkpoint(self, checkpoint):
            self.saved_after.append((self.batches, self.global_step, self.trainer.strategy.model.global_steps))

    saved = on_ranks(lambda: saves(AlignedCheckpoint("saved"), Counting(), max_epochs=2, **spread("zero2")))[0]
    assert saved == [(7, 3, 3), (14, 6, 6)]


def test_an_exception_saves_unless_it_interrupts_an_update():
    for fails_in, expected in (("forward", [5]), ("update", [])):
        module = Line(fails_in)
        with pytest.raises(KeyError):
            saves(AlignedCheckpoint(fails_in, save_on_exception=True), module)
        assert module.saved_after == expected


def test_last_is_the_newest_whatever_its_name():
    saves(AlignedCheckpoint("saved", every_n_train_steps=1, save_top_k=-1))
    run = trainer(max_epochs=2, callbacks=[AlignedCheckpoint("saved")], enable_checkpointing=True)
    run.fit(Line(), ckpt_path="last")
    assert Path(run.ckpt_path).name == "epoch=0-step=3.ckpt"


def test_last_passes_over_bare_weights_in_another_callbacks_folder():
    def savers():
        return [AlignedCheckpoint("saved", every_n_train_steps=2), AlignedCheckpoint("best", save_weights_only=True)]

    trainer(max_epochs=1, callbacks=savers(), enable_checkpointing=True).fit(Line())
    run = trainer(max_epochs=2, callbacks=savers(), enable_checkpointing=True)
    run.fit(Line(), ckpt_path="last")
    assert Path(run.ckpt_path) == Path("saved/epoch=0-step=6.ckpt").resolve()


def test_a_run_that_a_signal_stops_at_an_epochs_end_continues_with_the_next():
    def stop(trainer, module, *_):
        if module.batches == 6:
            os.kill(os.getpid(), signal.SIGTERM)

    options = {"max_epochs": 2, "accumulate_grad_batches": 3, "enable_checkpointing": True}
    with pytest.raises(SystemExit):
        saves(AlignedCheckpoint("saved"), callbacks=[LambdaCallback(on_train_batch_start=stop)], **options)
    module, run = Line(), trainer(callbacks=[AlignedCheckpoint("saved")], **options)
    run.fit(module, ckpt_path="last")
    assert (module.batches, run.global_step, run.current_epoch) == (7, 6, 2)


class TestWhatGRPOModuleAdds:
    def test_only_an_all_default_saver_is_replaced(self):
        default, configured = ModelCheckpoint(), ModelCheckpoint("mine", every_n_train_steps=1)
        run = fit(grpo(), callbacks=[default, configured], enable_checkpointing=True, logger=False)
        assert list(map(type, run.checkpoint_callbacks)) == [AlignedCheckpoint, ModelCheckpoint]
        assert Path(default.best_model_path).is_file()

    def test_a_bare_trainer_gets_one_unless_checkpointing_is_off(self):
        assert type(fit(grpo(), enable_checkpointing=True, logger=False).checkpoint_callback) is AlignedCheckpoint
        assert fit(grpo()).checkpoint_callbacks == []
