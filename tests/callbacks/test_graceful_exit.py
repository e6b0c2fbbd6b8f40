"""SIGTERM in a project that is not ours, where nothing makes up what a stop cuts off. An epoch has 3 steps."""

import os
import signal
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback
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
    assert log.rows[-1]["step"] + 1 == signal_at[1] + (signal_at[0] == "training")
    assert run("saved", events, log) == run("unbroken", [], Log())


@pytest.mark.parametrize("length", [{"max_epochs": 4}, {"max_steps": 12}], ids=str)
def test_a_run_that_died_in_the_validation_after_a_signal_continues_and_can_be_stopped_again(length):
    def die(*_):
        raise MemoryError

    def run(signal_at, *callbacks):
        callbacks = [AlignedCheckpoint("saved"), EarlyStopping("error", patience=9), *callbacks]
        stopped = trainer(
            callbacks=callbacks, enable_checkpointing=True, accumulate_grad_batches=2, logger=log, **length
        )
        stopped.fit(Recorder(events, signal_at), ckpt_path="last")

    events, log = [], Log()
    with pytest.raises(MemoryError):
        run(("training", 2), LambdaCallback(on_validation_batch_start=die))
    with pytest.raises(SystemExit):
        run(("training", 5))
    run(None)
    assert [row["step"] for row in log.rows if "loss" in row] == list(range(12))
    assert [event[1:3] for event in events if event[0] == "epoch's start"] == [(0, 0), (3, 1), (6, 2), (9, 3)]


class Stream:
    """Like torchdata's loader, it first finishes the epoch that it was saved in, even if nothing of that is left."""

    def __init__(self):
        self.given, self.is_restored = [], False

    def __len__(self):
        return 3

    def __iter__(self):
        count = -len(self.given) % 3 if self.is_restored else 3
        self.is_restored = False
        return (self.given.append(len(self.given)) or torch.ones(1) for _ in range(count))

    def state_dict(self):
        return {"given": list(self.given)}

    def load_state_dict(self, state):
        self.given, self.is_restored = list(state["given"]), True


@pytest.mark.parametrize("length", [{"max_epochs": 3}, {"max_steps": 9}], ids=str)
@pytest.mark.parametrize("step", [1, 2], ids=["inside an epoch", "at its end"])
def test_a_loader_with_state_goes_on_where_it_was(step, length):
    def run(signal_at=None):
        module, stream = Recorder([], signal_at), Stream()
        module.train_dataloader = lambda: stream
        fitted = trainer(callbacks=[AlignedCheckpoint("saved")], enable_checkpointing=True, **length)
        fitted.fit(module, ckpt_path="last")
        return stream.given, fitted.global_step, fitted.current_epoch

    with pytest.raises(SystemExit):
        run(("training", step))
    assert run() == (list(range(9)), 9, 3)
