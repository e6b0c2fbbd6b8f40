"""Finishes the current step, saves it and exits, on Ctrl-C, SIGTERM, SIGHUP and SLURM's requeue signal."""

import logging
import multiprocessing.util
import os
import select
import signal
import stat
import threading
import weakref
from contextlib import suppress
from enum import IntFlag
from functools import partial, reduce
from itertools import count
from operator import or_
from types import FrameType
from typing import Any, NoReturn

import lightning as L
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.callbacks.early_stopping import EarlyStoppingReason
from lightning.pytorch.plugins import AsyncCheckpointIO
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException
from typing_extensions import override

from grpo_lightning._common.interrupts import stop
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
from grpo_lightning.callbacks._checkpoint_guard import CheckpointGuard, newest_saved, savers_of
from grpo_lightning.checkpoint_io import slurm
from grpo_lightning.checkpoint_io.files import save_atomically
from grpo_lightning.checkpoint_io.integrity import progress_of
from grpo_lightning.checkpoint_io.writer import write_beside_target
from grpo_lightning.distributed.meetings import meet
from grpo_lightning.distributed.ranks import Ranks

log = logging.getLogger(__name__)

STOPPED_EARLY = "stopped_early"
# What shells report for a process that Ctrl-C ended.
INTERRUPTED_STATUS = 130
TERMINAL_SIGNALS = [one for one in signal.Signals if one.name in ("SIGINT", "SIGHUP")]
# How long to wait for a pipe's reader, such as `tee`, to be killed by the same signal.
PIPE_MILLISECONDS = 200
SAME_COMMAND = "run the same `grpo-lightning fit` command again"


class Request(IntFlag):
    NONE = 0
    EXIT = 1
    REQUEUE = 2


def add_graceful_exit(trainer: Any) -> None:
    """Add `CheckpointGuard` and `GracefulExit` before the checkpoint callbacks, unless the Trainer has them already."""
    write_beside_target(trainer.strategy)
    if not any(type(callback) is GracefulExit for callback in trainer.callbacks):
        savers = trainer.checkpoint_callbacks
        others = [callback for callback in trainer.callbacks if callback not in savers]
        # A new list, because Lightning may be iterating over this one.
        trainer.callbacks = [*others, CheckpointGuard(), GracefulExit(), *savers]


class GracefulExit(L.Callback):
    """Delays the response to a signal until the current optimizer step is over.

    Lightning's handlers act at once, even during gradient accumulation or while other ranks wait for this one. Our
    handlers only record the signal. The ranks exchange their records after the step, its validation and any end of an
    epoch, and then save and exit together. So the checkpoint is complete, and no checkpoint callback writes after it.
    """

    def __init__(self) -> None:
        self._request = Request.NONE
        self._is_listening = False

    @override
    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        self._request, self._is_listening = Request.NONE, False

    def _meet(self, *_: Any, **__: Any) -> None:
        """Wait for all ranks.

        This runs after the other callbacks, so all ranks learn if one of those raised anywhere.
        """
        meet()

    on_train_batch_start = on_train_batch_end = on_train_epoch_end = on_validation_end = _meet

    @override
    def on_train_start(self, trainer: Any, pl_module: L.LightningModule) -> None:
        self.on_sanity_check_start(trainer, pl_module)
        skip_finished_epoch(trainer)
        call_between_steps(trainer, partial(self._act_on_requests, trainer))

    @override
    def on_train_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        """Remove the links for a SLURM requeue.

        Lightning would load their checkpoint in a later `validate` or `test`.
        """
        if trainer.is_global_zero:
            slurm.remove_links(trainer)
        trainer.strategy.barrier()

    @override
    def on_sanity_check_start(self, trainer: Any, pl_module: L.LightningModule) -> None:
        """Install our signal handlers over Lightning's. Lightning restores the original handlers when the run ends."""
        is_wanted = all(getattr(saver, "handle_signals", True) for saver in savers_of(trainer))
        if self._is_listening or not is_wanted or threading.current_thread() is not threading.main_thread():
            return
        self._is_listening = True
        stop.clear()
        users_handlers, terminals = users_signal_handlers(trainer), [one for one in (1, 2) if os.isatty(one)]
        # `nohup`, and a shell's background jobs, ignore these on purpose.
        optional = [one for one in TERMINAL_SIGNALS if users_handlers.get(one) is not signal.SIG_IGN]
        requests = dict.fromkeys((signal.SIGTERM, *optional), Request.EXIT)
        environment = cluster_environment(trainer)
        if isinstance(environment, SLURMEnvironment) and environment.auto_requeue and environment.requeue_signal:
            requests[environment.requeue_signal] = Request.REQUEUE
        interrupts = count()

        def take_note(number: int, frame: FrameType | None) -> None:
            self._request |= (request := requests[signal.Signals(number)])
            if request is Request.EXIT:
                stop.request(number)
            _leave_closed_outputs(terminals)
            if number == signal.SIGINT:
                if next(interrupts) or trainer.sanity_checking:
                    raise KeyboardInterrupt
                if trainer.is_global_zero:  # Avoid `logging`: the signal may have interrupted a write to its stream.
                    os.write(2, b"\nFinishing this step, to save it. Press Ctrl-C again to leave at once.\n")
            if callable(handler := users_handlers.get(number)) and handler is not signal.default_int_handler:
                handler(number, frame)

        def leave_children_killable() -> None:
            for number in requests:
                if signal.getsignal(number) is listener():
                    signal.signal(number, signal.SIG_DFL)

        for number in requests:
            signal.signal(number, take_note)
        if ranks_are_child_processes(trainer):
            # SIGTERM kills the parent at once. By default its ranks would then get SIGINT, and save nothing.
            signal_when_parent_dies(signal.SIGTERM)
        listener = weakref.ref(take_note)
        if hasattr(os, "register_at_fork"):  # A reward may fork a process and later kill it with SIGTERM.
            os.register_at_fork(after_in_child=leave_children_killable)

    @override
    def on_validation_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        """If a signal has come, save before validating. The SIGKILL that follows may arrive during the validation."""
        if trainer.state.fn == "fit" and not trainer.sanity_checking and (request := self._agreed_request(trainer)):
            with batch_uncounted(trainer.fit_loop.epoch_loop):
                _save(trainer, request)

    @override
    def on_save_checkpoint(self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]) -> None:
        """Record that early stopping has fired.

        Lightning does not save this, so the resumed run would keep training.
        """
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
        number = max(Ranks.of(trainer).gather(stop.number)) or cluster_environment(trainer).requeue_signal
        leave(trainer, number, what_is_safe(trainer, path))


