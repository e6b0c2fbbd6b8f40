"""Refuses, before the weights are loaded, a run that would crash later or train on the wrong thing."""

from typing import Any

from lightning.pytorch import callbacks
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.model_helpers import is_overridden

from grpo_lightning import strategies
from grpo_lightning._common.arguments import require_instance, require_integer, require_number
from grpo_lightning._compat.lightning import forget_replacements, is_compiled
from grpo_lightning.callbacks import AlignedCheckpoint
from grpo_lightning.data import PromptDataModule
from grpo_lightning.data.schedule import Tickets
from grpo_lightning.engines import Engine, Sampling
from grpo_lightning.objective import Objective
from grpo_lightning.rollout.chat_format import made_up_chat
from grpo_lightning.rollout.run import Run, batches_per_epoch
from grpo_lightning.teachers import Teacher, VLLMTeacher
from grpo_lightning.training import noise
from grpo_lightning.training.optimizer import OptimizerOptions
from grpo_lightning.training.parts import Parts
from grpo_lightning.training.progress_bar import with_step_progress_bar
from grpo_lightning.training.schedules import NamedSchedule

SPLITS = {"fit": ("train", "val"), "validate": ("val",), "test": ("test",), "predict": ("test",)}


def check_options(module: Any, parts: Parts) -> None:
    """Check the options of `GRPOModule`, each alone and in combination."""
    objective, sampling, val_sampling, engine = module.objective, module.sampling, module.val_sampling, module.engine
    require_instance("objective", objective, Objective)
    require_instance("sampling", sampling, Sampling)
    require_instance("val_sampling", val_sampling or sampling, Sampling)
    _check_distillation(objective, parts)
    fewest = 1 if parts.teacher else 2
    require_integer(
        "num_generations", sampling.num_generations, fewest, "GRPO learns by comparing a prompt's completions."
    )
    require_instance("engine", engine, Engine)
    require_integer("seed", module.seed, minimum=0)
    if module.val_every_n_steps is not None:
        require_integer("val_every_n_steps", module.val_every_n_steps, minimum=1)
    if module.max_logprob_gap is not None:
        require_number("max_logprob_gap", module.max_logprob_gap, above=0)

    corrects = objective.vllm_importance_sampling_correction and not engine.is_the_policy
    if engine.overlap and not objective.vllm_importance_sampling_correction:
        raise ValueError("`overlap` trains on stale samples, so it needs `vllm_importance_sampling_correction`.")
    if engine.overlap and (parts.has_episodes or objective.dynamic_sampling_rounds):
        raise ValueError(
            "`overlap` sends all the prompts of a rollout to the engine at once. That cannot work with an agent, tools"
            " or dynamic sampling, where the next prompt depends on earlier completions. Switch one of them off."
        )
    if corrects and objective.loss_type == "vespo" and "sequence" in objective.vllm_importance_sampling_mode:
        raise ValueError(
            "VESPO multiplies the tokens' corrections together, so it needs a correction for each token. Set"
            ' `vllm_importance_sampling_mode` to "token_truncate" or "token_mask".'
        )
    if not parts.toolbox and any(
        one and one.max_tool_calling_iterations is not None for one in (sampling, val_sampling)
    ):
        raise ValueError("`max_tool_calling_iterations` would have no effect without `tools` or an environment.")
    if not parts.has_episodes and any(one and one.max_turns is not None for one in (sampling, val_sampling)):
        raise ValueError("`max_turns` would have no effect without an `agent`, `tools` or an environment.")


def _check_distillation(objective: Objective, parts: Parts) -> None:
    if parts.teacher and not objective.distillation_coef:
        raise ValueError("The `teacher` would have no effect. Set `objective=Objective(distillation_coef=1.0)`.")
    if objective.distillation_coef and not parts.teacher:
        raise ValueError("`distillation_coef` needs a `teacher`. Give one, or leave it out.")
    if parts.teacher and objective.dynamic_sampling_rounds:
        raise ValueError(
            "Dynamic sampling replaces groups whose rewards tie, but the model can still learn from such groups with a"
            " `teacher`. Leave `dynamic_sampling_rounds` out."
        )


def prepare_trainer(trainer: Any, val_every_n_steps: int | None, optimizer: OptimizerOptions) -> None:
    """Check and adjust the Trainer. This runs before the ranks connect and before the callbacks are set up."""
    forget_replacements(trainer)
    is_fitting, finders = trainer.state.fn == "fit", callbacks.LearningRateFinder | callbacks.BatchSizeFinder
    if any(isinstance(callback, finders) for callback in trainer.callbacks):
        trainer.callbacks = [callback for callback in trainer.callbacks if not isinstance(callback, finders)]
        raise ValueError(
            "Lightning's Tuner cannot tune GRPO. The loss stays near 0 at any learning rate, so compare short runs by"
            " their reward. To fit a step into memory, raise `accumulate_grad_batches`, which never changes the update."
        )
    if is_compiled(trainer.lightning_module):
        raise ValueError("`torch.compile` cannot trace GRPO's step, which generates text. Pass the module uncompiled.")
    has_length = trainer.max_steps != -1 or trainer.max_epochs not in (None, -1)
    if is_fitting and optimizer.schedule.needs_total_steps and not has_length:
        raise ValueError("A warm-up or decay needs the run's length. Set `max_steps` or `max_epochs`.")
    is_loaded = "model" in dict(trainer.lightning_module.named_children())
    if not is_loaded and any(isinstance(one, callbacks.StochasticWeightAveraging) for one in trainer.callbacks):
        raise ValueError(
            "StochasticWeightAveraging copies the module before its model is loaded, and so would average nothing. Use"
            " Lightning's `WeightAveraging` instead."
        )
    strategies.prepare_strategy(trainer)
    if is_fitting and val_every_n_steps is not None and not trainer.fast_dev_run:
        interval = val_every_n_steps * trainer.accumulate_grad_batches
        if trainer.val_check_interval not in (1.0, interval):
            raise ValueError("Give either `val_every_n_steps` or the Trainer's `val_check_interval`, not both.")
        trainer.val_check_interval, trainer.check_val_every_n_epoch = interval, None
    trainer.callbacks = noise.with_parameter_count(with_step_progress_bar(trainer.callbacks))
    noise.hide_lightnings_own_deprecations()
    for callback in trainer.callbacks:
        if type(callback) is callbacks.ModelCheckpoint and vars(callback) == vars(callbacks.ModelCheckpoint()):
            callback.__class__ = AlignedCheckpoint  # In place, because the user may hold a reference to the callback.


