"""Saves the last finished step when an error ends a run."""

import logging
import uuid
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import lightning as L
from lightning.pytorch.utilities.exceptions import SIGTERMException
from typing_extensions import override

from grpo_lightning._common import secrets
from grpo_lightning._common.interrupts import StopRequested, stop
from grpo_lightning._common.memory import is_out_of_memory
from grpo_lightning._compat.lightning import around_fit_loop, leave_fit
from grpo_lightning.callbacks._checkpoint_guard import savers_of
from grpo_lightning.callbacks._graceful_exit import SAME_COMMAND, leave, save_last_step, what_is_safe
from grpo_lightning.checkpoint_io.files import is_unwritten
from grpo_lightning.distributed import fsdp, zero
from grpo_lightning.distributed.meetings import Meetings
from grpo_lightning.distributed.ranks import Ranks, mark_raised_on_every_rank
from grpo_lightning.training.passes import Passes

log = logging.getLogger(__name__)

OTHER_COMMAND = "run `grpo-lightning fit` with that change and `--ckpt_path last`"
LESS_MEMORY = (
    "To need less memory, raise `accumulate_grad_batches`, set `gradient_checkpointing`, or lower"
    " `max_completion_length`, the engine's `decoding_gigabytes` or a reward model's `batch_size`."
)


class Rescue(L.Callback):
    """Saves the last finished step when the fit loop raises.

    It wraps the fit loop, because Lightning does not call `on_exception` in the ranks of `ddp_notebook`.

    Attributes:
        passes: Repeats a step when memory runs out.
    """

    def __init__(self) -> None:
        self._first_step: int | None = None
        self.passes = Passes()

    @override
    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        self.passes.is_updating, self._first_step = False, None
        if stage == "fit":
            around_fit_loop(trainer, partial(self._run, trainer))

    @override
    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._first_step = trainer.global_step

    @override
    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        """Mark the update as finished. This runs after our callbacks that complete a step, and before the user's."""
        self.passes.is_updating = False

    @override
    def on_exception(self, trainer: L.Trainer, pl_module: L.LightningModule, exception: BaseException) -> None:
        secrets.scrub(exception)

    def _run(self, trainer: Any, loop: Callable[[], None]) -> None:
        meetings = None
        if trainer.world_size > 1:
            meetings = Meetings(trainer.global_rank, trainer.world_size, Ranks.of(trainer).of_first(uuid.uuid4().hex))
        try:
            with meetings.held() if meetings else nullcontext(), self.passes.running(trainer):
                loop()
        except (SIGTERMException, type(leave_fit())):
            raise
        except BaseException as error:
            if isinstance(error, SystemExit) and trainer.received_sigterm:  # `leave` has saved the run.
                raise
            secrets.scrub(error)
            if isinstance(error, KeyboardInterrupt) and stop.number:  # A second Ctrl-C: exit without saving.
                if trainer.is_global_zero:
                    log.warning("Ctrl-C stopped the run at once. %s", what_is_safe(trainer))
                raise
            saved = self._save(trainer, error, meetings)
            if isinstance(error, StopRequested):
                leave(trainer, error.args[0], saved)
            if is_out_of_memory(error) and not getattr(error, "__notes__", None):
                error.add_note(LESS_MEMORY)
            cause = "Running out of memory" if is_out_of_memory(error) else type(error).__name__
            error.add_note(f"{cause} stopped the run after step {trainer.global_step}. {saved}")
            raise
        finally:
            stop.clear()

    def _save(self, trainer: Any, error: BaseException, meetings: Meetings | None) -> str:
        """Save the last finished step if possible.

        Returns a message that names the saved step, or why saving failed.
        """
        safe = partial(what_is_safe, trainer, command=OTHER_COMMAND if is_out_of_memory(error) else SAME_COMMAND)
        try:
            are_together = meetings is None or meetings.agree_on(error)
            is_whole = are_together and not any(Ranks.of(trainer).gather(self.passes.is_updating))
        except RuntimeError:  # A rank has died.
            are_together = is_whole = False
        if are_together:
            mark_raised_on_every_rank(error)
        is_news = self._first_step not in (None, trainer.global_step) and not is_unwritten(error)
        if not (is_news and savers_of(trainer)):
            return safe()
        if not is_whole:
            why = "the weights were in the middle of an update" if are_together else "the other ranks did not answer"
            return f"That step could not be saved, because {why}. {safe()}"
        try:
            module = trainer.lightning_module
            module.zero_grad()  # Free some memory for the save, in case the error was running out of it.
            zero.forget_aborted_forward(module)
            zero.release(zero.engine_of(trainer))
            fsdp.reshard(module)
            return safe(save_last_step(trainer))
        except Exception as failure:
            return f"Saving that step failed with {type(failure).__name__}: {failure}. {safe()}"
