"""Ends a run without losing it, on SIGTERM and on SLURM's requeue signal."""

import logging
import multiprocessing.util
import os
import signal
import subprocess
import threading
import weakref
from enum import IntEnum
from pathlib import Path
from types import FrameType
from typing import Any

import lightning as L
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher
from lightning.pytorch.utilities.exceptions import SIGTERMException
from typing_extensions import override

from grpo_lightning.callbacks._checkpoint_guard import CheckpointGuard, savers_of
from grpo_lightning.checkpoints.files import save_atomically
from grpo_lightning.distributed.ranks import Ranks
from grpo_lightning.distributed.windows import window_is_open

log = logging.getLogger(__name__)


class Request(IntEnum):
    """The highest of the ranks' requests wins."""

    NONE = 0
    EXIT = 1
    REQUEUE = 2


def add_graceful_exit(trainer: Any) -> None:
    """Put one guard before the checkpoint callbacks, and one exit after them."""
    guard = next((callback for callback in trainer.callbacks if type(callback) is CheckpointGuard), CheckpointGuard())
    stopper = next((callback for callback in trainer.callbacks if type(callback) is GracefulExit), GracefulExit())
    last = [guard, *trainer.checkpoint_callbacks, stopper]
    # A new list, because Lightning may be iterating over this one.
    trainer.callbacks = [*(callback for callback in trainer.callbacks if callback not in last), *last]


class GracefulExit(L.Callback):
    """Lightning's handlers act at once: inside a window, and on one rank while the others wait for it.

    Ours only take note. The ranks compare notes at the end of each window, and then act together. Their save is the
    run's last write: it knows what the checkpoint callbacks saved at that step, and none of them can replace it.
    """

    def __init__(self) -> None:
        self._request = Request.NONE
        self._is_listening = self._has_stopped = False

    @override
    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        self._request = Request.NONE
        self._is_listening = self._has_stopped = False
        # If the module returns a callback, Lightning moves the checkpoint callbacks back to the end.
        add_graceful_exit(trainer)

    @override
    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self.on_sanity_check_start(trainer, pl_module)

    @override
    def on_train_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        """Under SLURM, Lightning would load a requeue's checkpoint into any later `validate` or `test`."""
        for path in Path(trainer.default_root_dir).glob("hpc_ckpt_*.ckpt") if trainer.is_global_zero else ():
            if path.is_symlink():
                path.unlink()
        trainer.strategy.barrier()

    @override
    def on_sanity_check_start(self, trainer: Any, pl_module: L.LightningModule) -> None:
        """Lightning has just installed its handlers, and puts the original ones back when the run ends."""
        if self._is_listening or threading.current_thread() is not threading.main_thread():
            return
        self._is_listening = True
        requests = {signal.SIGTERM: Request.EXIT}
        environment = trainer._accelerator_connector.cluster_environment
        if isinstance(environment, SLURMEnvironment) and environment.auto_requeue and environment.requeue_signal:
            requests[environment.requeue_signal] = Request.REQUEUE
        users_handlers = trainer._signal_connector._original_handlers

        def take_note(number: int, frame: FrameType | None) -> None:
            self._request = max(self._request, requests[signal.Signals(number)])
            if callable(handler := users_handlers.get(number)):
                handler(number, frame)

        def leave_children_killable() -> None:
            for number in requests:
                if signal.getsignal(number) is listener():
                    signal.signal(number, signal.SIG_DFL)

        for number in requests:
            signal.signal(number, take_note)
        listener = weakref.ref(take_note)
        if hasattr(os, "register_at_fork"):  # A reward may fork a checker, and terminate it.
            os.register_at_fork(after_in_child=leave_children_killable)

    @override
    def on_train_batch_end(self, trainer: L.Trainer, *_: Any, **__: Any) -> None:
        self._act_on_requests(trainer)

    @override
    def on_validation_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._act_on_requests(trainer)

    @override
    def on_validation_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        """Lightning would exit only after this and the epoch's end, where the checkpoint callbacks write again."""
        if self._has_stopped:
            raise SIGTERMException

    on_train_epoch_end = on_validation_start

    def _act_on_requests(self, trainer: Any) -> None:
        if window_is_open(trainer) or trainer.received_sigterm:
            return
        ranks = Ranks.of(trainer)
        request = ranks.maximum(self._request)
        if not request:
            return
        self._request = Request.NONE
        path = _claim_path(trainer, request)
        if path is not None:
            save_atomically(trainer, path)
        if request == Request.REQUEUE and not ranks.on_first(lambda: _requeue(trainer, path)):
            return
        if trainer.is_global_zero:
            saved = "Checkpointing is off, so nothing was saved" if path is None else f"It continues from {path}"
            log.warning("A signal stopped the run after step %d. %s.", trainer.global_step, saved)
        # Lightning logs the step, and then exits.
        trainer._signal_connector.received_sigterm = self._has_stopped = True
        if isinstance(trainer.strategy.launcher, _MultiProcessingLauncher):
            multiprocessing.util.Finalize(None, _end_worker, (trainer,), exitpriority=-100)


def _claim_path(trainer: Any, request: int) -> Any:
    if savers := savers_of(trainer):
        saver = min(savers, key=lambda saver: saver.save_weights_only)
        # Unless it knows the file for its own, `save_last` goes on under another name, and SLURM's link falls behind.
        saver.last_model_path = saver.last_model_path or saver.format_checkpoint_name({}, saver.CHECKPOINT_NAME_LAST)
        return saver.last_model_path
    return trainer._checkpoint_connector.hpc_save_path(trainer.default_root_dir) if request == Request.REQUEUE else None


def _requeue(trainer: Any, checkpoint: str) -> bool:
    """Whether SLURM will run this job again."""
    if savers_of(trainer):
        # Under SLURM, Lightning resumes from this name by itself.
        link = Path(trainer._checkpoint_connector.hpc_save_path(trainer.default_root_dir))
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(os.path.relpath(checkpoint, link.parent.resolve()))
    array = [os.environ.get(name, "") for name in ("SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID")]
    job = "_".join(array) if all(array) else os.environ["SLURM_JOB_ID"]
    try:
        subprocess.run(["scontrol", "requeue", job], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        log.warning("Job %s could not be requeued (%s). It has saved %s, and trains on.", job, error, checkpoint)
        return False
    return True


def _end_worker(trainer: L.Trainer) -> None:
    """After status 0, the launcher of `ddp_notebook` and `ddp_spawn` would wait forever for the run's result."""
    try:
        for logger in trainer.loggers:  # Lightning does this only in the parent, which has none of the rows.
            logger.finalize("failed")
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
