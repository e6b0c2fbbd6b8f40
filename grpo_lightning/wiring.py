"""Adds the callbacks that a run needs, unless the user has passed their own."""

from typing import Any

from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.strategies import DeepSpeedStrategy

from grpo_lightning.callbacks import AlignedCheckpoint, ReferencePolicy, VLLMWeightSync, Zero3Cleanup
from grpo_lightning.callbacks._graceful_exit import add_graceful_exit
from grpo_lightning.callbacks._wandb_run import SameWandbRun
from grpo_lightning.checkpoints.validation import OwedValidation
from grpo_lightning.progress_bar import with_step_progress_bar
from grpo_lightning.transfer.receiver import WeightReceiver


def add_callbacks(trainer: Any, reference: ReferencePolicy, needs_reference: bool, engine: object) -> ReferencePolicy:
    """Return the ReferencePolicy to use.

    The list is edited in place: Lightning would remove the user's callbacks of every type that a module returns.
    """
    trainer.callbacks = with_step_progress_bar(trainer.callbacks)
    for callback in trainer.callbacks:
        if type(callback) is ModelCheckpoint and vars(callback) == vars(ModelCheckpoint()):
            callback.__class__ = AlignedCheckpoint  # The same object, in case the user holds on to it.
        if isinstance(callback, ReferencePolicy) and callback.model_attr == "model":
            if callback.sync_ref_model and not needs_reference and trainer.state.fn == "fit":
                raise ValueError("`sync_ref_model` would have no effect: at `beta=0` nothing reads the reference.")
            reference, needs_reference = callback, False
    if needs_reference:
        trainer.callbacks.insert(0, reference)
    synced = [callback.engine for callback in trainer.callbacks if isinstance(callback, VLLMWeightSync)]
    if isinstance(engine, WeightReceiver) and engine not in synced:
        trainer.callbacks.insert(0, VLLMWeightSync(engine))
    has_cleanup = any(isinstance(callback, Zero3Cleanup) for callback in trainer.callbacks)
    if isinstance(trainer.strategy, DeepSpeedStrategy) and not has_cleanup:
        trainer.callbacks.insert(0, Zero3Cleanup())
    uses_wandb = any(isinstance(logger, WandbLogger) for logger in trainer.loggers)
    if uses_wandb and not any(isinstance(callback, SameWandbRun) for callback in trainer.callbacks):
        trainer.callbacks.insert(0, SameWandbRun())
    if not any(isinstance(callback, OwedValidation) for callback in trainer.callbacks):
        trainer.callbacks.insert(0, OwedValidation())
    add_graceful_exit(trainer)
    return reference