def save_last_step(trainer: Any) -> Any:
    """Save a checkpoint and return its path, or None if checkpointing is off. Every rank must call this."""
    return _save(trainer, Request.EXIT)


def what_is_safe(trainer: Any, path: Any = None, command: str = SAME_COMMAND) -> str:
    """A message that names the newest saved step and says how to continue from it.

    `path` is the checkpoint of the current step, if one was just saved.
    """
    step = trainer.global_step
    if path is None and (path := newest_saved(trainer)) is not None:
        step = progress_of(path).step
    if path is None:
        return "No step is saved yet." if savers_of(trainer) else "Checkpointing is off, so nothing was saved."
    return (
        f"Step {step} is safe in {path}. To continue, {command}. In Python, pass that path to `Trainer.fit` as"
        " `ckpt_path`."
    )


def leave(trainer: Any, number: int, saved: str) -> NoReturn:
    """Log why the run stops, and exit. `number` is the signal, and `saved` is the message from `what_is_safe`."""
    if (bar := trainer.progress_bar_callback) is not None and not trainer.sanity_checking:
        # Close the bar here, or it would be drawn again below the final message.
        bar.on_train_end(trainer, trainer.lightning_module)
    is_interrupt = number == signal.SIGINT
    if trainer.is_global_zero:
        cause = "Ctrl-C" if is_interrupt else signal.Signals(number).name
        log.warning("%s stopped the run after step %d. %s", cause, trainer.global_step, saved)
    if ranks_are_child_processes(trainer):
        multiprocessing.util.Finalize(None, _end_worker, (trainer,), exitpriority=-100)
    note_sigterm(trainer)
    stop.clear()
    # Only rank 0 exits with an error status, because Lightning kills all ranks as soon as a child rank fails.
    raise SystemExit(INTERRUPTED_STATUS) if is_interrupt and trainer.is_global_zero else SIGTERMException()


def _leave_closed_outputs(terminals: list[int]) -> None:
    """Redirect stdout and stderr if their terminal or pipe has closed. Otherwise the next `print` would raise."""
    closed = [one for one in terminals if not os.isatty(one)]
    with suppress(OSError, AttributeError):  # There is no such output, or this is Windows.
        watcher, pipes = select.poll(), [one for one in (1, 2) if stat.S_ISFIFO(os.fstat(one).st_mode)]
        for pipe in pipes:
            watcher.register(pipe, select.POLLERR)
        closed += [pipe for pipe, _ in watcher.poll(PIPE_MILLISECONDS if pipes else 0)]
    for output in closed:
        try:
            os.dup2(os.open("/dev/tty", os.O_WRONLY), output)
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), output)


def _save(trainer: Any, request: Request) -> Any:
    """Save, wait until the write is done, and return the path. None if checkpointing is off and SLURM needs no save."""
    if savers := savers_of(trainer):
        path = _claim_path(savers)
    elif Request.REQUEUE in request:
        path = slurm_resume_path(trainer)
    else:
        return None
    save_atomically(trainer, path, keep_previous=any(getattr(saver, "keep_previous", False) for saver in savers))
    if isinstance(writer := trainer.strategy.checkpoint_io, AsyncCheckpointIO):
        Ranks.of(trainer).attempt(writer.teardown)  # Waits for the writer thread. The next save restarts it.
    if savers and Request.REQUEUE in request:
        Ranks.of(trainer).on_first(lambda: slurm.link_for_resume(trainer, path))
    return path


def _claim_path(savers: list[ModelCheckpoint]) -> str:
    saver = min(savers, key=lambda saver: saver.save_weights_only)
    name = saver.CHECKPOINT_NAME_LAST
    bare = [other for other in savers if other.save_weights_only and other.dirpath == saver.dirpath]
    if any(other.save_last or other.filename == name for other in bare):
        # The resumed run would overwrite `last.ckpt` with a weights-only checkpoint.
        return saver.format_checkpoint_name({}, f"{name}-resumable")
    # Register the file with the callback. Otherwise `save_last` picks another name, and SLURM's link goes stale.
    saver.last_model_path = saver.last_model_path or saver.format_checkpoint_name({}, name)
    return saver.last_model_path


def _end_worker(trainer: L.Trainer) -> None:
    """End a rank of `ddp_notebook` or `ddp_spawn` by SIGTERM. After exit status 0, its launcher would wait forever."""
    try:
        for logger in trainer.loggers:  # Lightning finalizes loggers only in the parent, which has no logged rows.
            logger.finalize("failed")
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
