"""Keeps a run's folder up to date, and remembers its held-out reward."""

import math
from typing import Any

import lightning as L
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.utilities import rank_zero_only
from typing_extensions import override

from grpo_lightning.checkpoint_io.files import save_atomically
from grpo_lightning.cli.metrics_file import MetricsFile
from grpo_lightning.cli.run_folder import RunFolder


class RunRecord(L.Callback):
    """Writes to the folder only once a run is known to start, so that a mistyped command changes nothing there.

    Attributes:
        held_out: The held-out reward, by the number of optimizer steps taken. It is NaN with a teacher alone.
        restored_at: The step of the checkpoint that the run continued from.
    """

    def __init__(self, folder: RunFolder, metrics: MetricsFile, config: str) -> None:
        self._folder, self._metrics, self._config = folder, metrics, config
        self._baseline: dict[str, float] = {}
        self.held_out: dict[int, float] = {}
        self.restored_at: int | None = None

    @override
    def on_load_checkpoint(self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]) -> None:
        self.restored_at = checkpoint["global_step"]
        if trainer.state.fn == "fit":
            rank_zero_only(print)(
                f"Continuing from {trainer.ckpt_path}. To start afresh, use a new --trainer.default_root_dir."
            )

    @override
    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if trainer.is_global_zero:
            self._folder.save_config(self._config)
            for logger in trainer.loggers:
                if isinstance(logger, WandbLogger):
                    self._folder.wandb_id.write_text(logger.experiment.id, encoding="utf-8")
        self._metrics.rewind(trainer.global_step)
        for logger in trainer.loggers if self._baseline else ():
            logger.log_metrics(self._baseline, step=0)

    @override
    def on_train_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if savers := trainer.checkpoint_callbacks:
            keeps = all(getattr(saver, "keep_previous", True) for saver in savers)
            save_atomically(trainer, self._folder.last_checkpoint, keep_previous=keeps)

    @override
    def on_validation_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        is_made_up = trainer.state.fn == "fit" and trainer.global_step == self.restored_at and trainer.global_step > 0
        if is_made_up:  # It may have run before the stop.
            self._metrics.forget_validation(trainer.global_step - 1)

    @override
    def on_validation_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if trainer.sanity_checking:
            if trainer.num_sanity_val_steps != math.inf:
                return  # A part of the prompts is no baseline.
            self._baseline = {name: float(value) for name, value in trainer.callback_metrics.items()}
        self.held_out[trainer.global_step] = float(trainer.callback_metrics.get("val/reward", math.nan))

    @override
    def state_dict(self) -> dict[str, Any]:
        return {"held_out": self.held_out}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.held_out = state_dict["held_out"]
