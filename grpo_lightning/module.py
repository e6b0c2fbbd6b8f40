"""GRPO as a LightningModule."""

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import lightning as L
from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from peft import LoraConfig, PeftConfig, PeftModel
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from typing_extensions import override

from grpo_lightning import preflight, strategies, wiring
from grpo_lightning.arguments import require_instance, require_integer, require_number
from grpo_lightning.callbacks import ReferencePolicy
from grpo_lightning.checkpoints import arguments, state
from grpo_lightning.checkpoints.reading import read_checkpoint
from grpo_lightning.data import PromptDataModule
from grpo_lightning.data.lengths import PromptEncoder
from grpo_lightning.distributed.ranks import Ranks
from grpo_lightning.distributed.windows import window_is_open
from grpo_lightning.engines import Sampling, TorchEngine
from grpo_lightning.engines.protocol import Engine
from grpo_lightning.engines.sampler import candidates_log_mass
from grpo_lightning.health import Health, check_logprob_gap
from grpo_lightning.metrics import CorrectionMetrics, LossMetrics, RolloutMetrics, forget_logged_values
from grpo_lightning.micro_batches import MicroBatch, plan_step
from grpo_lightning.objective import Objective
from grpo_lightning.objective.correction import importance_correction
from grpo_lightning.objective.loss import clipped_loss
from grpo_lightning.optimization import Decay, Optimization
from grpo_lightning.policy import quantization
from grpo_lightning.policy.loading import ModelSource, context_length
from grpo_lightning.policy_module import PolicyModule
from grpo_lightning.rewards import Reward, RewardModel
from grpo_lightning.rewards.reward_set import RewardSet
from grpo_lightning.rollout import Collector, Rollout
from grpo_lightning.seeds import Stream, derive_seed
from grpo_lightning.stopwatch import Stopwatch
from grpo_lightning.validation import Validation


