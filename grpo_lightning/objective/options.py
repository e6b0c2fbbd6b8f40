"""The options of the loss."""

from dataclasses import dataclass
from typing import Literal, get_args

from grpo_lightning.arguments import require_choice, require_instance, require_integer, require_number

LossType = Literal["grpo", "dr_grpo", "dapo"]
RewardScaling = Literal["group", "batch", "none"]
ImportanceSampling = Literal["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"]


@dataclass(frozen=True, kw_only=True)
class Objective:
    """What is optimised. Names and defaults are TRL's.

    Args:
        loss_type: What a token's loss is divided by. "dapo": the step's number of tokens. "grpo": its completion's
            length times the step's number of completions. "dr_grpo": that number times `max_completion_length`.
        beta: Weight of the KL penalty towards the starting policy. At 0 no reference is kept.
        epsilon: The probability ratio is clipped below at 1 - epsilon.
        epsilon_high: The probability ratio is clipped above at 1 + epsilon_high. Defaults to `epsilon`.
        scale_rewards: Divide advantages by the standard deviation of the "group", of the whole step ("batch"), or
            by nothing ("none"). True means "group" and False means "none".
        mask_truncated_completions: Leave completions that hit the length limit out of the loss.
        num_iterations: Optimizer steps taken on each rollout.
        use_bias_correction_kl: Multiply the KL estimate by the probability ratio, which makes its gradient unbiased.
        vllm_importance_sampling_correction: With vLLM, weigh the policy term by the ratio of trainer to sampler.
        vllm_importance_sampling_mode: Whether that ratio is a token's or a whole completion's, and whether one outside
            the bounds is moved to them ("truncate") or set to 0 ("mask").
        vllm_importance_sampling_clip_max: Its upper bound.
        vllm_importance_sampling_clip_min: Its lower bound.
    """

    loss_type: LossType = "dapo"
    beta: float = 0.0
    epsilon: float = 0.2
    epsilon_high: float | None = None
    scale_rewards: RewardScaling | bool = "group"
    mask_truncated_completions: bool = False
    num_iterations: int = 1
    use_bias_correction_kl: bool = True
    vllm_importance_sampling_correction: bool = True
    vllm_importance_sampling_mode: ImportanceSampling = "sequence_mask"
    vllm_importance_sampling_clip_max: float | None = 3.0
    vllm_importance_sampling_clip_min: float | None = None

    def __post_init__(self) -> None:
        if isinstance(self.scale_rewards, bool):
            object.__setattr__(self, "scale_rewards", "group" if self.scale_rewards else "none")
        require_choice("loss_type", self.loss_type, get_args(LossType))
        require_choice("scale_rewards", self.scale_rewards, get_args(RewardScaling))
        require_number("beta", self.beta, minimum=0)
        require_number("epsilon", self.epsilon, minimum=0)
        if self.epsilon_high is not None:
            require_number("epsilon_high", self.epsilon_high, minimum=0)
        require_integer("num_iterations", self.num_iterations, minimum=1)
        require_instance("mask_truncated_completions", self.mask_truncated_completions, bool)
        require_instance("use_bias_correction_kl", self.use_bias_correction_kl, bool)
        require_instance("vllm_importance_sampling_correction", self.vllm_importance_sampling_correction, bool)
        require_choice(
            "vllm_importance_sampling_mode", self.vllm_importance_sampling_mode, get_args(ImportanceSampling)
        )
        # A ratio of 1 means that sampler and trainer agree, so it has to lie within the bounds.
        if self.vllm_importance_sampling_clip_max is not None:
            require_number("vllm_importance_sampling_clip_max", self.vllm_importance_sampling_clip_max, minimum=1)
        if self.vllm_importance_sampling_clip_min is not None:
            require_number(
                "vllm_importance_sampling_clip_min", self.vllm_importance_sampling_clip_min, minimum=0, maximum=1
            )

    @property
    def clip_range(self) -> tuple[float, float]:
        """The lowest and highest probability ratio that still has a gradient."""
        return 1 - self.epsilon, 1 + (self.epsilon if self.epsilon_high is None else self.epsilon_high)
