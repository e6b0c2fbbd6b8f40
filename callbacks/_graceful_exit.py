"""Ends a run without losing it, on SIGTERM and on SLURM's requeue signal."""

import logging
import multiprocessing.util
import os
import signal
import threading
import weakref
from enum import IntFlag
from functools import partial, reduce
from operator import or_
from types import FrameType
from typing import Any

import lightning as L
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.callbacks.early_stopping import EarlyStoppingReason
from lightning.pytorch.plugins import AsyncCheckpointIO
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException
from typing_extensions import override

from grpo_lightning._compat.lightning import (
    batch_uncounted,
    call_between_steps,
    cluster_environment,
    note_sigterm,
    ranks_are_child_processes,
    skip_finished_epoch,
    slurm_resume_path,
    users_signal_handlers,
    window_is_open,
)
from grpo_lightning._compat.torch import signal_when_parent_dies
from grpo_lightning.callbacks._checkpoint_guard import CheckpointGuard, savers_of
from grpo_lightning.checkpoint_io import slurm
from grpo_lightning.checkpoint_io.files import save_atomically
from grpo_lightning.distributed.ranks import Ranks

log = logging.getLogger(__name__)

STOPPED_EARLY = "stopped_early"


class Request(IntFlag):
    NONE = 0
    EXIT = 1
    REQUEUE = 2


def add_graceful_exit(trainer: Any) -> None:
    """Once, and before the checkpoint callbacks."""
    if not any(type(callback) is GracefulExit for callback in trainer.callbacks):
        savers = trainer.checkpoint_callbacks
        others = [callback for callback in trainer.callbacks if callback not in savers]
        # A new list, because Lightning may be iterating over this one.
        trainer.callbacks = [*others, CheckpointGuard(), GracefulExit(), *savers]


