"""Keeps a run's folder up to date, and remembers its held-out reward."""

import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import lightning as L
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.utilities import rank_zero_only
from typing_extensions import override

from grpo_lightning.checkpoint_io.files import save_atomically
from grpo_lightning.checkpoint_io.reading import read_header
from grpo_lightning.cli import errors
from grpo_lightning.cli.metrics_file import MetricsFile
from grpo_lightning.cli.run_folder import RunFolder
from grpo_lightning.training.metrics import TEACHER_GAP


class RunRecord(L.Callback):
    """Writes to the run's folder only after training has started, so that a mistyped command changes nothing there.

    Attributes:
        held_out: The held-out reward, by the number of optimizer steps taken. It is NaN if the run has no rewards.
        teacher_kl: The held-out KL divergence from the teacher, also by step. It is empty without a teacher.
        restored_at: The step of the checkpoint that the run continued from.
        steps: The optimizer steps that the run has taken, or None until `fit` has ended in this process.
    """

    def __init__(self, folder: RunFolder, metrics: MetricsFile, config: str) -> None:
        self._folder, self._metrics, self._config = folder, metrics, config
        self._baseline: dict[str, float] = {}
        self.held_out: dict[int, float] = {}
        self.teacher_kl: dict[int, float] = {}
        self.restored_at: int | None = None
        self.steps: int | None = None
        self._has_started = False

    def read(self, checkpoint: Path) -> None:
        """Load the state that the RunRecord of another process saved in a checkpoint."""
        header = read_header(checkpoint)
        self.steps = header["global_step"]
        if state := header.get("callbacks", {}).get(self.state_key):
            self.load_state_dict(state)

    def note_validation(self, step: int, metrics: Mapping[str, Any]) -> None:
        self.held_out[step] = float(metrics.get("val/reward", math.nan))
        if f"val/{TEACHER_GAP}" in metrics:
            self.teacher_kl[step] = float(metrics[f"val/{TEACHER_GAP}"])

    @override
    def on_load_checkpoint(self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit":
            self.restored_at = checkpoint["global_step"]
            rank_zero_only(print)(
                f"Continuing from {trainer.ckpt_path}, which was saved after step {self.restored_at}. To start a new"
                " run instead, add `--trainer.default_root_dir NEW_FOLDER`."
            )

    @override
    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._has_started = True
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
    def on_fit_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self.steps = trainer.global_step

    @override
    def on_exception(self, trainer: L.Trainer, pl_module: L.LightningModule, exception: BaseException) -> None:
        """Save the traceback. The console does not show it, and an error late in a run may be hard to reproduce."""
        if self._has_started and isinstance(exception, Exception):
            path = self._folder.traceback(trainer.global_rank)
            with suppress(OSError):  # The original error may be a full disk.
                path.write_text(errors.full_traceback(exception), encoding="utf-8", errors="backslashreplace")
                exception.add_note(f"{errors.SAVED_IN} {path}.")

    @override
    def on_validation_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if trainer.state.fn == "fit" and trainer.global_step == self.restored_at and trainer.global_step > 0:
            # A continued run repeats the validation after its saved step, which may have been logged before the stop.
            self._metrics.forget_validation(trainer.global_step - 1)

    @override
    def on_validation_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if trainer.sanity_checking:
            if trainer.num_sanity_val_steps != math.inf:
                return  # Only a check on all held-out prompts gives the reward before training.
            self._baseline = {name: float(value) for name, value in trainer.callback_metrics.items()}
        self.note_validation(trainer.global_step, trainer.callback_metrics)

    @override
    def state_dict(self) -> dict[str, Any]:
        return {"held_out": self.held_out, "teacher_kl": self.teacher_kl}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.held_out, self.teacher_kl = state_dict["held_out"], state_dict.get("teacher_kl", {})
