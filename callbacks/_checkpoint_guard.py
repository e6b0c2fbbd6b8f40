"""Refuses the saves and resumes that would corrupt a run or hang it, and ends all ranks when one fails."""

import atexit
import os
import shutil
import signal
import sys
import warnings
from pathlib import Path
from typing import Any

import lightning as L
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DeepSpeedStrategy, ModelParallelStrategy
from typing_extensions import override

from grpo_lightning._compat.lightning import is_local
from grpo_lightning.checkpoint_io.files import check_shared, newest
from grpo_lightning.checkpoint_io.integrity import BRANCH, progress_of
from grpo_lightning.distributed.ranks import Ranks
from grpo_lightning.distributed.weights import whole_shape

# How long a failed rank may take to exit. Closing a process group can block forever, waiting for the other ranks.
EXIT_SECONDS = 30
# A weight in fp32, and Adam's two moments.
BYTES_PER_WEIGHT = 12


def savers_of(trainer: L.Trainer) -> list[ModelCheckpoint]:
    return [callback for callback in trainer.checkpoint_callbacks if isinstance(callback, ModelCheckpoint)]


def newest_saved(trainer: L.Trainer) -> Path | None:
    return newest(Path(saver.dirpath) for saver in savers_of(trainer) if saver.dirpath and is_local(saver.dirpath))


class CheckpointGuard(L.Callback):
    """Checks saves and resumes. It runs before the checkpoint callbacks, to turn off an unsafe `save_on_exception`."""

    def __init__(self) -> None:
        self._is_updating, self._branch = False, 0
        self._held_back: list[ModelCheckpoint] = []

    @override
    def on_fit_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        for saver in self._held_back:
            saver.save_on_exception = True
        self._is_updating, self._held_back = False, []
        if trainer.world_size > 1 and isinstance(trainer.strategy, DeepSpeedStrategy | ModelParallelStrategy):
            for folder in [str(saver.dirpath) for saver in savers_of(trainer)]:
                if "://" not in folder:
                    check_shared(Path(folder), Ranks.of(trainer))

    @override
    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if len(steps := set(Ranks.of(trainer).gather(trainer.global_step))) > 1:
            raise ValueError(
                f"The ranks resumed at different steps: {sorted(steps)}. Put checkpoints on a file system that all"
                " nodes share."
            )
        if trainer.is_global_zero:
            _warn_of_a_small_disk(trainer, pl_module)
        self._branch = Ranks.of(trainer).on_first(lambda: self._own_branch(trainer))

    def _own_branch(self, trainer: L.Trainer) -> int:
        """This run's branch number, which orders checkpoints before their step does.

        A run that does not continue from the newest checkpoint starts a new branch. Otherwise the old checkpoint, with
        its higher step, would still count as the newest.
        """
        if (path := newest_saved(trainer)) is None:
            return self._branch
        branch, step, _ = progress_of(path)
        is_ahead = (self._branch, trainer.global_step) >= (branch, step or 0)
        return self._branch if is_ahead else branch + 1

    @override
    def on_save_checkpoint(self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._branch:
            checkpoint[BRANCH] = self._branch

    @override
    def on_load_checkpoint(self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]) -> None:
        self._branch = checkpoint.get(BRANCH, 0)

    @override
    def on_before_optimizer_step(self, *_: Any) -> None:
        self._is_updating = True

    @override
    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self._is_updating = False

    @override
    def on_exception(self, trainer: L.Trainer, pl_module: L.LightningModule, exception: BaseException) -> None:
        ranks = Ranks.of(trainer)
        if trainer.received_sigterm or self._is_updating or not ranks.all_raised(exception):
            # A save here could overwrite the signal's checkpoint, store a half-applied update, or hang on other ranks.
            self._held_back += [saver for saver in savers_of(trainer) if saver.save_on_exception]
            for saver in self._held_back:
                saver.save_on_exception = False
            if self._held_back and not trainer.received_sigterm:
                warnings.warn(
                    "`save_on_exception` was skipped: the weights may be half updated, or the other ranks are still"
                    " running. Resume from the latest checkpoint.",
                    stacklevel=2,
                )
        if ranks.size > 1 and os.name == "posix":
            atexit.register(_end_all_ranks, trainer.strategy.launcher, id(exception))


def _warn_of_a_small_disk(trainer: L.Trainer, module: L.LightningModule) -> None:
    trained = sum(whole_shape(weight).numel() for weight in module.parameters() if weight.requires_grad)
    for saver in savers_of(trainer):
        if saver.dirpath and is_local(saver.dirpath):
            folder = Path(saver.dirpath).resolve()
            needed = _most_checkpoints(saver) * trained * (4 if saver.save_weights_only else BYTES_PER_WEIGHT)
            held = sum(file.stat().st_size for file in folder.rglob("*") if ".ckpt" in str(file) and file.is_file())
            free = shutil.disk_usage(next(one for one in (folder, *folder.parents) if one.exists())).free
            if free + held < needed:
                warnings.warn(
                    f"This run's checkpoints need about {needed / 1e9:.3g} GB, and the disk of {folder} has only"
                    f" {(free + held) / 1e9:.3g} GB for them. Free some space, or choose another folder.",
                    stacklevel=1,
                )


def _most_checkpoints(saver: ModelCheckpoint) -> int:
    """How many checkpoints are on disk during a save. An old one is deleted only after the new one is written."""
    count = max(2, saver.save_top_k + 1)
    if saver.save_last is True and saver.save_top_k:  # last.ckpt is then a copy, which may have its own previous file.
        count += 2 if getattr(saver, "keep_previous", False) else 1
    return count


def _end_all_ranks(launcher: Any, exception_id: int) -> None:
    """Kill the other ranks if the given exception is what ends this process.

    Lightning notices when a rank that it started dies, but not when their parent process dies.
    """
    if id(getattr(sys, "last_value", None)) == exception_id:
        if launcher is not None:
            launcher.kill(signal.SIGKILL)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(EXIT_SECONDS)
