"""Refuses, before the weights are loaded, a run that would crash later or train on the wrong thing."""

from typing import Any

import lightning as L
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from transformers import TrainerState

from grpo_lightning.data import PromptDataModule


def prompt_data(trainer: L.Trainer) -> PromptDataModule:
    data = getattr(trainer, "datamodule", None)
    if not isinstance(data, PromptDataModule):
        raise TypeError(
            "GRPOModule needs a PromptDataModule, and cannot use a DataLoader: a step's prompts must not depend on"
            " how it is cut into batches. Pass `datamodule=PromptDataModule(train=your_prompts, prompts_per_step=4)`."
        )
    return data


def align_trainer(trainer: Any, data: PromptDataModule, val_every_n_steps: int | None) -> None:
    """Make the Trainer's limits, which count micro-batches, fall on whole optimizer steps."""
    accumulation = trainer.accumulate_grad_batches
    if any(isinstance(callback, GradientAccumulationScheduler) for callback in trainer.callbacks):
        raise ValueError("Remove GradientAccumulationScheduler: accumulation cuts a step, and does not set its size.")
    if trainer.overfit_batches:
        raise ValueError("`overfit_batches` does not apply. Give PromptDataModule only a few prompts instead.")
    if trainer.fast_dev_run:
        trainer.limit_train_batches = int(trainer.fast_dev_run) * accumulation
        return
    if data.is_streaming and trainer.max_steps == -1 and trainer.limit_train_batches == 1.0:
        raise ValueError("A stream starts again when it ends, so it has no epochs. Set `max_steps`.")
    if (batches := batches_per_epoch(trainer, data)) % accumulation:
        raise ValueError(
            f"`limit_train_batches` ends the epoch after {batches} micro-batches, inside an optimizer step. Make it a"
            f" multiple of `accumulate_grad_batches` ({accumulation}), or use `max_steps`."
        )
    if val_every_n_steps is not None and not data.has_val:
        raise ValueError("`val_every_n_steps` needs held-out prompts. Give PromptDataModule `val`, or unset it.")


def set_validation_interval(trainer: Any, val_every_n_steps: int | None) -> None:
    if val_every_n_steps is None or trainer.fast_dev_run or trainer.state.fn != "fit":
        return
    interval = val_every_n_steps * trainer.accumulate_grad_batches
    if trainer.val_check_interval not in (1.0, interval):
        raise ValueError("Give either `val_every_n_steps` or the Trainer's `val_check_interval`, not both.")
    trainer.val_check_interval, trainer.check_val_every_n_epoch = interval, None


def batches_per_epoch(trainer: L.Trainer, data: PromptDataModule) -> int:
    batches, limit = len(data.train_dataloader()), trainer.limit_train_batches
    return min(batches, limit) if isinstance(limit, int) else int(batches * limit)


def steps_per_epoch(trainer: L.Trainer) -> int:
    return batches_per_epoch(trainer, prompt_data(trainer)) // trainer.accumulate_grad_batches


def total_steps(trainer: L.Trainer) -> int | None:
    """Optimizer steps in the whole run, or None if it has no end.

    Lightning's `estimated_stepping_batches` sets the loader up as a side effect, before a resume has restored it.
    """
    limits = [trainer.max_steps] if trainer.max_steps != -1 else []
    if trainer.max_epochs is not None and trainer.max_epochs != -1:
        limits.append(trainer.max_epochs * steps_per_epoch(trainer))
    return min(limits, default=None)


def trainer_state(trainer: L.Trainer, step: int) -> TrainerState:
    """As TRL's reward functions expect it. Outside of `fit`, the run's length is unknown."""
    is_fitting, is_first = trainer.state.fn == "fit", trainer.is_global_zero
    return TrainerState(
        global_step=step,
        max_steps=(total_steps(trainer) or 0) if is_fitting else 0,
        epoch=step / steps_per_epoch(trainer) if is_fitting else 0.0,
        is_world_process_zero=is_first,
        is_local_process_zero=trainer.local_rank == 0,
    )
