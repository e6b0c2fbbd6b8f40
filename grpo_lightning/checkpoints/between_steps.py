"""The moments in Lightning's loop when a step is wholly over, and resuming from a checkpoint that was saved in one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any


def call_between_steps(trainer: Any, action: Callable[[], None]) -> None:
    """Run `action` after each batch, once its validation and its epoch's end are over too.

    No hook comes so late: checkpoint callbacks, plateau schedulers and loggers all act after the last one.
    """
    epochs, batches = trainer.fit_loop, trainer.fit_loop.epoch_loop
    batches.on_advance_end = partial(_end_batch, batches, action)
    epochs.on_advance_end = partial(_end_epoch, epochs, action)


@contextmanager
def batch_uncounted(loop: Any, logged_steps: int = 0) -> Iterator[None]:
    """Save as `on_train_batch_end` does, from where a resume goes straight to the next batch.

    From any later point it would run what follows a validation, without that validation's metrics.
    """
    _count(loop, -1, -logged_steps)
    try:
        yield
    finally:
        _count(loop, 1, logged_steps)


def skip_finished_epoch(trainer: Any) -> None:
    """Make a run that resumes after an epoch's last batch start the next epoch as the unbroken run does.

    Lightning may end the finished epoch again, leave the next one uncounted, or drop the loader's state.
    """
    epochs, batches = trainer.fit_loop, trainer.fit_loop.epoch_loop
    progress = epochs.epoch_progress.total
    if not (epochs.is_resuming and progress.completed == progress.ready and batches._num_ready_batches_reached()):
        return
    if batches.restarted_on_train_batch_end:
        _count(batches, 1, 1)
    if states := epochs._combined_loader_states_to_load:
        epochs._combined_loader._load_state_dicts(states)
        epochs._combined_loader_states_to_load = []
        iter(epochs._data_fetcher)  # A restored loader's first pass may be the empty rest of the finished epoch.
    for loop in (epochs, batches, batches.val_loop):
        loop.on_iteration_done()


def _end_batch(loop: Any, action: Callable[[], None], *args: Any) -> None:
    type(loop).on_advance_end(loop, *args)
    if not loop._is_training_done:
        with batch_uncounted(loop, logged_steps=1):
            action()


def _end_epoch(loop: Any, action: Callable[[], None]) -> None:
    type(loop).on_advance_end(loop)
    action()


def _count(loop: Any, batches: int, logged_steps: int) -> None:
    loop.batch_progress.total.completed += batches
    loop.batch_progress.current.completed += batches
    loop._batches_that_stepped += logged_steps
