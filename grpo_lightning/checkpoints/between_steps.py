"""The moments in Lightning's loop when a step is wholly over, and resuming from a checkpoint that was saved in one."""

from collections.abc import Callable
from functools import partial
from typing import Any


def call_between_steps(trainer: Any, action: Callable[[], None]) -> None:
    """Run `action` after each batch, once its validation and its epoch's end are over too.

    No hook comes so late: checkpoint callbacks, plateau schedulers and loggers all act after the last one.
    """
    epochs, batches = trainer.fit_loop, trainer.fit_loop.epoch_loop
    batches.on_advance_end = partial(_end_batch, batches, action)
    epochs.on_advance_end = partial(_end_epoch, epochs, action)


def skip_finished_epoch(trainer: Any) -> None:
    """Under `max_steps`, Lightning takes every resume for one inside an epoch, and would end a finished epoch again."""
    epochs, batches = trainer.fit_loop, trainer.fit_loop.epoch_loop
    is_finished = epochs.epoch_progress.total.completed == epochs.epoch_progress.total.ready
    if is_finished and batches.restarted_on_last and batches._num_ready_batches_reached():
        for loop in (epochs, batches, batches.val_loop):
            loop.on_iteration_done()


def _end_batch(loop: Any, action: Callable[[], None], *args: Any) -> None:
    type(loop).on_advance_end(loop, *args)
    if not loop._is_training_done:
        # A resume counts this batch itself. If it were counted already, it would repeat what follows a validation.
        _count_batches(loop, -1)
        try:
            action()
        finally:
            _count_batches(loop, +1)


def _end_epoch(loop: Any, action: Callable[[], None]) -> None:
    type(loop).on_advance_end(loop)
    action()


def _count_batches(loop: Any, count: int) -> None:
    loop._batches_that_stepped += count
    loop.batch_progress.total.completed += count
    loop.batch_progress.current.completed += count
