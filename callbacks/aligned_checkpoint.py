"""A checkpoint callback that saves only between optimizer steps, and whose saves survive a killed process."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any
from weakref import proxy

import lightning as L
from lightning.pytorch.callbacks import ModelCheckpoint
from typing_extensions import override

from grpo_lightning._compat.lightning import (
    is_local,
    model_checkpoint_steps,
    note_saved,
    save_as_model_checkpoint_does,
    window_is_open,
)
from grpo_lightning.callbacks._graceful_exit import add_graceful_exit
from grpo_lightning.callbacks.zero3_cleanup import Zero3Cleanup
from grpo_lightning.checkpoint_io import files
from grpo_lightning.checkpoint_io.resuming import Newest, verified_checkpoint

Inherited = Callable[..., Any]


@model_checkpoint_steps
class AlignedCheckpoint(ModelCheckpoint):
    """A `ModelCheckpoint` that saves only between optimizer steps, atomically, and also when the run is stopped.

    A save that becomes due during gradient accumulation waits until the optimizer has stepped. A process that is killed
    during a save leaves the previous checkpoint intact. `ckpt_path="last"` finds the checkpoint with the highest step,
    whatever its name. The callback works with any LightningModule.

    Args:
        *args: The positional arguments of Lightning's `ModelCheckpoint`, starting with `dirpath`.
        handle_signals: On Ctrl-C, SIGTERM, SIGHUP or SLURM's requeue signal, finish the current step, save it and exit.
            If False, Lightning and your own handlers deal with these signals.
        keep_previous: When a checkpoint replaces a file of the same name, such as `last.ckpt`, keep the old file as
            `last.previous.ckpt`. A run resumes from the old file if the new one is damaged.
        **kwargs: The keyword arguments of `ModelCheckpoint`, such as `train_time_interval` and `monitor`.

    Example:
        ```python
        saver = AlignedCheckpoint("checkpoints", train_time_interval=timedelta(minutes=10), save_last=True)
        L.Trainer(max_steps=200, callbacks=[saver]).fit(module, datamodule=data, ckpt_path="last")
        ```
    """

    handle_signals = keep_previous = True
    _is_due = False

    def __init__(self, *args: Any, handle_signals: bool = True, keep_previous: bool = True, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.handle_signals, self.keep_previous = handle_signals, keep_previous

    # So that `help` and notebooks list ModelCheckpoint's arguments too.
    __init__.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [
            *inspect.signature(ModelCheckpoint.__init__).parameters.values(),
            inspect.signature(__init__).parameters["handle_signals"],
            inspect.signature(__init__).parameters["keep_previous"],
        ]
    )

    @override
    def setup(self, trainer: Any, pl_module: L.LightningModule, stage: str) -> None:
        if not isinstance(trainer, L.Trainer):
            raise TypeError(
                "A Trainer from `pytorch_lightning` does not recognise AlignedCheckpoint as a checkpoint callback,"
                " and would never resume from its checkpoints. In your project, replace `pytorch_lightning` with"
                " `lightning.pytorch`."
            )
        super().setup(trainer, pl_module, stage)
        self._is_due = False
        add_graceful_exit(trainer)
        verified_checkpoint(trainer)
        # Without Zero3Cleanup, DeepSpeed may step the optimizer at other batches than Lightning expects.
        if not any(isinstance(callback, Zero3Cleanup) for callback in vars(trainer)["callbacks"]):
            Zero3Cleanup().setup(trainer, pl_module, stage)

    @override
    def on_train_batch_end(self, trainer: L.Trainer, *args: Any, **kwargs: Any) -> None:
        # Skipping during accumulation also delays a timed save: the timer is still overdue after the optimizer step.
        if not window_is_open(trainer):
            super().on_train_batch_end(trainer, *args, **kwargs)
            self._save_if_due(trainer)

    @override
    def on_train_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        super().on_train_end(trainer, pl_module)
        self._save_if_due(trainer)  # No further optimizer step will come.

    def _save_if_due(self, trainer: L.Trainer) -> None:
        if self._is_due:
            self._is_due = False
            save_as_model_checkpoint_does(self, trainer)

    # Each method below replaces a private method of ModelCheckpoint, and receives the original as `inherited`.

    def _is_skipped(self, inherited: Inherited, trainer: Any) -> bool:
        if window_is_open(trainer) and not (trainer.fast_dev_run or trainer.sanity_checking):
            return False  # `global_step` may be saved already, but this save is for the step in progress.
        return inherited(trainer)

    def _save_best(self, inherited: Inherited, trainer: L.Trainer, monitor_candidates: object) -> None:
        self._is_due = window_is_open(trainer)
        if not self._is_due:
            inherited(trainer, monitor_candidates)

    def _save_last(self, inherited: Inherited, trainer: L.Trainer, monitor_candidates: object) -> None:
        if window_is_open(trainer) and not trainer.interrupted:
            self._is_due = True
        else:
            inherited(trainer, monitor_candidates)

    def _write(self, inherited: Inherited, trainer: L.Trainer, filepath: str) -> None:
        files.save_atomically(trainer, filepath, self.save_weights_only, self.keep_previous)
        note_saved(self, trainer.global_step, filepath)
        for logger in trainer.loggers if trainer.is_global_zero else ():
            logger.after_save_checkpoint(proxy(self))

    def _delete(self, inherited: Inherited, trainer: L.Trainer, filepath: str) -> None:
        if not Path(filepath).is_dir():
            inherited(trainer, filepath)
        elif trainer.is_global_zero:
            files.remove(Path(filepath))

    def _find_last(self, inherited: Inherited, trainer: L.Trainer) -> set[str]:
        """Find the checkpoint with the highest step. Lightning looks only at names that start with "last"."""
        if self.dirpath is None or not is_local(self.dirpath):
            return inherited(trainer)
        # Search all callbacks' folders together, so that a newer weights-only checkpoint cannot hide a resumable one.
        aligned = [saver for saver in trainer.checkpoint_callbacks if isinstance(saver, AlignedCheckpoint)]
        folders = [Path(saver.dirpath) for saver in aligned if saver.dirpath]
        return {newest} if (newest := Newest.among(folders)) else set()
