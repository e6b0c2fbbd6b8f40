"""Refuses, before the weights are loaded, a run that would crash later or train on the wrong thing."""

from typing import Any

import lightning as L
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.utilities import rank_zero_warn
from peft import PeftConfig
from transformers import TrainerState

from grpo_lightning.arguments import require_instance, require_integer, require_number
from grpo_lightning.data import PromptDataModule
from grpo_lightning.data.schedule import Schedule
from grpo_lightning.engines import Sampling
from grpo_lightning.engines.protocol import Engine
from grpo_lightning.objective import Objective


def check_arguments(
    *,
    objective: Objective,
    sampling: Sampling,
    val_sampling: Sampling | None,
    engine: Engine,
    peft_config: PeftConfig | None,
    max_logprob_gap: float | None,
    val_every_n_steps: int | None,
    seed: int,
    has_tools: bool,
) -> None:
    """Those of `GRPOModule`, alone and together."""
    require_instance("objective", objective, Objective)
    require_instance("sampling", sampling, Sampling)
    require_instance("val_sampling", val_sampling or sampling, Sampling)
    require_integer("num_generations", sampling.num_generations, 2, "GRPO learns by comparing a prompt's completions.")
    require_instance("engine", engine, Engine)
    require_integer("seed", seed, minimum=0)
    if peft_config is not None:
        require_instance("peft_config", peft_config, PeftConfig)
    if val_every_n_steps is not None:
        require_integer("val_every_n_steps", val_every_n_steps, minimum=1)
    if max_logprob_gap is not None:
        require_number("max_logprob_gap", max_logprob_gap, above=0)

    corrects = objective.vllm_importance_sampling_correction and not engine.is_the_policy
    if engine.overlap and not objective.vllm_importance_sampling_correction:
        raise ValueError("`overlap` trains on stale samples, so it needs `vllm_importance_sampling_correction`.")
    if engine.overlap and (has_tools or objective.dynamic_sampling_rounds):
        raise ValueError(
            "`overlap` generates a rollout in one go while the trainer is busy, but with tools or dynamic sampling what"
            " to generate depends on what came before. Switch one of them off."
        )
    if corrects and objective.loss_type == "vespo" and "sequence" in objective.vllm_importance_sampling_mode:
        raise ValueError(
            "VESPO multiplies the tokens' corrections up itself. Set `vllm_importance_sampling_mode` to"
            ' "token_truncate" or "token_mask".'
        )
    if not has_tools and any(one and one.max_tool_calling_iterations is not None for one in (sampling, val_sampling)):
        raise ValueError("`max_tool_calling_iterations` would have no effect without `tools` or an environment.")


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


def warn_of_no_spares(schedule: Schedule) -> None:
    if schedule.num_prompts <= schedule.prompts_per_step * schedule.steps_per_rollout:
        rank_zero_warn(
            f"A rollout takes all {schedule.num_prompts} prompts, so dynamic sampling has none to draw. Add prompts, or"
            " lower `prompts_per_step` or `steps_per_rollout`."
        )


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