def admit_data(run: Run, stage: str, parts: Parts, val_every_n_steps: int | None) -> int:
    """Read and check the prompts that `stage` needs, and tell the engine what to expect.

    Returns an upper bound on the number of tokens in a prompt plus its completion.
    """
    data, toolbox, longest = run.data, parts.toolbox, 0
    for split in SPLITS[stage] if stage != "fit" or data.has_val else ["train"]:
        encoder = run.encoder(split).with_tools(toolbox.all_schemas)
        length = data.admit(split, encoder, run.seed, parts.check_data)
        # An agent or an environment may add to a prompt, up to the limit.
        length = max(length, (encoder.limit or 0) if parts.agent or toolbox.has_environments else 0)
        longest = max(longest, length + run.sampling_for(split).max_completion_length)
    for model in parts.rewards.models if toolbox else ():
        chat = made_up_chat([{"role": "tool", "name": "tool", "content": "result"}])
        model.check_can_read([*chat, {"role": "assistant", "content": "answer"}])
    _check_loaders(run, stage)
    strategies.check_can_shard(run.trainer, run.source.config)
    _ = run.balance_coefficient  # Raises if `router_aux_loss_coef` is set for a model that has no experts.
    if parts.teacher and stage != "predict":
        _check_teacher(run, parts.teacher, longest)

    if parts.agent or run.sampling.stop_strings or run.sampling_for("val").stop_strings:
        run.engine.tokenizer = run.source.tokenizer
    run.engine.vision = run.source.vision
    for sampling in (run.sampling, run.sampling_for("val")):
        if (last := max(sampling.suppress_tokens or [0])) >= run.source.vocabulary_size:
            raise ValueError(
                f"`suppress_tokens` has the id {last}, but the model has {run.source.vocabulary_size} tokens."
            )
    run.engine.expect(run.sampling, longest)
    run.engine.locate_base(run.source.base_options)
    if stage == "fit":
        _align_trainer(run.trainer, data, val_every_n_steps)
        schedule, is_dynamic = data.schedule, run.objective.dynamic_sampling_rounds > 0
        if is_dynamic and schedule.num_prompts <= schedule.prompts_per_step * schedule.steps_per_rollout:
            rank_zero_warn(
                f"A rollout takes all {schedule.num_prompts} prompts, so dynamic sampling has no fresh prompts to use."
                " Add prompts, or lower `prompts_per_step` or `steps_per_rollout`."
            )
    return longest


def check_optimization(run: Run, schedule: NamedSchedule, has_own_step: bool) -> None:
    if not run.trainer.lightning_module.automatic_optimization and not has_own_step:
        raise ValueError(
            "With `automatic_optimization = False` nothing would step the optimizer, so the model would not change."
            " Leave it on, or override `training_step` and step the optimizer there."
        )
    if (schedule.monitor or "").startswith("val/") and not run.data.has_val:
        raise ValueError(
            f'The "{schedule.name}" schedule follows `{schedule.monitor}`, so it needs held-out prompts. Give'
            ' PromptDataModule `val`, or put {"monitor": "reward"} in `lr_scheduler_kwargs` to follow training.'
        )


def _check_teacher(run: Run, teacher: Teacher | VLLMTeacher, longest_sequence: int) -> None:
    if run.source.vision is not None:
        raise ValueError("A `teacher` reads only text, and these prompts have images. Leave one of the two out.")
    teacher.check(run.source, longest_sequence, run.sampling.temperature)
    if isinstance(teacher, Teacher):
        strategies.check_can_shard(run.trainer, teacher.config)


def _check_loaders(run: Run, stage: str) -> None:
    for name in [f"{split}_dataloader" for split in (SPLITS[stage] if stage != "predict" else ["predict"])]:
        loaders = getattr(run.data, name)()
        are_ours = all(isinstance(one, Tickets) for one in (loaders if isinstance(loaders, list) else [loaders]))
        if is_overridden(name, run.trainer.lightning_module) or not are_ours:
            raise TypeError(
                f"Your `{name}` would be ignored: the step's number decides its prompts, so that they do not depend"
                " on accumulation, ranks or resuming. Give the rows to `PromptDataModule`, as a list, a data set or a"
                " stream. To change them at each step, override the module's `generate`."
            )


def _align_trainer(trainer: Any, data: PromptDataModule, val_every_n_steps: int | None) -> None:
    """Make the Trainer's limits, which count micro-batches, fall on whole optimizer steps."""
    accumulation = trainer.accumulate_grad_batches
    if any(isinstance(callback, callbacks.GradientAccumulationScheduler) for callback in trainer.callbacks):
        raise ValueError("Remove GradientAccumulationScheduler: the size of a step is set by `prompts_per_step`.")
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
