"""The options of the advantages and the loss."""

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
    """How rewards become advantages, and how advantages become the loss.

    Most options have the same name and default as in TRL. Setting an option that would have no effect raises a
    ValueError. The manual's page on the objective gives the formulas.

    ```python
    GRPOModule(model, rewards, objective=Objective(beta=0.04, epsilon_high=0.28, num_iterations=2))
    ```

    Args:
        loss_type: The policy term and its denominator. "dapo", "grpo", "dr_grpo", "bnpo" and "luspo" all clip the
            probability ratio as PPO does, and differ only in the denominator. "cispo", "sapo" and "vespo" each have a
            different policy term.
        beta: The weight of the KL penalty towards the reference model. At 0, no reference model is kept.
        epsilon: The probability ratio is clipped below at `1 - epsilon`.
        epsilon_high: The probability ratio is clipped above at `1 + epsilon_high`. The default is `epsilon`. With
            "cispo", the value is the cap on the ratio itself, and the default is 5.
        scale_rewards: What the advantages are divided by: the standard deviation of the "group", the standard deviation
            of the whole rollout ("batch"), or nothing ("none"). True means "group", and False means "none".
        mask_truncated_completions: Whether to leave completions that reached the length limit out of the loss.
        num_iterations: How many times each completion is trained on.
        use_bias_correction_kl: Whether to multiply the KL estimate by the probability ratio, which makes the estimate's
            gradient unbiased.
        vllm_importance_sampling_correction: Whether to multiply the policy term by an importance ratio: the trainer's
            probability divided by vLLM's. It applies only with a vLLM engine.
        vllm_importance_sampling_mode: Whether the importance ratio is computed per "token" or per "sequence", and
            whether a ratio outside the bounds is clipped ("truncate") or set to 0 ("mask").
        vllm_importance_sampling_clip_max: The upper bound of the importance ratio, or None for no bound.
        vllm_importance_sampling_clip_min: The lower bound of the importance ratio, or None for no bound.
        steps_per_rollout: The number of optimizer steps whose completions are generated at once.
        dynamic_sampling_rounds: The maximum number of rounds, per rollout, in which each group whose rewards are all
            equal is replaced by a new prompt's group.
        baseline: What is subtracted from a reward: the "mean" of its group, or the mean of the group's other
            completions ("leave_one_out").
        multi_objective_aggregation: How several rewards are combined. "sum_then_normalize" adds the scores first.
            "normalize_then_sum" (GDPO) normalizes each reward within its group, and then adds the results.
        advantage_fn: Your own advantage estimator. It takes `AdvantageInputs`, and returns a tensor with the same shape
            as the rewards.
        loss_fn: Your own policy term. It takes `LossInputs`, and returns one loss per token. `loss_type` still chooses
            the denominator.
        importance_sampling_level: Whether the probability ratio is computed per "token", or is the geometric mean over
            the whole "sequence" (GSPO).
        delta: A cap on the probability ratio of tokens with a negative advantage. By default there is no cap.
        sapo_temperature_pos: The steepness of SAPO's gate for positive advantages.
        sapo_temperature_neg: The steepness of SAPO's gate for negative advantages.
        vespo_k_pos: The exponent in VESPO's weight for advantages of at least 0.
        vespo_lambda_pos: The decay rate in VESPO's weight for advantages of at least 0.
        vespo_k_neg: The exponent in VESPO's weight for negative advantages.
        vespo_lambda_neg: The decay rate in VESPO's weight for negative advantages.
        off_policy_mask_threshold: Masks the policy term of a completion with a negative advantage if its mean log-prob
            has fallen by more than this threshold since it was sampled.
        top_entropy_quantile: The fraction of a step's tokens that keep their policy term. The tokens with the highest
            entropy are kept.
        entropy_coef: The weight of a bonus for the mean entropy of the trained tokens.
        use_adaptive_entropy: Whether to adapt the weight of the entropy bonus after each step. The bonus then applies
            only while the entropy is at most `entropy_target`.
        entropy_target: The adaptive weight rises after a step whose mean entropy is at most this value, and falls after
            any other step.
        entropy_coef_delta: The amount by which the adaptive weight rises or falls after each step.
        entropy_coef_min: The lowest value of the adaptive weight.
        entropy_coef_max: The highest value of the adaptive weight.
        router_aux_loss_coef: The weight of the load-balancing loss for a mixture of experts. The default is the
            coefficient in the model's config.
        distillation_coef: The weight of the distillation term, which needs a `teacher`. The term is the teacher's
            log-prob minus the policy's log-prob, and is added to each token's advantage.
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
        """The cap that CISPO puts on the probability ratio."""
        return CISPO_RATIO_CAP if self.epsilon_high is None else self.epsilon_high

    @property
    def has_entropy_bonus(self) -> bool:
        """Whether the loss has an entropy bonus, fixed or adaptive."""
        return self.entropy_coef > 0 or self.use_adaptive_entropy

    @property
    def needs_every_completion(self) -> bool:
        """Whether a completion with an advantage of 0 can still change the gradient, and so cannot be skipped."""
        has_more_terms = self.beta or self.distillation_coef or self.has_entropy_bonus or self.loss_fn
        return bool(has_more_terms or self.top_entropy_quantile < 1)
