"""Refuses, before the weights are loaded, a run that would crash later or train on the wrong thing."""

from typing import Any

import lightning as L
from lightning.pytorch.callbacks import GradientAccumulationScheduler

from grpo_lightning.data import PromptDataModule
from grpo_lightning.data.prompts import Prompts
from grpo_lightning.policy.loading import ModelSource, context_length
from grpo_lightning.policy.tokens import encode_prompt


def prompt_data(trainer: L.Trainer) -> PromptDataModule:
    data = getattr(trainer, "datamodule", None)
    if not isinstance(data, PromptDataModule):
        raise TypeError(
            "GRPOModule needs a PromptDataModule, and cannot use a DataLoader: a step's prompts must not depend on"
            " how it is cut into batches. Pass `datamodule=PromptDataModule(train=your_prompts, prompts_per_step=4)`."
        )
    return data


def check_prompts(prompts: Prompts, source: ModelSource, max_completion_length: int) -> int:
    """Every prompt must render, and leave room for a whole completion. Returns the most tokens that the two take."""
    limit, tokenizer, longest = context_length(source.config), source.tokenizer, 0
    for index, row in enumerate(prompts):
        try:
            length = len(encode_prompt(tokenizer, row["prompt"]))
        except Exception as error:
            raise ValueError(f"{prompts.describe(index)} has a prompt that cannot be tokenized: {error}.") from error
        if not length:
            raise ValueError(
                f"{prompts.describe(index)} has a prompt with no tokens. Remove it, or check that the tokenizer's"
                " files are there."
            )
        if limit is not None and length + max_completion_length > limit:
            raise ValueError(
                f"{prompts.describe(index)} has a prompt that is too long: its {length} tokens and"
                f" `max_completion_length` {max_completion_length} exceed the model's {limit} positions. Shorten or"
                " remove the prompt, or lower `max_completion_length`."
            )
        longest = max(longest, length)
    return longest + max_completion_length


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
    if (batches := batches_per_epoch(trainer, data)) % accumulation:
        raise ValueError(
            f"`limit_train_batches` ends the epoch after {batches} micro-batches, inside an optimizer step. Make it a"
            f" multiple of `accumulate_grad_batches` ({accumulation}), or use `max_steps`."
        )
    if val_every_n_steps is not None and data.val_prompts is None:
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