class GRPOModule(PolicyModule):
    """Trains a causal language model with GRPO.

    Args:
        model: A hub id, a folder or a built model. Any of them may be a trained adapter.
        rewards: Functions, each bare or in a `Reward`, and `RewardModel`s. In YAML a function is its import path.
        tokenizer: A tokenizer, hub id or folder. Needed with a built model; otherwise the model's own.
        peft_config: Train a new LoRA adapter, not the model's weights.
        quantization_config: Load the base under the adapter in 4 bits: a `BitsAndBytesConfig`, or its arguments.
        objective: What is optimised.
        sampling: How completions are drawn.
        val_sampling: How they are drawn in validation, if otherwise. `top_k=1` is greedy.
        engine: Who generates: `TorchEngine()`, the default, `VLLMEngine(...)` or `VLLMServerEngine(url)`.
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

    def __init__(
        self,
        model: str | Path | PreTrainedModel | PeftModel,
        rewards: list[Callable[..., Any] | Reward | RewardModel],
        *,
        tokenizer: str | PreTrainedTokenizerBase | None = None,
        peft_config: LoraConfig | None = None,
        quantization_config: dict | Any = None,
        objective: Objective = Objective(),
        sampling: Sampling = Sampling(),
        val_sampling: Sampling | None = None,
        engine: Engine | None = None,
        optimizer: OptimizerCallable | None = None,
        lr_scheduler: LRSchedulerCallable | None = None,
        learning_rate: float | None = None,
        weight_decay: float | None = None,
        lr_scheduler_type: Decay = "constant",
        warmup_ratio: float = 0.0,
        model_init_kwargs: dict | None = None,
        trust_remote_code: bool = False,
        gradient_checkpointing: bool = False,
        fast_path: bool = True,
        max_logprob_gap: float | None = 0.3,
        val_every_n_steps: int | None = None,
        seed: int = 0,
    ) -> None:
        require_instance("objective", objective, Objective)
        require_instance("sampling", sampling, Sampling)
        require_instance("val_sampling", val_sampling or sampling, Sampling)
        require_integer(
            "num_generations", sampling.num_generations, 2, "GRPO learns by comparing a prompt's completions."
        )
        if peft_config is not None:
            require_instance("peft_config", peft_config, PeftConfig)
        require_integer("seed", seed, minimum=0)
        if val_every_n_steps is not None:
            require_integer("val_every_n_steps", val_every_n_steps, minimum=1)
        if max_logprob_gap is not None:
            require_number("max_logprob_gap", max_logprob_gap, above=0)
        engine = engine or TorchEngine()
        require_instance("engine", engine, Engine)
        if engine.overlap and not objective.vllm_importance_sampling_correction:
            raise ValueError("`overlap` trains on stale samples, so it needs `vllm_importance_sampling_correction`.")
        init_kwargs = quantization.loading_options(model_init_kwargs or {}, quantization_config)
        source = ModelSource(model, tokenizer, init_kwargs, trust_remote_code)
        reward_set = RewardSet(rewards)
        rates: dict[str, Any] = {"learning_rate": learning_rate, "weight_decay": weight_decay}
        rates |= {"lr_scheduler_type": lr_scheduler_type, "warmup_ratio": warmup_ratio}
        passes = {"fast_path": fast_path, "gradient_checkpointing": gradient_checkpointing}
        optimization = Optimization(optimizer, lr_scheduler, **rates)
        super().__init__(
            source, peft_config, derive_seed(seed, Stream.ADAPTER), reward_set.models, optimization, **passes
        )

        self.objective, self.sampling, self.engine, self.seed = objective, sampling, engine, seed
        self.max_logprob_gap, self.val_every_n_steps = max_logprob_gap, val_every_n_steps
        self.val_sampling = val_sampling
        own: dict[str, Any] = {"objective": objective, "sampling": sampling, "val_sampling": val_sampling, "seed": seed}
        own |= {"max_logprob_gap": max_logprob_gap, "val_every_n_steps": val_every_n_steps}
        self.save_hyperparameters(arguments.describe(source, peft_config, own | rates | passes))

        self._rewards = reward_set
        self._reference = ReferencePolicy()
        self._health, self._stopwatch = Health(), Stopwatch()
        self._rollout_metrics, self._loss_metrics = RolloutMetrics(), LossMetrics()
        self._correction_metrics, self._validation = CorrectionMetrics(), Validation()
        self._rollout: Rollout | None = None
        self._next_rollout: Callable[[], Rollout] | None = None
        self._micro_batches: list[MicroBatch] = []
        self._num_tokens = 0

    # The algorithm. A Lightning batch is one rank's micro-batch of an optimizer step.

    @override
    def training_step(self, ticket: int, batch_idx: int) -> dict[str, Any]:
        place = batch_idx % self.trainer.accumulate_grad_batches
        if place == 0:
            self._begin_step()
        assert self._rollout is not None
        batch = self._micro_batches[place]

        # vLLM's log-probs are over the tokens that top-k and the like left, so ours are compared over those too.
        log_mass = candidates_log_mass(self.sampling) if self.engine.renormalises and self._rollout.is_new else None
        logprobs, entropy, candidates = self._policy.score(batch.groups, self.sampling.temperature, log_mass)
        sampler_gap = None
        if self._rollout.is_new:
            mismatch = logprobs.detach() - candidates - batch.sampler_logprobs(logprobs.device)
            batch.record(old=logprobs, mismatch=mismatch)
            sampler_gap = mismatch.abs()
        loss = clipped_loss(batch.loss_inputs(logprobs, self._corrections(batch, logprobs)), self.objective)

        self._loss_metrics.update(batch, loss, entropy, sampler_gap)
        outputs: dict[str, Any] = {"loss": loss.value * strategies.loss_scale(self.trainer)}
        if batch is self._micro_batches[-1]:
            outputs["completions"] = self._rollout.table(self.objective) if self._rollout.is_new else []
            self._finish_step(self._rollout)
        return outputs

    def _begin_step(self) -> None:
        self._stopwatch.restart(self.device)
        forget_logged_values(self.trainer)
        ranks, step, iterations = self._ranks, self.global_step, self.objective.num_iterations
        finish, self._next_rollout = self._next_rollout, None
        if finish is None and (self._rollout is None or step % iterations == 0):
            finish = self._submit_rollout(step)
        if self.engine.overlap and (step + 1) % iterations == 0 and step + 1 != preflight.total_steps(self.trainer):
            self._next_rollout = self._submit_rollout(step + 1)
        if finish is not None:
            self._rollout = finish()
            self._health.observe(self._rollout, self.objective.mask_truncated_completions)
        assert self._rollout is not None
        limit, passes = self.sampling.max_completion_length, self.trainer.accumulate_grad_batches
        plan = plan_step(self._rollout, self.objective, limit, ranks.size, passes)
        self._micro_batches = plan.micro_batches[ranks.rank :: ranks.size]
        self._loss_metrics.count_skipped(plan.skipped[ranks.rank :: ranks.size])

        if self.objective.beta and self._rollout.is_new:
            with self._stopwatch.phase("reference"), self._reference.use() as reference:
                for batch in self._micro_batches:
                    scores = self._policy.score_with(reference, batch.groups, self.sampling.temperature)
                    batch.record(reference=scores.logprobs)

    def _submit_rollout(self, step: int, prompts: int | None = None) -> Callable[[], Rollout]:
        rows = [self._data.train_prompts[index] for index in self._data.schedule.prompt_indices(step)[:prompts]]
        seeds = [self._seeds(self.sampling, Stream.TRAINING, step, place) for place in range(len(rows))]
        progress = preflight.trainer_state(self.trainer, step)
        return self._collector(self.sampling).submit(rows, seeds, self._ranks, progress)

    def _corrections(self, batch: MicroBatch, logprobs: Tensor) -> Tensor | None:
        if self.engine.is_the_policy or not self.objective.vllm_importance_sampling_correction:
            return None
        mismatch = batch.recorded("mismatch", logprobs.device)
        if mismatch is None:  # A filler, on a rollout that is being reused.
            mismatch = logprobs.new_zeros(logprobs.shape)
        correction = importance_correction(mismatch, batch.lengths, self.objective)
        self._correction_metrics.update(batch, correction, "sequence" in self.objective.vllm_importance_sampling_mode)
        return correction.weights

    def _finish_step(self, rollout: Rollout) -> None:
        self._rollout_metrics.update(rollout)
        metrics = self._rollout_metrics.drain()
        for table in (self._loss_metrics, self._correction_metrics):
            metrics |= table.drain(across_ranks=self._ranks.size > 1)
        check_logprob_gap(metrics, self.max_logprob_gap)
        self._health.observe_step(metrics)
        if rollout.is_new:
            if self.objective.num_iterations > 1:
                rollout.share_records(self._ranks)
            rollout.is_new = False
            self._num_tokens += rollout.num_tokens
        self._log(metrics | {"num_tokens": self._num_tokens})

    @override
    def on_train_batch_end(self, outputs: Any, ticket: int, batch_idx: int) -> None:
        super().on_train_batch_end(outputs, ticket, batch_idx)
        if not window_is_open(self.trainer):
            assert self._rollout is not None
            self._log(self._stopwatch.metrics(self._rollout.completion_tokens))

    @override
    def on_train_end(self) -> None:
        self._health.warn_of_constant_rewards()

    @override
    def validation_step(self, ticket: int, batch_idx: int) -> dict[str, Any]:
        name, prompts, indices = self._data.val_batches[batch_idx]
        # The same seeds every time, so that two validations differ by the weights alone.
        seeds = [self._seeds(self._val_sampling, Stream.VALIDATION, index) for index in indices]
        rows, progress = [prompts[index] for index in indices], preflight.trainer_state(self.trainer, self.global_step)
        rollout = self._collector(self._val_sampling).submit(rows, seeds, self._ranks, progress)()
        self._validation.update(name, rollout)
        return {"completions": [row | ({"set": name} if name else {}) for row in rollout.table(self.objective)]}

    @override
    def on_validation_epoch_end(self) -> None:
        self._log(self._validation.drain(), sync_dist=True)
        super().on_validation_epoch_end()

    def _seeds(self, sampling: Sampling, stream: Stream, *position: int) -> list[int]:
        return [derive_seed(self.seed, stream, *position, index) for index in range(sampling.num_generations)]

    # Setting up.

    @property
    def _data(self) -> PromptDataModule:
        return preflight.prompt_data(self.trainer)

    @property
    def _ranks(self) -> Ranks:
        return Ranks.of(self.trainer)

    @property
    def _val_sampling(self) -> Sampling:
        return self.val_sampling or self.sampling

    def _encoder(self, sampling: Sampling) -> PromptEncoder:
        return self._data.encoder(self.tokenizer, context_length(self._source.config), sampling.max_completion_length)

    def _collector(self, sampling: Sampling) -> Collector:
        return Collector(self._policy, self._encoder(sampling), self.engine, sampling, self._rewards, self._stopwatch)

    @override
    def configure_callbacks(self) -> list[L.Callback]:
        """The earliest hook, and so the place for what the strategy and the callbacks read as they set up."""
        strategies.prepare_strategy(self.trainer)
        preflight.set_validation_interval(self.trainer, self.val_every_n_steps)
        needs_reference = self.objective.beta > 0 and self._is_fitting
        self._reference = wiring.add_callbacks(self.trainer, self._reference, needs_reference, self.engine)
        return []

    @override
    def setup(self, stage: str) -> None:
        data, longest = self._data, 0
        if stage == "validate" and not data.has_val:
            raise ValueError("There is nothing to validate on. Give PromptDataModule held-out prompts as `val`.")
        if stage == "fit":
            longest = data.admit_train(self._encoder(self.sampling), self.seed) + self.sampling.max_completion_length
            self._rewards.check_columns(data.train_prompts.columns)
        if data.has_val:
            prompt_length = data.admit_val(self._encoder(self._val_sampling))
            longest = max(longest, prompt_length + self._val_sampling.max_completion_length)
            for prompts in {batch.prompts for batch in data.val_batches}:
                self._rewards.check_columns(prompts.columns)
        self.engine.expect(self.sampling, longest)
        self.engine.locate_base(self._source.base_options)
        if stage == "fit":
            preflight.align_trainer(self.trainer, self._data, self.val_every_n_steps)
        super().setup(stage)
        # An interrupted run can have left half a step or half a validation behind.
        for table in (self._loss_metrics, self._correction_metrics):
            table.reset()
        self._next_rollout, self._validation = None, Validation()

    @override
    def configure_model(self) -> None:
        super().configure_model()
        self.engine.connect(self._policy)

    # Checkpoints.

    def _run_settings(self) -> dict[str, Any]:
        rewards = dict(zip(self._rewards.names, self._rewards.weights.tolist(), strict=True))
        return {"rewards": rewards} | asdict(self.objective) | asdict(self.sampling) | asdict(self._data.schedule)

    @override
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        is_reused = self._rollout is not None and self.global_step % self.objective.num_iterations != 0
        checkpoint[state.KEY] |= {
            "settings": self._run_settings(),
            "rollout": self._rollout.state_dict() if self._rollout and is_reused else None,
            "num_tokens": self._num_tokens,
        }

    @override
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if not self._is_fitting:
            return
        saved = checkpoint[state.KEY]
        has_changed = state.warn_of_changes(saved["settings"], self._run_settings(), "an exact continuation")
        self._rollout = Rollout.from_state_dict(saved["rollout"]) if saved["rollout"] and not has_changed else None
        self._num_tokens = saved["num_tokens"]
        state.rewind_to_step(checkpoint, preflight.steps_per_epoch(self.trainer), self.trainer.accumulate_grad_batches)

    @classmethod
    @override
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | Path, map_location: Any = None, strict: bool = True, **kwargs: Any
    ) -> Self:
        """The trained module, unsharded, from any checkpoint. It is on the CPU unless `map_location` names a device.

        `kwargs` override the saved arguments. A checkpoint holds no code, so give `rewards` again, and any `optimizer`,
        `lr_scheduler`, `engine` or `trust_remote_code`.
        """
        if "rewards" not in kwargs:
            raise TypeError("A checkpoint holds no code. Pass `rewards=[...]` to `load_from_checkpoint` again.")
        kwargs.pop("weights_only", None)  # Lightning's flag. An unsharded checkpoint is always read that way.
        checkpoint = read_checkpoint(checkpoint_path)
        saved = state.own_state(checkpoint)
        module = cls(**arguments.restore(checkpoint[cls.CHECKPOINT_HYPER_PARAMS_KEY], kwargs))
        module._restore_weights(checkpoint["state_dict"], saved, strict is not False)
        return module if map_location is None else module.to(map_location)