class GracefulExit(L.Callback):
    """Lightning's handlers act at once: inside a window, and on one rank while the others wait for it.

    Ours only take note. The ranks compare notes once a step is over, with its validation and its epoch's end, and then
    act together. So their save lacks nothing, and no checkpoint callback writes after it.
    """

    def __init__(self) -> None:
        self._request = Request.NONE
        self._is_listening = False

    @override
    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        self._request, self._is_listening = Request.NONE, False

    @override
    def on_train_start(self, trainer: Any, pl_module: L.LightningModule) -> None:
        self.on_sanity_check_start(trainer, pl_module)
        skip_finished_epoch(trainer)
        call_between_steps(trainer, partial(self._act_on_requests, trainer))

    @override
    def on_train_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        """Under SLURM, Lightning would load a requeue's checkpoint into any later `validate` or `test`."""
        if trainer.is_global_zero:
            slurm.remove_links(trainer)
        trainer.strategy.barrier()

    @override
    def on_sanity_check_start(self, trainer: Any, pl_module: L.LightningModule) -> None:
        """Lightning has just installed its handlers, and puts the original ones back when the run ends."""
        is_wanted = all(getattr(saver, "handle_signals", True) for saver in savers_of(trainer))
        if self._is_listening or not is_wanted or threading.current_thread() is not threading.main_thread():
            return
        self._is_listening = True
        requests = {signal.SIGTERM: Request.EXIT}
        environment = cluster_environment(trainer)
        if isinstance(environment, SLURMEnvironment) and environment.auto_requeue and environment.requeue_signal:
            requests[environment.requeue_signal] = Request.REQUEUE
        users_handlers = users_signal_handlers(trainer)

        def take_note(number: int, frame: FrameType | None) -> None:
            self._request |= requests[signal.Signals(number)]
            if callable(handler := users_handlers.get(number)):
                handler(number, frame)

        def leave_children_killable() -> None:
            for number in requests:
                if signal.getsignal(number) is listener():
                    signal.signal(number, signal.SIG_DFL)

        for number in requests:
            signal.signal(number, take_note)
        if ranks_are_child_processes(trainer):
            # SIGTERM ends the parent at once. By default its ranks would then get SIGINT, and save nothing.
            signal_when_parent_dies(signal.SIGTERM)
        listener = weakref.ref(take_note)
        if hasattr(os, "register_at_fork"):  # A reward may fork a checker, and terminate it.
            os.register_at_fork(after_in_child=leave_children_killable)

    @override
    def on_validation_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        """Save the step first, because the kill that follows a signal may not wait for a validation."""
        if trainer.state.fn == "fit" and not trainer.sanity_checking and (request := self._agreed_request(trainer)):
            with batch_uncounted(trainer.fit_loop.epoch_loop):
                _save(trainer, request)

    @override
    def on_save_checkpoint(self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]) -> None:
        """Lightning saves no decision to stop, so a run that a signal kept from finishing would train on."""
        reasons = {stopper.stopping_reason for stopper in trainer.early_stopping_callbacks}
        if self._request and trainer.should_stop and reasons - {EarlyStoppingReason.NOT_STOPPED}:
            checkpoint[STOPPED_EARLY] = True

    @override
    def on_load_checkpoint(self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]) -> None:
        if checkpoint.get(STOPPED_EARLY) and trainer.state.fn == "fit" and trainer.early_stopping_callbacks:
            trainer.should_stop = True

    def _agreed_request(self, trainer: L.Trainer) -> Request:
        if window_is_open(trainer):
            return Request.NONE
        if agreed := reduce(or_, Ranks.of(trainer).gather(self._request)):
            self._request |= agreed
        return agreed

    def _act_on_requests(self, trainer: Any) -> None:
        request = self._agreed_request(trainer)
        if not request:
            return
        path = _save(trainer, request)
        is_requeued = Request.REQUEUE in request and Ranks.of(trainer).on_first(lambda: slurm.requeue(path))
        if not is_requeued and Request.EXIT not in request:
            self._request &= ~Request.REQUEUE
            return
        if trainer.is_global_zero:
            saved = "Checkpointing is off, so nothing was saved" if path is None else f"It continues from {path}"
            log.warning("A signal stopped the run after step %d. %s.", trainer.global_step, saved)
        if ranks_are_child_processes(trainer):
            multiprocessing.util.Finalize(None, _end_worker, (trainer,), exitpriority=-100)
        note_sigterm(trainer)
        raise SIGTERMException


def _save(trainer: Any, request: Request) -> Any:
    """The checkpoint's path, once all of it is written. None if checkpointing is off and SLURM needs none."""
    if savers := savers_of(trainer):
        path = _claim_path(savers)
    elif Request.REQUEUE in request:
        path = slurm_resume_path(trainer)
    else:
        return None
    save_atomically(trainer, path)
    if isinstance(writer := trainer.strategy.checkpoint_io, AsyncCheckpointIO):
        Ranks.of(trainer).attempt(writer.teardown)  # Waits for its thread, which the next save starts again.
    if savers and Request.REQUEUE in request:
        Ranks.of(trainer).on_first(lambda: slurm.link_for_resume(trainer, path))
    return path


def _claim_path(savers: list[ModelCheckpoint]) -> str:
    saver = min(savers, key=lambda saver: saver.save_weights_only)
    name = saver.CHECKPOINT_NAME_LAST
    bare = [other for other in savers if other.save_weights_only and other.dirpath == saver.dirpath]
    if any(other.save_last or other.filename == name for other in bare):
        # The resumed run would write bare weights over `last.ckpt`.
        return saver.format_checkpoint_name({}, f"{name}-resumable")
    # Unless it knows the file for its own, `save_last` goes on under another name, and SLURM's link falls behind.
    saver.last_model_path = saver.last_model_path or saver.format_checkpoint_name({}, name)
    return saver.last_model_path


def _end_worker(trainer: L.Trainer) -> None:
    """After status 0, the launcher of `ddp_notebook` and `ddp_spawn` would wait forever for the run's result."""
    try:
        for logger in trainer.loggers:  # Lightning does this only in the parent, which has none of the rows.
            logger.finalize("failed")
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
