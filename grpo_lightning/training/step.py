"""One rank's part of one optimizer step: the passes over its micro-batches, and the weighting of their losses."""

import torch
from torch import Tensor

from grpo_lightning import strategies
from grpo_lightning._common.devices import to_device
from grpo_lightning._common.messages import readable
from grpo_lightning._common.modes import without_gradients
from grpo_lightning.data.mix import Mix
from grpo_lightning.distributed.ranks import Ranks
from grpo_lightning.engines.sampler import candidates_log_mass
from grpo_lightning.objective import LossInputs
from grpo_lightning.objective.advantages import with_distillation
from grpo_lightning.objective.correction import importance_correction
from grpo_lightning.objective.entropy import AdaptiveEntropy
from grpo_lightning.policy.policy import Policy
from grpo_lightning.policy.types import TokenLogprobs
from grpo_lightning.rollout.run import Run
from grpo_lightning.rollout.types import Rollout, Row, columns_of
from grpo_lightning.training.metrics import TEACHER_GAP, StepMetrics, metrics_by_set
from grpo_lightning.training.micro_batches import ONE_TOKEN, MicroBatch, Plan
from grpo_lightning.training.step_terms import StepTerms


class Step:
    """One rank's part of one optimizer step.

    `plans` has one plan for each step that trains on `rollout`. Each micro-batch is split into `pieces` passes. The
    argument `place` of the methods is the index of a pass within the step.

    Attributes:
        completions: The rows for the completion log. None until the last forward pass is over and the step is logged.
    """

    def __init__(
        self,
        run: Run,
        policy: Policy,
        rollout: Rollout,
        plans: list[Plan],
        adaptive: AdaptiveEntropy,
        metrics: StepMetrics,
        pieces: int,
    ) -> None:
        self._run, self._policy, self._metrics = run, policy, metrics
        self.rollout, self.plan = rollout, plans[run.data.schedule.place(run.step).part]
        if rollout.is_new:
            # Later steps on this rollout need old log-probs from the current weights. This step gets its own old
            # log-probs from its training passes.
            with without_gradients():
                for batch in [batch for plan in plans if plan is not self.plan for batch in plan.micro_batches]:
                    self._forward(batch, as_old=True)
        self._terms = StepTerms(run, adaptive, self.plan, self._forward)
        self.completions: list[Row] | None = None
        self._cut(pieces)

    @property
    def can_be_cut(self) -> bool:
        return any(len(batch.samples) > 1 for batch, _ in self._passes)

    def start_again(self, pieces: int) -> None:
        self._metrics.reset()
        self._terms.start_again()
        self._cut(pieces)

    def is_last(self, place: int) -> bool:
        return place + 1 == len(self._passes)

    def _cut(self, pieces: int) -> None:
        """Split each micro-batch into `pieces` passes, each with its part of the entropy mask."""
        self._passes: list[tuple[MicroBatch, Tensor | None]] = []
        for batch, mask in zip(self.plan.micro_batches, self._terms.entropy_masks, strict=True):
            for piece in range(pieces):
                part, tokens = batch.piece(members := Ranks(piece, pieces).share(len(batch.samples)))
                self._passes.append((part, mask[tokens] if mask is not None and members else None))

    def loss_inputs(self, place: int) -> LossInputs:
        """Run one forward pass, and return what the loss needs."""
        (batch, mask), objective = self._passes[place], self._run.objective
        result = self._forward(batch, as_old=self.rollout.is_new)
        self._own_terms, device = self._terms.loss(batch, mask, result), result.logprobs.device
        old, mismatch = batch.recorded("old", device), batch.recorded("mismatch", device)
        corrections, is_exact = torch.ones_like(old), self._run.engine.is_the_policy
        if objective.vllm_importance_sampling_correction and not is_exact:
            correction = importance_correction(mismatch, batch.lengths, objective)
            self._metrics.corrections.update(batch, correction, "sequence" in objective.vllm_importance_sampling_mode)
            corrections = correction.weights
        advantages, teacher, metrics = to_device(batch.advantages, device), None, {}
        if objective.distillation_coef:
            teacher = batch.recorded("teacher", device)
            advantages = with_distillation(advantages, teacher, result.logprobs, objective)
            metrics[TEACHER_GAP] = result.logprobs.detach() - teacher
        return LossInputs(
            logprobs=result.logprobs,
            entropy=result.entropy,
            old_logprobs=old,
            sampler_logprobs=old if is_exact else old - mismatch,
            reference_logprobs=batch.recorded("reference", device) if objective.beta else None,
            advantages=advantages,
            corrections=corrections,
            lengths=batch.lengths,
            token_ids=to_device([token for sample in batch.samples for token in sample.written_ids], device),
            hidden_states=result.hidden_states,
            entropy_mask=mask,
            completions=[sample.text for sample in batch.samples],
            prompts=[readable(sample.prompt) for sample in batch.samples],
            columns=columns_of(batch.rows),
            teacher_logprobs=teacher,
            is_filler=batch.is_filler,
            metrics=metrics,
        )

    def reduce(self, place: int, inputs: LossInputs, token_losses: Tensor) -> Tensor:
        """The micro-batch's share of the step's loss, scaled so that no strategy's averaging changes it."""
        batch, device = self._passes[place][0], token_losses.device
        loss = (token_losses * to_device(batch.weights, device)).sum()
        sampler_gap = batch.recorded("mismatch", device).abs() if self.rollout.is_new else None
        self._metrics.losses.update(batch, loss, inputs.metrics, inputs.entropy, sampler_gap)
        if batch.is_filler and batch.samples[0].prompt_ids is ONE_TOKEN.prompt_ids:
            # The filler's weight is 0, but a user's loss may be NaN on a dummy token, and 0 * NaN is NaN.
            loss = 0 * inputs.logprobs.sum()
        total, self._own_terms = loss + self._own_terms, 0.0
        return total * strategies.loss_scale(self._run.trainer)

    def metrics(self) -> dict[str, float]:
        """The step's metrics. Every rank must call this after its last micro-batch."""
        metrics = self._metrics.drain(self.rollout, self.plan.skipped, across_ranks=self._run.ranks.size > 1)
        if isinstance(mix := self._run.data.train_prompts, Mix):
            metrics |= metrics_by_set(self.rollout, mix)
        return metrics | self._terms.finish(metrics.get("loss"))

    def _forward(self, batch: MicroBatch, as_old: bool = False) -> TokenLogprobs:
        sampling = self._run.sampling_for("train")
        # vLLM renormalises its log-probs after filters such as top-k, so ours are renormalised too for the comparison.
        log_mass = candidates_log_mass(sampling) if as_old and self._run.engine.renormalises else None
        result = self._policy.logprobs(batch.groups, sampling.temperature, log_mass, self._run.balance_coefficient > 0)
        if as_old:
            values = [value for sample in batch.samples for value in sample.sampler_logprobs]
            sampled = to_device(values, result.logprobs.device, result.logprobs.dtype)
            batch.record(old=result.logprobs, mismatch=result.logprobs.detach() - result.summary - sampled)
        return result
