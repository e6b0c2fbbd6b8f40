"""GRPO as a LightningModule."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from peft import LoraConfig, PeftModel
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from typing_extensions import override

from grpo_lightning import preflight, strategies
from grpo_lightning.checkpoints import arguments
from grpo_lightning.distributed.windows import window_is_open
from grpo_lightning.engines import Sampling, TorchEngine
from grpo_lightning.engines.protocol import Engine
from grpo_lightning.engines.sampler import candidates_log_mass
from grpo_lightning.health import check_logprob_gap
from grpo_lightning.lazy import lightning_cli
from grpo_lightning.metrics import CorrectionMetrics, LossMetrics, RolloutMetrics, forget_logged_values
from grpo_lightning.micro_batches import MicroBatch, Plan, Planner
from grpo_lightning.modes import without_gradients
from grpo_lightning.objective import Objective
from grpo_lightning.objective.correction import importance_correction
from grpo_lightning.objective.loss import weighted_loss
from grpo_lightning.optimization import Decay, Optimization
from grpo_lightning.policy import quantization
from grpo_lightning.policy.loading import ModelSource
from grpo_lightning.policy.routing import balance_coefficient
from grpo_lightning.policy.types import TokenScores
from grpo_lightning.rewards import Reward, RewardModel
from grpo_lightning.rewards.reward_set import RewardSet
from grpo_lightning.rollout import Rollout
from grpo_lightning.rollout_module import RolloutModule
from grpo_lightning.seeds import Stream, derive_seed
from grpo_lightning.step_terms import StepTerms
from grpo_lightning.turns.toolbox import DEFAULT_LIMITS, CallLimits, Toolbox


class GRPOModule(RolloutModule):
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
        tools: Functions that the model may call, sync or async, each with type hints and a docstring.
        environment_factory: Makes an object for each completion, whose public methods are tools. Or several, by name.
        tool_timeout: Seconds that one call of a tool or an environment may take.
        tool_concurrency: The most such calls that a rank waits for at once. A call's time starts when it does.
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
        optimizer: "lightning_cli.OptimizerCallable | None" = None,
        lr_scheduler: "lightning_cli.LRSchedulerCallable | None" = None,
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
        tools: list[Callable[..., Any]] | None = None,
        environment_factory: type | Callable[[], Any] | dict[str, type | Callable[[], Any]] | None = None,
        tool_timeout: float = DEFAULT_LIMITS.timeout,
        tool_concurrency: int = DEFAULT_LIMITS.concurrency,
    ) -> None:
        engine = engine or TorchEngine()
        toolbox = Toolbox(tools, environment_factory, CallLimits(tool_timeout, tool_concurrency))
        own: dict[str, Any] = {"objective": objective, "sampling": sampling, "val_sampling": val_sampling, "seed": seed}
        own |= {"max_logprob_gap": max_logprob_gap, "val_every_n_steps": val_every_n_steps}
        preflight.check_arguments(**own, peft_config=peft_config, engine=engine, has_tools=bool(toolbox))
        init_kwargs = quantization.loading_options(model_init_kwargs or {}, quantization_config)
        source = ModelSource(model, tokenizer, init_kwargs, trust_remote_code)
        reward_set = RewardSet(rewards, toolbox.rewards())
        rates: dict[str, Any] = {"learning_rate": learning_rate, "weight_decay": weight_decay}
        rates |= {"lr_scheduler_type": lr_scheduler_type, "warmup_ratio": warmup_ratio}
        passes = {"fast_path": fast_path, "gradient_checkpointing": gradient_checkpointing}
        policy = source, peft_config, derive_seed(seed, Stream.ADAPTER), reward_set.models
        super().__init__(reward_set, toolbox, *policy, Optimization(optimizer, lr_scheduler, **rates), **passes)

        self.objective, self.sampling, self.val_sampling, self.engine = objective, sampling, val_sampling, engine
        self.max_logprob_gap, self.val_every_n_steps, self.seed = max_logprob_gap, val_every_n_steps, seed
        code = {"tools": tools, "environment_factory": environment_factory}
        limits = {"tool_timeout": tool_timeout, "tool_concurrency": tool_concurrency}
        self.save_hyperparameters(arguments.describe(source, peft_config, own | rates | passes | limits, code))
        self._rollout_metrics, self._loss_metrics = RolloutMetrics(), LossMetrics()
        self._correction_metrics = CorrectionMetrics()

    @override
    def setup(self, stage: str) -> None:
        super().setup(stage)
        self._balance_coefficient = balance_coefficient(self._source.config, self.objective.router_aux_loss_coef)
        for table in (self._loss_metrics, self._correction_metrics):  # An interrupted run can have left half a step.
            table.reset()

    # The algorithm. A Lightning batch is one rank's micro-batch of an optimizer step.

    @override
    def training_step(self, ticket: int, batch_idx: int) -> dict[str, Any]:
        place = batch_idx % self.trainer.accumulate_grad_batches
        if place == 0:
            self._begin_step()
        assert self._rollout is not None
        rollout, batch = self._rollout, self._plan.micro_batches[place]

        scores = self._score(batch, as_old=rollout.is_new)
        inputs = batch.loss_inputs(scores, self._corrections(batch), self.objective, self.engine.is_the_policy)
        weights = batch.per_token(batch.weights, self.device)
        loss = weighted_loss(inputs, self.objective, weights, self._step_terms.chosen[place])
        # A filler's weight is 0, but a user's loss of its one token may be NaN.
        total = (0 * scores.logprobs.sum() if batch.is_filler else loss.value) + self._step_terms.loss(place, scores)

        sampler_gap = batch.recorded("mismatch", self.device).abs() if rollout.is_new else None
        self._loss_metrics.update(batch, loss, scores.entropy, sampler_gap)
        outputs: dict[str, Any] = {"loss": total * strategies.loss_scale(self.trainer)}
        if batch is self._plan.micro_batches[-1]:
            outputs["completions"] = rollout.table() if rollout.is_new else []
            self._finish_step(rollout)
        return outputs

    def _begin_step(self) -> None:
        self._stopwatch.restart(self.device)
        forget_logged_values(self.trainer)
        self._tally.begin(self.global_step)
        rollout, objective = self._rollout_of_this_step(), self.objective
        skips = not (objective.needs_every_completion or self._balance_coefficient)
        sizes = self.sampling.max_completion_length, self._data.prompts_per_step
        planner = Planner(objective, *sizes, self._ranks, self.trainer.accumulate_grad_batches, skips)
        _, part, parts = self._data.schedule.place(self.global_step)
        self._plan = planner.plan(rollout, part)
        if rollout.is_new:
            self._record_the_start([planner.plan(rollout, other) for other in range(parts) if other != part])
        coefficients = self._balance_coefficient, self._tally.current.adaptive_entropy
        self._step_terms = StepTerms(objective, *coefficients, self._plan, self._score, self._ranks)

    def _record_the_start(self, later_plans: list[Plan]) -> None:
        """What a rollout's steps compare with. This step's own passes will give its old log-probs."""
        later = [batch for plan in later_plans for batch in plan.micro_batches]
        with without_gradients():
            for batch in later:
                self._score(batch, as_old=True)
        if self.objective.beta:
            with self._stopwatch.phase("reference"), self._reference.use() as reference:
                for batch in self._plan.micro_batches + later:
                    scores = self._policy.score_with(reference, batch.groups, self.sampling.temperature)
                    batch.record(reference=scores.logprobs)

    def _score(self, batch: MicroBatch, as_old: bool = False) -> TokenScores:
        # vLLM's log-probs are over the tokens that top-k and the like left, so ours are compared over those too.
        log_mass = candidates_log_mass(self.sampling) if as_old and self.engine.renormalises else None
        scores = self._policy.score(batch.groups, self.sampling.temperature, log_mass, self._balance_coefficient > 0)
        if as_old:
            batch.record_as_old(scores)
        return scores

    def _corrections(self, batch: MicroBatch) -> Tensor | None:
        if self.engine.is_the_policy or not self.objective.vllm_importance_sampling_correction:
            return None
        correction = importance_correction(batch.recorded("mismatch", self.device), batch.lengths, self.objective)
        self._correction_metrics.update(batch, correction, "sequence" in self.objective.vllm_importance_sampling_mode)
        return correction.weights

    def _finish_step(self, rollout: Rollout) -> None:
        self._rollout_metrics.update(rollout)
        self._loss_metrics.count_skipped(self._plan.skipped)
        metrics = self._rollout_metrics.drain()
        for table in (self._loss_metrics, self._correction_metrics):
            metrics |= table.drain(across_ranks=self._ranks.size > 1)
        check_logprob_gap(metrics, self.max_logprob_gap)
        metrics |= self._step_terms.finish(metrics.get("loss"))
        self._health.observe_step(metrics)
        if rollout.is_new:
            self._after_first_step_on(rollout)
        self._log(metrics | {"num_tokens": self._tally.current.num_tokens})

    @override
    def on_train_batch_end(self, outputs: Any, ticket: int, batch_idx: int) -> None:
        super().on_train_batch_end(outputs, ticket, batch_idx)
        if not window_is_open(self.trainer):
            self._log(self._stopwatch.metrics(self._plan.written))
