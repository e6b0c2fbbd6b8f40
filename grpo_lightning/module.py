"""GRPO as a LightningModule."""

import os
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import cached_property
from typing import Any, Self

import lightning as L
import torch
from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from peft import LoraConfig, PeftModel
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from typing_extensions import override

from grpo_lightning import checkpoints, preflight
from grpo_lightning.arguments import require_instance, require_integer, require_number
from grpo_lightning.callbacks import ReferencePolicy
from grpo_lightning.data import PromptDataModule
from grpo_lightning.engines import Sampling, TorchEngine
from grpo_lightning.engines.protocol import Engine
from grpo_lightning.health import Health, check_logprob_gap, warn_of_coarse_weights
from grpo_lightning.metrics import LossMetrics, RolloutMetrics, forget_logged_values
from grpo_lightning.micro_batches import MicroBatch, plan_step
from grpo_lightning.modes import keeping_rotary_precision
from grpo_lightning.objective import Objective
from grpo_lightning.objective.loss import clipped_loss
from grpo_lightning.optimization import Decay, Optimization, OptimizerSettings
from grpo_lightning.policy.loading import ModelSource
from grpo_lightning.policy.policy import Policy
from grpo_lightning.progress_bar import SHOWN_METRICS, with_step_progress_bar
from grpo_lightning.rewards import Reward
from grpo_lightning.rewards.reward_set import RewardSet
from grpo_lightning.rollout import Collector, Rollout
from grpo_lightning.seeds import Stream, derive_seed


