"""Makes up a validation that a checkpoint came just before."""

from typing import Any

import lightning as L
from typing_extensions import override

from grpo_lightning.distributed.windows import window_is_open


class OwedValidation(L.Callback):
    """Lightning saves a step before it validates it, and a resumed run would go straight on to the next.

    Whatever follows a `val/` metric, such as a scheduler or the best checkpoint, would then miss a reading.
    """

    def __init__(self) -> None:
        self._may_follow = self._is_owed = False

    @override
    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        self._may_follow = self._is_owed = False

    @override
    def on_before_optimizer_step(self, trainer: L.Trainer, *_: Any) -> None:
        self._may_follow = True

    @override
    def on_validation_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._may_follow = False

    @override
    def on_save_checkpoint(self, trainer: Any, pl_module: L.LightningModule, checkpoint: dict[str, Any]) -> None:
        loop = trainer.fit_loop
        is_between_steps = self._may_follow and trainer.training and not window_is_open(trainer)
        # A timer's validations belong to no step, and the ranks' clocks can disagree.
        if is_between_steps and trainer._val_check_time_interval is None:
            checkpoint["validation_is_owed"] = loop.epoch_loop._should_check_val_fx(loop._data_fetcher)

    @override
    def on_load_checkpoint(self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]) -> None:
        self._is_owed = checkpoint.get("validation_is_owed", False)

    @override
    def on_train_epoch_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        """The first hook after everything has been restored."""
        is_owed, self._is_owed = self._is_owed, False
        if is_owed and trainer.enable_validation:
            trainer.validating = True
            trainer.fit_loop.epoch_loop.val_loop.run()
            trainer.training = True
