"""SIGTERM in a project that is not ours, where nothing makes up what a stop cuts off. An epoch has 3 steps."""

import os
import signal
from pathlib import Path

import lightning as L
import pytest
import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from grpo_lightning.callbacks import AlignedCheckpoint
from tests.runs import Log, trainer


class Recorder(L.LightningModule):
    def __init__(self, events, signal_at=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.events, self.signal_at = events, signal_at

    def note(self, hook):
        rate = self.trainer.optimizers[0].param_groups[0]["lr"]
        self.events.append((hook, self.global_step, self.current_epoch, rate, self.weight.item()))
        if (hook, self.global_step) == self.signal_at:
            os.kill(os.getpid(), signal.SIGTERM)

    def on_train_epoch_start(self):
        self.note("epoch's start")

    def training_step(self, batch):
        self.note("training")
        self.log("loss", loss := (self.weight * batch).square().sum())
        return loss

    def validation_step(self, batch):
        self.note("validation")
        self.log("error", abs(self.global_step - 6.0))

    def on_train_epoch_end(self):
        self.note("epoch's end")

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.ones(6))

    def val_dataloader(self):
        return torch.utils.data.DataLoader(torch.ones(1))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        scheduler = ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "error"}}


@pytest.mark.parametrize("length", [{"max_epochs": 4}, {"max_steps": 12}], ids=str)
@pytest.mark.parametrize("val_check_interval", [1.0, 2])
@pytest.mark.parametrize(
    "signal_at", [("training", 4), ("training", 5), ("validation", 9), ("epoch's end", 9), ("training", 11)], ids=str
)
def test_the_two_parts_of_a_run_do_all_that_the_unbroken_one_does_once(signal_at, val_check_interval, length):
    def run(folder, events, log, signal_at=None):
        saver = AlignedCheckpoint(folder, monitor="error")
        options = {"accumulate_grad_batches": 2, "val_check_interval": val_check_interval, "logger": log} | length
        trainer(callbacks=[saver], enable_checkpointing=True, **options).fit(
            Recorder(events, signal_at), ckpt_path="last"
        )
        return events, log.rows, Path(saver.best_model_path).name

    events, log = [], Log()
    with pytest.raises(SystemExit):
        run("saved", events, log, signal_at)
    assert events[-1][1] == signal_at[1] + (signal_at[0] == "training") or events[-1][:2] == signal_at
    assert run("saved", events, log) == run("unbroken", [], Log())