class GRPOModule(L.LightningModule):
    """Trains a causal language model with GRPO.

    Args:
        model: A hub id, a folder or a built model. Any of them may be a trained adapter.
        rewards: Reward functions, each bare or in a `Reward`. In YAML: an import path, or `fn`, `weight` and so on.
        tokenizer: A tokenizer, hub id or folder. Needed with a built model; otherwise the model's own.
        peft_config: Train a new LoRA adapter, not the model's weights.
        objective: What is optimised.
        sampling: How completions are drawn.
        engine: Who generates. Defaults to `TorchEngine()`.
        optimizer: Builds the optimizer from the trainable parameters. Defaults to AdamW.
        lr_scheduler: Builds a scheduler from the optimizer. It advances once per optimizer step.
        learning_rate: The default optimizer's rate: 1e-6 if unset. LoRA needs 10 to 100 times that.
        weight_decay: Weight decay, on everything but norms and biases. If unset: 0, or your `optimizer`'s own.
        lr_scheduler_type: After the warm-up the rate stays "constant", or decays to 0: "linear" or "cosine".
        warmup_ratio: The share of all steps over which the rate rises from 0.
        model_init_kwargs: Passed to `from_pretrained`: `dtype` (default fp32), `attn_implementation`, `revision`...
        trust_remote_code: Run Python code that comes with the model or tokenizer.
        gradient_checkpointing: Recompute each layer in the backward pass, to save memory.
        fast_path: Compute each prompt once per group, where a check shows that the model allows it.
        max_logprob_gap: Stop if sampler and trainer disagree by more than this per token, on average over a step.
        val_every_n_steps: Validate every so many optimizer steps, not after each epoch.
        seed: Decides the order of prompts, every sample and a new adapter's initial weights.
    """

    model: nn.Module

    def __init__(
        self,
        model: str | os.PathLike | PreTrainedModel | PeftModel,
        rewards: list[Callable[..., Any] | Reward],
        *,
        tokenizer: str | PreTrainedTokenizerBase | None = None,
        peft_config: LoraConfig | None = None,
        objective: Objective = Objective(),
        sampling: Sampling = Sampling(),
        engine: Engine | None = None,
        optimizer: OptimizerCallable | None = None,
        lr_scheduler: LRSchedulerCallable | None = None,
        learning_rate: float | None = None,
        weight_decay: float | None = None,
        lr_scheduler_type: Decay = "constant",
        warmup_ratio: float = 0.0,
        model_init_kwargs: dict[str, Any] | None = None,
        trust_remote_code: bool = False,
        gradient_checkpointing: bool = False,
        fast_path: bool = True,
        max_logprob_gap: float | None = 0.3,
        val_every_n_steps: int | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        require_instance("objective", objective, Objective)
        require_instance("sampling", sampling, Sampling)
        require_integer("seed", seed, minimum=0)
        if val_every_n_steps is not None:
            require_integer("val_every_n_steps", val_every_n_steps, minimum=1)
        if max_logprob_gap is not None:
            require_number("max_logprob_gap", max_logprob_gap, above=0)
        self.objective, self.sampling, self.seed = objective, sampling, seed
        self.engine = engine or TorchEngine()
        require_instance("engine", self.engine, Engine)
        self._source = ModelSource(model, tokenizer, model_init_kwargs or {}, peft_config, trust_remote_code)
        self._rewards = RewardSet(rewards)
        self._optimization = Optimization(
            optimizer, lr_scheduler, learning_rate, weight_decay, lr_scheduler_type, warmup_ratio
        )
        self._policy_options = {"fast_path": fast_path, "gradient_checkpointing": gradient_checkpointing}
        self._max_logprob_gap = max_logprob_gap
        self._val_every_n_steps = val_every_n_steps

        self._reference = ReferencePolicy()
        self._health = Health()
        self._rollout_metrics, self._val_metrics, self._loss_metrics = RolloutMetrics(), RolloutMetrics(), LossMetrics()
        self._rollout: Rollout | None = None
        self._micro_batches: list[MicroBatch] = []
        self._num_tokens = 0
        self._saved_optimizer_settings: dict[str, Any] | None = None
        if self._source.built is not None:
            self.configure_model()

    # The algorithm. A Lightning batch is one micro-batch of an optimizer step.

    @override
    def training_step(self, ticket: int, batch_idx: int) -> Tensor:
        parts = self.trainer.accumulate_grad_batches
        if batch_idx % parts == 0:
            self._begin_step(parts)
        batch = self._micro_batches[batch_idx % parts]

        logprobs, entropy = self._policy.score(batch.groups, self.sampling.temperature)
        sampler_gap = None
        if batch.is_new:
            batch.set_old_logprobs(logprobs)
            sampler_gap = (logprobs.detach() - batch.sampler_logprobs(logprobs.device)).abs()
        loss = clipped_loss(batch.loss_inputs(logprobs), self.objective)

        if not batch.is_filler:
            self._loss_metrics.update(batch, loss, entropy, sampler_gap)
        if batch is self._micro_batches[-1]:
            self._finish_step()
        # The loss already has the whole step's denominator, and Lightning is about to divide it by `parts`.
        return loss.value * parts

    def _begin_step(self, parts: int) -> None:
        self._step_started = time.perf_counter()
        forget_logged_values(self.trainer)
        if self._rollout is None or self.global_step % self.objective.num_iterations == 0:
            rows = [self._data.train_prompts[index] for index in self._data.schedule.prompt_indices(self.global_step)]
            seeds = [self._seeds(Stream.TRAINING, self.global_step, place) for place in range(len(rows))]
            self._rollout = self._collector.collect(rows, seeds)
            self._health.observe(self._rollout, self.objective.mask_truncated_completions)
            self._num_tokens += self._rollout.num_tokens
        self._micro_batches = plan_step(self._rollout, self.objective, self.sampling.max_completion_length, parts)

        new_batches = [batch for batch in self._micro_batches if batch.is_new]
        if self.objective.beta and new_batches:
            with self._reference.use() as reference:
                for batch in new_batches:
                    scores = self._policy.score_with(reference, batch.groups, self.sampling.temperature)
                    batch.set_reference_logprobs(scores.logprobs)

    def _finish_step(self) -> None:
        assert self._rollout is not None
        self._rollout_metrics.update(self._rollout)
        metrics = self._rollout_metrics.drain() | self._loss_metrics.drain()
        check_logprob_gap(metrics, self._max_logprob_gap)
        self._log(metrics | {"num_tokens": self._num_tokens})

    @override
    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        loss_is_scaled = getattr(self.trainer.precision_plugin, "scaler", None) is not None
        norm = self._health.guard_gradients(self.model, self.global_step, loss_is_scaled)
        self._log({"grad_norm": norm, "learning_rate": optimizer.param_groups[0]["lr"]})

    @override
    def on_train_batch_end(self, outputs: Any, ticket: int, batch_idx: int) -> None:
        if (batch_idx + 1) % self.trainer.accumulate_grad_batches == 0:
            self._log({"step_time": time.perf_counter() - self._step_started})

    @override
    def on_train_end(self) -> None:
        self._health.warn_of_constant_rewards()

    @override
    def validation_step(self, ticket: int, batch_idx: int) -> None:
        prompts, indices = self._data.val_prompts, self._data.val_indices(batch_idx)
        assert prompts is not None
        # The same seeds every time, so that two validations differ by the weights alone.
        seeds = [self._seeds(Stream.VALIDATION, index) for index in indices]
        self._val_metrics.update(self._collector.collect([prompts[index] for index in indices], seeds))

    @override
    def on_validation_epoch_end(self) -> None:
        self._log({f"val/{name}": value for name, value in self._val_metrics.drain().items()})

    def _seeds(self, stream: Stream, *position: int) -> list[int]:
        return [derive_seed(self.seed, stream, *position, index) for index in range(self.sampling.num_generations)]

    def _log(self, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            self.log(name, float(value), prog_bar=name in SHOWN_METRICS, batch_size=1)

    # Setting up.

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self._source.tokenizer

    @property
    def _data(self) -> PromptDataModule:
        return preflight.prompt_data(self.trainer)

    @cached_property
    def _collector(self) -> Collector:
        self.engine.connect(self._policy)
        return Collector(self._policy, self.tokenizer, self.engine, self.sampling, self._rewards)

    @override
    def configure_callbacks(self) -> list[L.Callback]:
        trainer: Any = self.trainer
        trainer.callbacks = with_step_progress_bar(trainer.callbacks)
        # Callbacks read the interval in their `setup`, which runs before the module's.
        preflight.set_validation_interval(trainer, self._val_every_n_steps)
        for callback in trainer.callbacks:
            if isinstance(callback, ReferencePolicy) and callback.model_attr == "model":
                self._reference = callback
                return []
        if self.objective.beta and trainer.state.fn == "fit":
            # Not returned, because Lightning would then remove the user's ReferencePolicy for another attribute.
            trainer.callbacks.insert(0, self._reference)
        return []

    @override
    def setup(self, stage: str) -> None:
        preflight.check_devices(self.trainer)
        if stage == "validate" and self._data.val_prompts is None:
            raise ValueError("There is nothing to validate on. Give PromptDataModule held-out prompts as `val`.")
        for prompts in (self._data.train_prompts if stage == "fit" else None, self._data.val_prompts):
            if prompts is not None:
                self._rewards.check_columns(prompts.columns)
                preflight.check_prompts(prompts, self._source, self.sampling.max_completion_length)
        if stage == "fit":
            preflight.align_trainer(self.trainer, self._data, self._val_every_n_steps)
            if self._optimization.has_built_in_schedule and preflight.total_steps(self.trainer, self._data) is None:
                raise ValueError("A warm-up or decay needs the run's length. Set `max_steps` or `max_epochs`.")
            self._saved_optimizer_settings = None
        # An interrupted run can have left half a step or half a validation behind.
        self._loss_metrics.reset()
        self._val_metrics.reset()

    @override
    def configure_model(self) -> None:
        if "model" not in self._modules:
            model = self._source.load(derive_seed(self.seed, Stream.ADAPTER))
            self._policy = Policy(model, **self._policy_options)
            self.model = model

    @override
    def __getattr__(self, name: str) -> Any:
        if name == "model":  # Loaded as late as possible, when the Trainer's precision is known.
            self.configure_model()
        return super().__getattr__(name)

    @override
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        with keeping_rotary_precision(self):
            return super()._apply(fn, recurse)

    @override
    def configure_optimizers(self) -> Any:
        return self._optimization.configure(self.model, preflight.total_steps(self.trainer, self._data))

    @override
    def on_fit_start(self) -> None:
        warn_of_coarse_weights(self.model.parameters())
        scheduler = next((config.scheduler for config in self.trainer.lr_scheduler_configs), None)
        self._optimizer_settings = OptimizerSettings(self.trainer.optimizers[0], scheduler)
        if self._saved_optimizer_settings:
            self._optimizer_settings.check_can_restore(self._saved_optimizer_settings)

    @override
    def on_train_start(self) -> None:
        if self._saved_optimizer_settings:
            self._optimizer_settings.reapply_changes(self._saved_optimizer_settings, self.global_step)

    # Checkpoints.

    def _run_settings(self) -> dict[str, Any]:
        return (
            {"model": self._source.name} | asdict(self.objective) | asdict(self.sampling) | asdict(self._data.schedule)
        )

    @override
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        for name in checkpoints.base_weights(self.model):
            checkpoint["state_dict"].pop(name, None)
        is_reused = self._rollout is not None and self.global_step % self.objective.num_iterations != 0
        checkpoint[checkpoints.KEY] = {
            "format_version": checkpoints.FORMAT_VERSION,
            "settings": self._run_settings(),
            "optimizer_settings": self._optimizer_settings.describe() if self.trainer.optimizers else None,
            "rollout": self._rollout.state_dict() if self._rollout and is_reused else None,
            "num_tokens": self._num_tokens,
        }

    @override
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        state = checkpoints.own_state(checkpoint)
        checkpoint["state_dict"] = checkpoints.base_weights(self.model) | checkpoint["state_dict"]
        if self._trainer is None or self.trainer.state.fn != "fit":
            return
        has_changed = checkpoints.warn_of_changes(state["settings"], self._run_settings())
        self._rollout = Rollout.from_state_dict(state["rollout"]) if state["rollout"] and not has_changed else None
        self._num_tokens = state["num_tokens"]
        self._saved_optimizer_settings = state["optimizer_settings"]
        parts = self.trainer.accumulate_grad_batches
        checkpoints.rewind_to_step(checkpoint, preflight.batches_per_epoch(self.trainer, self._data) // parts, parts)
