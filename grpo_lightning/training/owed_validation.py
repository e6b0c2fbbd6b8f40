"""After a resume, runs the validation and the end-of-epoch checks that were still pending at the save."""

from typing import Any

import lightning as L
import torch
from typing_extensions import override

from grpo_lightning._compat.lightning import end_epoch_for_monitors, epoch_is_over, validation_follows_step

KEY = "owed_validation"


class OwedValidation(L.Callback):
    """Runs the pending validation when a run resumes.

    Lightning saves a step before it validates that step, and a resumed run would go straight to the next step. Anything
    that monitors a `val/` metric, such as a scheduler or a checkpoint callback, would then miss one value.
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
        """This runs before early stopping and the checkpoint callbacks, so their saves record nothing as pending."""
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
        """Run what is pending. This is the first hook that Lightning calls after it has restored everything."""
        owed = self._owed
        if owed is not None and "metrics" in owed:
            trainer.callback_metrics.update({name: torch.tensor(value) for name, value in owed.pop("metrics").items()})
            self._make_up(trainer, **owed)
        self._owed = None

    def _make_up(self, trainer: L.Trainer, validates: bool, ends_epoch: bool) -> None:
        epochs = trainer.fit_loop.epoch_progress.current
        epochs.completed -= ends_epoch  # File names and `every_n_epochs` must see the epoch that was saved.
        try:
            if validates and trainer.enable_validation:
                trainer.validating = True
                trainer.fit_loop.epoch_loop.val_loop.run()
                trainer.training = True
            self._owed = None
            if ends_epoch:  # With validation once per epoch, checkpoint callbacks and early stopping act at this point.
                end_epoch_for_monitors(trainer)
        finally:
            epochs.completed += ends_epoch
