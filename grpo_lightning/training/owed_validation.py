"""Makes up the validation, and the epoch's end, that a checkpoint came just before."""

from typing import Any

import lightning as L
import torch
from typing_extensions import override

from grpo_lightning._compat.lightning import end_epoch_for_monitors, epoch_is_over, validation_follows_step

KEY = "owed_validation"


class OwedValidation(L.Callback):
    """Lightning saves a step before it validates it, and a resumed run would go straight on to the next.

    Whatever follows a `val/` metric, such as a scheduler or the best checkpoint, would then miss a reading.
    """

    def __init__(self) -> None:
        self._owed: dict[str, Any] | None = None

    @override
    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        self._owed = None

    @override
    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        self._owed = {"validates": validation_follows_step(trainer), "ends_epoch": epoch_is_over(trainer)}

    @override
    def on_validation_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if self._owed is not None and not trainer.sanity_checking:
            self._owed["validates"] = False

    @override
    def on_train_epoch_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        """Before early stopping and the checkpoint callbacks."""
        self._owed = None

    @override
    def on_save_checkpoint(self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._owed is not None and (self._owed["validates"] or self._owed["ends_epoch"]):
            # After a validation, callbacks may look for the step's training metrics too.
            metrics = {name: float(value) for name, value in trainer.callback_metrics.items()}
            checkpoint[KEY] = {"metrics": metrics} | self._owed

    @override
    def on_load_checkpoint(self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]) -> None:
        self._owed = checkpoint.get(KEY)

    @override
    def on_train_epoch_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        """The first hook after everything has been restored."""
        owed = self._owed
        if owed is not None and "metrics" in owed:
            trainer.callback_metrics.update({name: torch.tensor(value) for name, value in owed.pop("metrics").items()})
            self._make_up(trainer, **owed)
        self._owed = None

    def _make_up(self, trainer: L.Trainer, validates: bool, ends_epoch: bool) -> None:
        epochs = trainer.fit_loop.epoch_progress.current
        epochs.completed -= ends_epoch  # For file names and `every_n_epochs`.
        try:
            if validates and trainer.enable_validation:
                trainer.validating = True
                trainer.fit_loop.epoch_loop.val_loop.run()
                trainer.training = True
            self._owed = None
            if ends_epoch:  # Where the best checkpoint and early stopping act, if validation is by the epoch.
                end_epoch_for_monitors(trainer)
        finally:
            epochs.completed += ends_epoch
