"""GRPO as a LightningModule. The algorithm comes first in this file, and Lightning's hooks follow."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

import lightning as L
import torch
from lightning.pytorch.utilities import AttributeDict
from peft import LoraConfig, PeftModel
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

from grpo_lightning import strategies
from grpo_lightning._common.arguments import require_instance
from grpo_lightning._common.interrupts import spoiled_by_stop
from grpo_lightning._common.lazy import lightning_cli
from grpo_lightning._common.modes import keeping_rotary_precision
from grpo_lightning._common.stopwatch import Stopwatch
from grpo_lightning._common.unknown_options import explains_unknown_options
from grpo_lightning._compat.lightning import trainer_of, window_is_open
from grpo_lightning._compat.torch import module_casts
from grpo_lightning.callbacks import ReferencePolicy
from grpo_lightning.callbacks._wandb_run import continue_saved_runs
from grpo_lightning.checkpoint_io import schema, weights
from grpo_lightning.checkpoint_io.reading import read_checkpoint, read_header
from grpo_lightning.checkpoint_io.resuming import verified_checkpoint, verify
from grpo_lightning.distributed.fsdp import replicas_as_tensors
from grpo_lightning.engines import Engine, Sampling, TorchEngine
from grpo_lightning.objective import AdvantageInputs, LossInputs, Objective
from grpo_lightning.objective.advantages import advantages, checked_advantages
from grpo_lightning.objective.loss import token_losses
from grpo_lightning.objective.terms import checked_losses
from grpo_lightning.policy import quantization
from grpo_lightning.policy.loading import ModelSource
from grpo_lightning.policy.policy import Policy
from grpo_lightning.rewards import Reward, RewardModel
from grpo_lightning.rollout.agent import DEFAULT_TIMEOUT, Agent
from grpo_lightning.rollout.failures import rank_failures_last
from grpo_lightning.rollout.generator import Generator
from grpo_lightning.rollout.mcp_tools import MCPTools
from grpo_lightning.rollout.queue import RolloutQueue, held_out_prompts
from grpo_lightning.rollout.run import Run, total_steps
from grpo_lightning.rollout.scoring import checked_rollout, checked_scores, score
from grpo_lightning.rollout.toolbox import DEFAULT_LIMITS, CallLimits, Toolbox
from grpo_lightning.rollout.types import PromptBatch, Rollout
from grpo_lightning.teachers import Teacher, VLLMTeacher
from grpo_lightning.training import hyperparameters, noise, preflight, wiring
from grpo_lightning.training.checkpoint import RunState
from grpo_lightning.training.evaluation import Evaluation, note_teacher_gap, predictions
from grpo_lightning.training.health import Health, check_logprob_gap
from grpo_lightning.training.hooks import always_runs, complete_overrides
from grpo_lightning.training.metrics import StepMetrics
from grpo_lightning.training.micro_batches import Plan, plan_steps
from grpo_lightning.training.models import Models, add_frozen_models
from grpo_lightning.training.moving import Move
from grpo_lightning.training.optimization import Optimization
from grpo_lightning.training.optimizer import OptimizerOptions
from grpo_lightning.training.parts import Parts
from grpo_lightning.training.rescue import Rescue
from grpo_lightning.training.schedules import NamedSchedule
from grpo_lightning.training.step import Step

noise.hide_advertisements()


@module_casts
@explains_unknown_options
class GRPOModule(L.LightningModule):
    """Trains a causal language model with GRPO.

    To change the algorithm, override `generate`, `compute_rewards`, `compute_advantages` or `compute_loss`:

    ```python
    class Signed(GRPOModule):
        def compute_advantages(self, inputs):
            return super().compute_advantages(inputs).sign()
    ```

    With several ranks, every rank calls `generate`, `compute_rewards` and `compute_advantages` on all prompts of the
    step. `generate` and `compute_rewards` also run in validation, `test` and `predict`.

    Args:
        model: The model to train: a hub id, a folder or a loaded model. It may be a trained LoRA adapter.
        rewards: The reward functions. Wrap one in a `Reward` to weight it, and use `RewardModel` for a classifier. In
            YAML, give a function by its import path.
        tokenizer: A tokenizer, a processor, a hub id or a folder. It is required if `model` is a loaded model.
        peft_config: Train a new LoRA adapter with these settings, and leave the model's own weights frozen.
        quantization_config: Load the frozen base model in 4 bits. Give a `BitsAndBytesConfig` or its arguments.
        objective: The options of the advantages and the loss.
        sampling: How completions are sampled.
        val_sampling: How completions are sampled in validation, `test` and `predict`. It defaults to `sampling`.
        engine: What generates the completions: `TorchEngine()` (the default), `VLLMEngine` or `VLLMServerEngine`.
        optimizer: A function that builds the optimizer from the trainable parameters. The default is AdamW.
        lr_scheduler: A function that builds a scheduler from the optimizer. It advances once per optimizer step.
        learning_rate: The learning rate of the default optimizer, 1e-6 if unset. LoRA needs 10 to 100 times that.
        weight_decay: Weight decay for all parameters but norms and biases. It overrides that of your own `optimizer`.
            The default optimizer has none unless this is set.
        lr_scheduler_type: The schedule after the warm-up, by its name in transformers, such as "linear" or "cosine".
        lr_scheduler_kwargs: That schedule's options, such as `{"min_lr_rate": 0.1}` for "cosine_with_min_lr".
        warmup_ratio: The share of all steps over which the learning rate rises from 0.
        warmup_steps: The length of the warm-up in optimizer steps. A value below 1 is a share of all steps.
        model_init_kwargs: Arguments for `from_pretrained`, such as `dtype` (fp32 by default) or `revision`.
        trust_remote_code: Allow Python code that comes with the model or the tokenizer to run.
        gradient_checkpointing: Recompute each layer in the backward pass, to save memory.
        fast_path: Compute each prompt once for all its completions, if a check shows that the model allows it.
        max_logprob_gap: Stop the run if the sampler's and the trainer's log-probs differ by more than this, on average
            over a step. None turns the check off.
        val_every_n_steps: Validate after this many optimizer steps, instead of after each epoch.
        seed: Decides the order of the prompts, every sampled token and a new adapter's initial weights.
        tools: Functions that the model may call, sync or async. Each needs type hints and a docstring.
        environment_factory: Creates an environment for each completion: an object whose public methods are tools. For
            several kinds of environment, give a dict of factories by name.
        tool_timeout: The seconds that one call to a tool or an environment may take, not counting time in the queue.
        tool_concurrency: The most calls to tools and environments that a rank runs at once.
        train_vision_tower: Whether to train the part of the model that reads images. By default it is frozen. If you
            pass a loaded model, its own `requires_grad` flags are the default.
        processor_kwargs: Settings of the model's image processor, such as `max_pixels` or `do_image_splitting`.
        agent: Your own function, sync or async, that plays one episode by calling `policy.generate`. It gets the
            policy, and the data's columns by name. If it returns a number, that number is a reward.
        agent_timeout: The seconds that the agent may take in one episode. Time in `policy.generate` does not count.
        agent_concurrency: The most episodes that a rank runs at once. By default there is no limit.
        teacher: A model to distil from, together with `Objective(distillation_coef=...)`. Give a hub id, a folder, a
            loaded model or the URL of a vLLM server. For more options, give a `Teacher` or a `VLLMTeacher`.
    """

    model: nn.Module

    def __init__(
        self,
        model: str | Path | PreTrainedModel | PeftModel,
        rewards: list[Callable[..., Any] | Reward | RewardModel],
        *,
        tokenizer: str | PreTrainedTokenizerBase | ProcessorMixin | None = None,
        peft_config: LoraConfig | None = None,
        quantization_config: dict | Any = None,
        objective: Objective = Objective(),
        sampling: Sampling = Sampling(),
        val_sampling: Sampling | None = None,
        engine: Engine | None = None,
        optimizer: "lightning_cli.OptimizerCallable | None" = None,
        lr_scheduler: "lightning_cli.LRSchedulerCallable | None" = None,
        learning_rate: float | None = None,
        weight_decay: float | None = None,
        lr_scheduler_type: str = "constant",
        lr_scheduler_kwargs: dict[str, int | float | bool | list[float] | str | None] | None = None,
        warmup_ratio: float = 0.0,
        warmup_steps: int | float = 0,
        model_init_kwargs: dict | None = None,
        trust_remote_code: bool = False,
        gradient_checkpointing: bool = False,
        fast_path: bool = True,
        max_logprob_gap: float | None = 0.3,
        val_every_n_steps: int | None = None,
        seed: int = 0,
        tools: list[Callable[..., Any] | MCPTools] | None = None,
        environment_factory: type | Callable[[], Any] | dict[str, type | Callable[[], Any]] | None = None,
        tool_timeout: float = DEFAULT_LIMITS.timeout,
        tool_concurrency: int = DEFAULT_LIMITS.concurrency,
        train_vision_tower: bool | None = None,
        processor_kwargs: dict | None = None,
        agent: Callable[..., Any] | None = None,
        agent_timeout: float = DEFAULT_TIMEOUT,
        agent_concurrency: int | None = None,
        teacher: str | Path | Teacher | VLLMTeacher | PreTrainedModel | PeftModel | None = None,
    ) -> None:
        super().__init__()
        self.objective, self.sampling, self.val_sampling = objective, sampling, val_sampling
        self.engine, self.max_logprob_gap = engine or TorchEngine(), max_logprob_gap
        self.learning_rate, self.weight_decay = learning_rate, weight_decay
        self.lr_scheduler_type, self.lr_scheduler_kwargs = lr_scheduler_type, lr_scheduler_kwargs
        self.warmup_ratio, self.warmup_steps = warmup_ratio, warmup_steps
        self.val_every_n_steps, self.seed = val_every_n_steps, seed
        self._build_optimizer, self._build_scheduler = optimizer, lr_scheduler

        toolbox = Toolbox(tools, environment_factory, CallLimits(tool_timeout, tool_concurrency))
        self._parts = Parts(rewards, toolbox, Agent(agent, agent_timeout, agent_concurrency), teacher)
        preflight.check_options(self, self._parts)
        self._optimizer_options.check_one_rate()
        init_kwargs = quantization.loading_options(model_init_kwargs or {}, quantization_config)
        source = ModelSource(model, tokenizer, init_kwargs, trust_remote_code, processor_kwargs=processor_kwargs)
        passes = {"fast_path": fast_path, "gradient_checkpointing": gradient_checkpointing}
        self._models = Models(source, peft_config, train_vision_tower, **passes)
        self._reference, self._queue = ReferencePolicy(), RolloutQueue()
        self._stopwatch, self._step_metrics, self._health = Stopwatch(), StepMetrics(), Health()
        self._rollout_generator = Generator(self._parts.agent, toolbox, self._stopwatch)
        self._optimization, self._evaluation, self._rescue = Optimization(), Evaluation(), Rescue()
        self._run_state = RunState(self._parts, self._queue, self._optimization)
        self._hyperparameters = hyperparameters.Hyperparameters(self, source)
        self.save_hyperparameters(self._hyperparameters.describe(self))
        weights.leave_out_unchanging(self)
        if source.built is not None:
            self._models.policy_of(self)

    # The algorithm.

    def training_step(self, batch: Tensor, batch_idx: int) -> dict[str, Any]:
        """Train on one micro-batch. `batch` is a placeholder, because the step's number decides the prompts."""
        run, passes = self._run, self._rescue.passes
        place = passes.place(batch_idx % self.trainer.accumulate_grad_batches)
        with replicas_as_tensors(self):
            if passes.begins_step(place):
                self._begin_step(run)
                if self._queue.needs_rollout(run):
                    rollout = self._generate_and_score(self._queue.prompts(run))
                    if self.objective.dynamic_sampling_rounds:
                        self._queue.replace_tied_groups(rollout, run, self._generate_and_score)
                    result = checked_advantages(self.compute_advantages(rollout.outcome), rollout.outcome)
                    rollout.advantages = run.ranks.of_first(result)
                    self.compute_reference_logprobs(rollout)
                    self.compute_teacher_logprobs(rollout)
                    self._health.observe(rollout, self.objective.mask_truncated_completions)
                    self._queue.current = rollout
                passes.step = self._plan_step(run, passes.pieces)

            step: Any = passes.step
            inputs = step.loss_inputs(place)  # The policy's forward pass.
            loss = step.reduce(place, inputs, checked_losses(self.compute_loss(inputs), inputs))

        return {"loss": loss} | ({"completions": self._finish_step(run, step)} if step.is_last(place) else {})

    def _generate_and_score(self, prompts: PromptBatch) -> Rollout:
        """Every rank uses rank 0's scores, because all ranks must split the step into the same micro-batches."""
        ranks = self._run.ranks
        with self._rollout_generator.environments, replicas_as_tensors(self), spoiled_by_stop(ranks.gather):
            rollout = checked_rollout(self.generate(prompts), prompts, ranks)
            with self._stopwatch.phase("reward"):
                scores = checked_scores(self.compute_rewards(rollout), rollout, bool(self._parts.teacher))
                rollout.scores = ranks.of_first(scores)
        rollout.weights = {name: self._parts.rewards.weights.get(name, 1.0) for name in rollout.scores}
        rank_failures_last(rollout)
        rollout.environments = []
        return rollout

    def generate(self, prompts: PromptBatch) -> Rollout:
        """Sample a group of completions for each prompt. The ranks share the work, and each gets the whole result."""
        require_instance("prompts", prompts, PromptBatch, "To sample from a trained model, use `Trainer.predict`.")
        return self._rollout_generator.generate(prompts, self._run, self.model)

    def compute_rewards(self, rollout: Rollout) -> dict[str, Tensor]:
        """Score the completions. Each reward's name maps to a [prompts, completions] tensor, with NaN for no score.

        A subclass may add a name of its own to the result. That reward gets the weight 1.
        """
        return score(rollout, self._parts.rewards, self._run, self._parts.agent.name)

    def compute_advantages(self, inputs: AdvantageInputs) -> Tensor:
        """How much better each completion is than the others of its prompt, [prompts, completions].

        By default that is (reward - the group's mean) / the group's standard deviation. A subclass may instead return
        an advantage for each token, with the shape [prompts, completions, tokens of the longest completion].
        """
        return advantages(inputs, self.objective)

    def compute_reference_logprobs(self, rollout: Rollout) -> None:
        """Record each token's log-prob under the starting policy, if the KL penalty needs it."""
        if self.objective.beta:
            with self._stopwatch.phase("reference"), self._reference.use() as reference:
                for batch in [batch for plan in self._plans(rollout) for batch in plan.micro_batches]:
                    result = self._policy.logprobs_under(reference, batch.groups, self.sampling.temperature)
                    batch.record(reference=result.logprobs)

    def compute_teacher_logprobs(self, rollout: Rollout) -> None:
        """Record each token's log-prob under the teacher, if there is one.

        The token's advantage then gains `distillation_coef * (the teacher's log-prob - the policy's log-prob)`.
        """
        if (teacher := self._parts.teacher) is not None:
            with self._stopwatch.phase("teacher"):
                for batch in [batch for plan in self._plans(rollout) for batch in plan.micro_batches]:
                    batch.record(teacher=teacher.logprobs(batch.groups, self.sampling.temperature))

    def compute_loss(self, inputs: LossInputs) -> Tensor:
        """Each token's loss, [tokens]. By default, with ratio = exp(logprobs - old_logprobs), that is

            -min(ratio * advantage, clip(ratio) * advantage) + beta * KL(policy, reference)

        A subclass may add terms, but must not average. The module averages over the whole step, in the way that
        `loss_type` sets. Completions whose advantage is 0 are normally skipped, but not if this method is overridden.
        """
        return token_losses(inputs, self.objective)

    def validation_step(self, batch: Tensor, batch_idx: int) -> dict[str, Any]:
        return self._evaluate("val", batch_idx)

    def test_step(self, batch: Tensor, batch_idx: int) -> dict[str, Any]:
        return self._evaluate("test", batch_idx)

    def predict_step(self, batch: Tensor, batch_idx: int) -> list[dict[str, Any]]:
        """A row for each completion of the batch's test prompts, with its rewards and the data's columns."""
        rollout = self._generate_and_score(held_out_prompts(self._run, "test", batch_idx))
        return predictions(rollout, self._run, batch_idx)

    def _evaluate(self, split: str, batch_idx: int) -> dict[str, Any]:
        rollout = self._generate_and_score(held_out_prompts(self._run, split, batch_idx))
        if self._parts.teacher is not None:
            note_teacher_gap(rollout, self._run, self._policy, self._parts.teacher)
        return {"completions": self._evaluation.update(rollout, self._run, split, batch_idx)}

    # Around each step.

    def _begin_step(self, run: Run) -> None:
        self._stopwatch.restart(self.device)
        self._optimization.free_gradients(self.trainer)
        self._step_metrics.forget_logged(self.trainer)
        self._queue.tally.begin(run.step)
        for prompts in self._queue.prompts_to_start(run) if self.engine.overlap else ():
            self._rollout_generator.start(prompts, run, self.model)

    def _plans(self, rollout: Rollout) -> list[Plan]:
        has_own_loss = getattr(self.compute_loss, "__func__", None) is not GRPOModule.compute_loss
        return plan_steps(rollout, self._run, has_own_loss)

    def _plan_step(self, run: Run, pieces: int) -> Step:
        rollout, adaptive = self._queue.current, self._queue.tally.current.adaptive_entropy
        assert rollout is not None
        return Step(run, self._policy, rollout, self._plans(rollout), adaptive, self._step_metrics, pieces)

    def _finish_step(self, run: Run, step: Step) -> list[dict[str, Any]]:
        """Log the step's metrics. Return the rollout's completions, unless an earlier step has returned them."""
        if step.completions is not None:  # The step ran out of memory in its last backward pass, and is repeated.
            self._step_metrics.reset()
            return step.completions
        rollout, metrics = step.rollout, step.metrics()
        check_logprob_gap(metrics, self.max_logprob_gap)
        self._health.observe_step(metrics)
        step.completions = rollout.table() if rollout.is_new else []
        self._queue.finish_step(run)
        self._step_metrics.log(self, metrics | {"num_tokens": self._queue.tally.current.num_tokens})
        return step.completions

    # Lightning's hooks. If an override of an `always_runs` hook does not call `super()`, the hook runs afterwards.

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        complete_overrides(cls, GRPOModule)

    @L.LightningModule.trainer.setter  # type: ignore[attr-defined]
    def trainer(self, trainer: L.Trainer | None) -> None:
        """Check the Trainer before any hook runs, and before Lightning sets a missing run length to 1,000 epochs."""
        vars(L.LightningModule)["trainer"].fset(self, trainer)
        if trainer is not None and trainer.lightning_module is self:
            preflight.prepare_trainer(trainer, self.val_every_n_steps, self._optimizer_options)

    @always_runs
    def prepare_data(self) -> None:
        continue_saved_runs(self.trainer)

    @always_runs
    def setup(self, stage: str) -> None:
        preflight.check_options(self, self._parts)
        if path := verified_checkpoint(self.trainer):
            self._models.continue_from(saved := schema.read(read_header(path)))
            self._run.data.held_out_rule = saved["held_out_rule"]
        longest = preflight.admit_data(self._run, stage, self._parts, self.val_every_n_steps)
        has_own_step = type(self).training_step is not GRPOModule.training_step
        if stage == "fit":
            preflight.check_optimization(self._run, self._optimizer_options.schedule, has_own_step)
        self._models.expect(longest, is_fitting=stage == "fit")
        self._reference = wiring.add_callbacks(self._run, stage, self._reference, self._evaluation, self._rescue)
        self._rescue.passes.may_repeat = not has_own_step
        self._optimization.reset(Move.if_needed(self.trainer, path))
        # An interrupted run can have left half a step behind.
        self._step_metrics.reset()
        self._rollout_generator.reset()
        self._queue.reset(is_new_run=stage == "fit" and self.global_step == 0)

    @always_runs
    def configure_model(self) -> None:
        policy = self._policy
        if trainer_of(self) is not None:
            strategies.prepare_models(self.trainer, [policy.model, *add_frozen_models(self, self._parts)])
            self.engine.connect(policy)

    def configure_optimizers(self) -> Any:
        return self._optimizer_options.build(self, total_steps(self.trainer))

    @always_runs
    def on_fit_start(self) -> None:
        self._optimization.on_fit_start(self.trainer)

    @always_runs
    def on_train_start(self) -> None:
        self._optimization.on_train_start(self.trainer)
        self.model.train()

    @always_runs
    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._step_metrics.log(self, self._optimization.on_before_optimizer_step(self.trainer, optimizer))
        self._rescue.passes.is_updating = not window_is_open(self.trainer)

    @always_runs
    def on_train_batch_end(self, outputs: Any, batch: Tensor, batch_idx: int) -> None:
        if not window_is_open(self.trainer):
            self._step_metrics.log(self, self._optimization.on_train_batch_end(self.trainer))
            if step := self._rescue.passes.step:  # None if a subclass has replaced `training_step` entirely.
                self._step_metrics.log(self, self._stopwatch.metrics(step.plan.written))

    @always_runs
    def on_train_end(self) -> None:
        self._health.warn_of_constant_rewards()

    @always_runs
    def on_validation_epoch_end(self) -> None:
        self._optimization.on_validation_epoch_end(self.trainer)

    @always_runs
    def on_validation_end(self) -> None:
        # With Hub kernels, `eval()` selects kernels that may have no backward pass. Only `train()` switches back,
        # and Lightning restores the training mode without calling `train()`.
        self.model.train()

    def log(self, *args: Any, **kwargs: Any) -> None:
        """Does nothing in `predict`, where Lightning forbids logging but a subclass's overrides still run."""
        if trainer_of(self) is None or not self.trainer.predicting:
            super().log(*args, **kwargs)

    # Checkpoints.

    @property
    def hparams_initial(self) -> AttributeDict:
        """What loggers and checkpoints get: plain data, whatever a subclass has passed to `save_hyperparameters`."""
        return AttributeDict(self._hyperparameters.describe(self))

    @always_runs
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._hyperparameters.save(checkpoint, self)
        self._run_state.save(checkpoint, self._run, self.model, self._hyperparameters.fixed)

    @always_runs
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if trainer_of(self) is not None:
            self._run_state.restore(checkpoint, self._run, self.model)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        self._models.policy_of(self)
        if weights.leftover_weights(state_dict, self):
            self.configure_model()  # A subclass may create its layers in that hook.
        if strict:
            # GRPOModule itself ignores the weights that a subclass added, so that it can export any checkpoint.
            prefix = "model." if type(self) is GRPOModule else ""
            leftover = [name for name in weights.leftover_weights(state_dict, self) if name.startswith(prefix)]
            weights.check_fits(state_dict, self, leftover)
        result = super().load_state_dict(state_dict, strict=False, assign=assign)
        return result._replace(missing_keys=weights.missing_weights(state_dict.keys(), self))

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | Path, map_location: Any = None, strict: bool = True, **kwargs: Any
    ) -> Self:
        """Load the trained module from any checkpoint, sharded or not. It is on the CPU unless `map_location` is set.

        `kwargs` override the saved arguments. A checkpoint holds no code, so always give `rewards` again. If the run
        used them, also give `optimizer`, `lr_scheduler`, `engine`, `tools`, `environment_factory`, `agent`,
        `trust_remote_code`, a hub token, an `objective` that held a function, and a `model`, `tokenizer` or `teacher`
        that was built in memory.
        """
        kwargs.pop("weights_only", None)  # Lightning's flag. An unsharded checkpoint is always read that way.
        verify(checkpoint_path)
        checkpoint, strict = read_checkpoint(checkpoint_path), strict is not False
        saved = schema.read(checkpoint)
        module = cls(**hyperparameters.restore(cls, checkpoint["hyper_parameters"], saved["fixed_arguments"], kwargs))
        module._models.continue_from(saved)
        module.configure_model()
        weights.match_saved_model(module.model, saved, strict)
        module.on_load_checkpoint(checkpoint)
        module.load_state_dict(checkpoint["state_dict"], strict)
        return module if map_location is None else module.to(map_location)

    # The models and the options.

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self._models.source.tokenizer

    def __getattr__(self, name: str) -> Any:
        """A model that was given by name is loaded when it is first read."""
        if name == "model" and name not in dict(self.named_children()):
            self._models.policy_of(self)
        return super().__getattr__(name)

    @property
    def _policy(self) -> Policy:
        return self._models.policy_of(self)

    @property
    def _text_settings(self) -> schema.TextSettings:
        """HFExport reads this."""
        return self._run.text_settings(self.model)

    @property
    def _run(self) -> Run:
        options = self.objective, self.sampling, self.val_sampling, self.engine, self.seed
        return Run(self.trainer, self._models.source, *options)

    @property
    def _optimizer_options(self) -> OptimizerOptions:
        schedule = NamedSchedule(self.lr_scheduler_type, self.lr_scheduler_kwargs, self.warmup_ratio, self.warmup_steps)
        builders = self._build_optimizer, self._build_scheduler
        return OptimizerOptions(*builders, self.learning_rate, self.weight_decay, schedule)

    def _cast(self, inherited: Callable[..., Self], *args: Any, **kwargs: Any) -> Self:
        """`module_casts` sends every move or cast of the module through here."""
        with keeping_rotary_precision(self):
            return inherited(*args, **kwargs)
