"""Adds the callbacks that a run needs, unless the user has passed their own."""

from typing import Any

import lightning as L
from lightning.pytorch.loggers import WandbLogger

from grpo_lightning.callbacks import ReferencePolicy, VLLMWeightSync, Zero3Cleanup
from grpo_lightning.callbacks._graceful_exit import add_graceful_exit
from grpo_lightning.callbacks._wandb_run import SameWandbRun
from grpo_lightning.distributed import zero
from grpo_lightning.rollout.run import Run
from grpo_lightning.training.evaluation import Evaluation
from grpo_lightning.training.owed_validation import OwedValidation
from grpo_lightning.training.rescue import Rescue
from grpo_lightning.weight_sync.receiver import WeightReceiver

# A step is complete, and safe to save, only after these callbacks have run.
FINISH_A_STEP = (Zero3Cleanup, ReferencePolicy, OwedValidation)


def add_callbacks(
    run: Run, stage: str, reference: ReferencePolicy, evaluation: Evaluation, rescue: Rescue
) -> ReferencePolicy:
    """Return the ReferencePolicy to use: the user's own, or else `reference`.

    This runs after the Trainer has set up its callbacks, including any from a subclass's `configure_callbacks`.
    """
    trainer: Any = run.trainer
    needs_reference = run.objective.beta > 0 and stage == "fit"

    def present(kind: type) -> list[Any]:
        return [callback for callback in trainer.callbacks if isinstance(callback, kind)]

    def add(callback: L.Callback) -> None:
        trainer.callbacks.insert(len(present(Zero3Cleanup)), callback)  # Zero3Cleanup has to stay first.
        callback.setup(trainer, trainer.lightning_module, stage)

    # Rescue goes right after the callbacks that finish a step. The callbacks that are added below end up before it.
    trainer.callbacks = [callback for callback in trainer.callbacks if not isinstance(callback, Rescue)]
    finishers = [at for at, one in enumerate(trainer.callbacks, 1) if isinstance(one, FINISH_A_STEP)]
    trainer.callbacks.insert(max(finishers, default=0), rescue)
    rescue.setup(trainer, trainer.lightning_module, stage)
    if own := [callback for callback in present(ReferencePolicy) if callback.model_attr == "model"]:
        reference = own[-1]
        if reference.sync_ref_model and not needs_reference and stage == "fit":
            raise ValueError("`sync_ref_model` would have no effect: at `beta=0` nothing reads the reference.")
    elif needs_reference:
        add(reference)
    if isinstance(run.engine, WeightReceiver) and run.engine not in [sync.engine for sync in present(VLLMWeightSync)]:
        add(VLLMWeightSync(run.engine))
    if evaluation not in trainer.callbacks:
        add(evaluation)
    uses_wandb = any(isinstance(logger, WandbLogger) for logger in trainer.loggers)
    needs = {Zero3Cleanup: zero.is_deepspeed(trainer), SameWandbRun: uses_wandb, OwedValidation: True}
    for kind, is_needed in needs.items():
        if is_needed and not present(kind):
            add(kind())
    add_graceful_exit(trainer)
    return reference
