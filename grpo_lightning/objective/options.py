"""The options of the loss."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from grpo_lightning._common.unknown_options import explains_unknown_options
from grpo_lightning.objective.checks import check_objective
from grpo_lightning.objective.inputs import AdvantageInputs, LossInputs

CISPO_RATIO_CAP = 5.0


@explains_unknown_options
@dataclass(frozen=True, kw_only=True)
class Objective:
    """What is optimised. Where TRL has an option, the name and default are its. docs/objective.md has the formulas.

    Args:
        loss_type: The policy term, and what it is divided by. "dapo", "grpo", "dr_grpo", "bnpo" and "luspo" clip the
            ratio, and differ in the denominator. "cispo", "sapo" and "vespo" have terms of their own.
        beta: Weight of the KL penalty towards the starting policy. At 0 no reference is kept.
        epsilon: The probability ratio is clipped below at 1 - epsilon.
        epsilon_high: It is clipped above at 1 + this, by default `epsilon`. CISPO caps it at this, by default 5.
        scale_rewards: Divide advantages by the standard deviation of the "group", of the whole rollout ("batch"), or
            by nothing ("none"). True means "group" and False means "none".
        mask_truncated_completions: Leave completions that hit the length limit out of the loss.
        num_iterations: How often each completion is trained on.
        use_bias_correction_kl: Multiply the KL estimate by the probability ratio, which makes its gradient unbiased.
        vllm_importance_sampling_correction: With vLLM, weigh the policy term by the ratio of trainer to sampler.
        vllm_importance_sampling_mode: Whether that ratio is a token's or a whole completion's, and whether one outside
            the bounds is moved to them ("truncate") or set to 0 ("mask").
        vllm_importance_sampling_clip_max: Its upper bound.
        vllm_importance_sampling_clip_min: Its lower bound.
        steps_per_rollout: Generate the completions of so many optimizer steps at once.
        dynamic_sampling_rounds: Replace groups whose rewards tie with fresh prompts, up to so many times a rollout.
        baseline: What a reward is compared with: its group's "mean", or that of the others ("leave_one_out").
        multi_objective_aggregation: "normalize_then_sum" makes each reward relative to its group before they are added.
        advantage_fn: Your own estimator, from `AdvantageInputs` to a tensor of the rewards' shape.
        loss_fn: Your own policy term, from `LossInputs` to each token's loss. `loss_type` gives the denominator.
        importance_sampling_level: The ratio is each "token"'s own, or the geometric mean over its "sequence".
        delta: Also cap the ratio at this where the advantage is negative.
        sapo_temperature_pos: The steepness of SAPO's gate for positive advantages.
        sapo_temperature_neg: The same for the others.
        vespo_k_pos: The power in VESPO's weight, for advantages of at least 0.
        vespo_lambda_pos: Its decay for those.
        vespo_k_neg: The power for negative advantages.
        vespo_lambda_neg: The decay for those.
        off_policy_mask_threshold: Ignore a completion of negative advantage whose mean log-prob has fallen by more.
        top_entropy_quantile: Train the policy term on only this share of a step's tokens, those of highest entropy.
        entropy_coef: Weight of a bonus for the mean entropy of the trained tokens.
        use_adaptive_entropy: Give the bonus only while entropy is at most `entropy_target`, and adapt its weight.
        entropy_target: The weight rises after a step with no more entropy than this, and falls otherwise.
        entropy_coef_delta: By how much.
        entropy_coef_min: The lowest weight.
        entropy_coef_max: The highest.
        router_aux_loss_coef: Weight of the load-balancing loss of a mixture of experts. By default the model's own.
        distillation_coef: With a `teacher`, each token's advantage gains this times the teacher's log-prob minus the
            policy's.
    """

    loss_type: Literal["grpo", "dr_grpo", "dapo", "bnpo", "luspo", "cispo", "sapo", "vespo"] = "dapo"
    beta: float = 0.0
    epsilon: float = 0.2
    epsilon_high: float | None = None
    scale_rewards: Literal["group", "batch", "none"] | bool = "group"
    mask_truncated_completions: bool = False
    num_iterations: int = 1
    use_bias_correction_kl: bool = True
    vllm_importance_sampling_correction: bool = True
    vllm_importance_sampling_mode: Literal["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"] = (
        "sequence_mask"
    )
    vllm_importance_sampling_clip_max: float | None = 3.0
    vllm_importance_sampling_clip_min: float | None = None

    steps_per_rollout: int = 1
    dynamic_sampling_rounds: int = 0
    baseline: Literal["mean", "leave_one_out"] = "mean"
    multi_objective_aggregation: Literal["sum_then_normalize", "normalize_then_sum"] = "sum_then_normalize"
    advantage_fn: Callable[[AdvantageInputs], Any] | None = None

    loss_fn: Callable[[LossInputs], Any] | None = None
    importance_sampling_level: Literal["token", "sequence"] = "token"
    delta: float | None = None
    sapo_temperature_pos: float = 1.0
    sapo_temperature_neg: float = 1.05
    vespo_k_pos: float = 2.0
    vespo_lambda_pos: float = 3.0
    vespo_k_neg: float = 3.0
    vespo_lambda_neg: float = 2.0

    off_policy_mask_threshold: float | None = None
    top_entropy_quantile: float = 1.0
    entropy_coef: float = 0.0
    use_adaptive_entropy: bool = False
    entropy_target: float = 0.2
    entropy_coef_delta: float = 0.005
    entropy_coef_min: float = 0.0
    entropy_coef_max: float = 1.0
    router_aux_loss_coef: float | None = None
    distillation_coef: float = 0.0

    def __post_init__(self) -> None:
        if isinstance(self.scale_rewards, bool):
            object.__setattr__(self, "scale_rewards", "group" if self.scale_rewards else "none")
        check_objective(self)

    @property
    def clip_range(self) -> tuple[float, float]:
        """The lowest and highest probability ratio that still has a gradient."""
        return 1 - self.epsilon, 1 + (self.epsilon if self.epsilon_high is None else self.epsilon_high)

    @property
    def ratio_cap(self) -> float:
        """CISPO's."""
        return CISPO_RATIO_CAP if self.epsilon_high is None else self.epsilon_high

    @property
    def has_entropy_bonus(self) -> bool:
        return self.entropy_coef > 0 or self.use_adaptive_entropy

    @property
    def needs_every_completion(self) -> bool:
        """Whether one with an advantage of 0 can still change the gradient."""
        has_more_terms = self.beta or self.distillation_coef or self.has_entropy_bonus or self.loss_fn
        return bool(has_more_terms or self.top_entropy_quantile < 1)
