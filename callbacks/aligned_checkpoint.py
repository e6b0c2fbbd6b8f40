"""Checkpoints that fall on optimizer steps and survive a kill."""

from pathlib import Path
from typing import Any
from weakref import proxy

import lightning as L
from lightning.fabric.utilities.cloud_io import _is_local_file_protocol
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor
from typing_extensions import override

from grpo_lightning.callbacks._graceful_exit import add_graceful_exit
from grpo_lightning.callbacks.zero3_cleanup import Zero3Cleanup
from grpo_lightning.checkpoints import files
from grpo_lightning.distributed.windows import window_is_open


class AlignedCheckpoint(ModelCheckpoint):
    """A `ModelCheckpoint`, with the same arguments, that never saves inside an accumulation window.

    A save that falls due inside one waits for its end. Saves are atomic, and `ckpt_path="last"` finds the newest.
    SIGTERM and SLURM's requeue signal let the step finish, and then save.
    """

    _is_due = False

    @override
    def setup(self, trainer: Any, pl_module: L.LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._is_due = False
        add_graceful_exit(trainer)
        # Without it, DeepSpeed's windows are not the ones that Lightning counts.
        has_cleanup = any(isinstance(callback, Zero3Cleanup) for callback in trainer.callbacks)
        if not has_cleanup:
            Zero3Cleanup().setup(trainer, pl_module, stage)

    @override
    def on_train_batch_end(self, trainer: L.Trainer, *args: Any, **kwargs: Any) -> None:
        # Skipping the open window defers the timer too: it is still overdue at the window's end.
        if not window_is_open(trainer):
            super().on_train_batch_end(trainer, *args, **kwargs)
            self._save_if_due(trainer)

    @override
    def on_train_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        super().on_train_end(trainer, pl_module)
        self._save_if_due(trainer)  # The window will never close.

    @override
    def _should_skip_saving_checkpoint(self, trainer: Any) -> bool:
        if window_is_open(trainer) and not (trainer.fast_dev_run or trainer.sanity_checking):
            return False  # This step may have been saved, but the request is for the next.
        return super()._should_skip_saving_checkpoint(trainer)

    @override
    def _save_topk_checkpoint(self, trainer: L.Trainer, monitor_candidates: dict[str, Tensor]) -> None:
        if window_is_open(trainer):
            self._is_due = True
        else:
            self._is_due = False
            super()._save_topk_checkpoint(trainer, monitor_candidates)

    @override
    def _save_last_checkpoint(self, trainer: L.Trainer, monitor_candidates: dict[str, Tensor]) -> None:
        if window_is_open(trainer) and not trainer.interrupted:
            self._is_due = True
        else:
            super()._save_last_checkpoint(trainer, monitor_candidates)

    def _save_if_due(self, trainer: L.Trainer) -> None:
        if self._is_due:
            self._is_due = False
            candidates = self._monitor_candidates(trainer)
            super()._save_topk_checkpoint(trainer, candidates)
            super()._save_last_checkpoint(trainer, candidates)

    @override
    def _save_checkpoint(self, trainer: L.Trainer, filepath: str) -> None:
        files.save_atomically(trainer, filepath, self.save_weights_only)
        self._last_global_step_saved, self._last_checkpoint_saved = trainer.global_step, filepath
        for logger in trainer.loggers if trainer.is_global_zero else ():
            logger.after_save_checkpoint(proxy(self))

    @override
    def _remove_checkpoint(self, trainer: L.Trainer, filepath: str) -> None:
        if not Path(filepath).is_dir():
            super()._remove_checkpoint(trainer, filepath)
        elif trainer.is_global_zero:
            files.remove(Path(filepath))

    @override
    def _find_last_checkpoints(self, trainer: L.Trainer) -> set[str]:
        """Lightning looks only at names that start with "last", and starts afresh if there is none."""
        if self.dirpath is None or not _is_local_file_protocol(self.dirpath):
            return super()._find_last_checkpoints(trainer)
        # In all folders at once, or one callback's bare weights could be newer than another's whole run.
        aligned = [saver for saver in trainer.checkpoint_callbacks if isinstance(saver, AlignedCheckpoint)]
        folders = [Path(saver.dirpath) for saver in aligned if saver.dirpath]
        return {str(path) for path in files.checkpoints_in(*folders)}
