"""Watches a run for the faults that would otherwise waste it without a crash."""

import math
from collections import deque
from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_warn
from peft import PeftModel
from torch import nn
from torch.distributed.tensor import DTensor

from grpo_lightning.distributed.weights import held_values
from grpo_lightning.objective.advantages import tied
from grpo_lightning.rollout.types import Rollout
from grpo_lightning.training.metrics import LOGPROB_GAP, TEACHER_GAP

# A few tied rollouts happen by chance.
TIED_ROLLOUTS_BEFORE_WARNING = 5
# Trends are judged by the mean over this many steps.
WATCHED_STEPS = 10
MOST = 0.75
# Entropy counts as collapsed below this fraction of its first value.
COLLAPSED_SHARE = 0.1
NON_FINITE_STEPS_BEFORE_STOPPING = 5
# fp16 loss scaling overflows by design until the scale is small enough. After this many steps, the scale is near 0.
OVERFLOWS_BEFORE_STOPPING = 40


class SamplerMismatchError(RuntimeError):
    """The completions did not come from the policy that is being trained."""


def check_logprob_gap(metrics: Mapping[str, float], limit: float | None) -> None:
    gap = metrics.get(f"{LOGPROB_GAP}/mean", 0.0)
    if limit is not None and not gap <= limit:
        raise SamplerMismatchError(
            f"The sampler's log-probs differ from the trainer's by {gap:.3g} per token, which is above"
            f" `max_logprob_gap` ({limit}). This step was not applied. Likely causes: the engine has stale or other"
            " weights, it uses another temperature, or the precision is too low for this model. With TorchEngine, try"
            " fp32 or `fast_path=False`. With vLLM, check that it serves this model. With `overlap`, lower the"
            " learning rate or raise `max_logprob_gap`."
        )


class Health:
    """Watches rollouts and metrics for signs of a wasted run. Each warning is shown once."""

    def __init__(self) -> None:
        self._rollouts = 0
        self._has_varied: dict[str, bool] = {}
        self._warned: set[str] = set()
        self._recent: deque[Mapping[str, float]] = deque(maxlen=WATCHED_STEPS)
        self._first_entropy: float | None = None

    def observe(self, rollout: Rollout, mask_truncated: bool) -> None:
        self._rollouts += 1
        for name, scores in rollout.scores.items():
            self._has_varied[name] = self._has_varied.get(name, False) or not tied(scores).all()
        if self._rollouts == TIED_ROLLOUTS_BEFORE_WARNING:
            self.warn_of_constant_rewards()
        if rollout.rewards.isnan().any():
            self._warn_once(
                "At least one completion has no score, because every reward returned None for it. Such completions"
                " get an advantage of 0."
            )
        if mask_truncated and all(sample.truncated for sample in rollout.samples):
            self._warn_once(
                "Every completion of a step was cut off, and `mask_truncated_completions` left nothing to learn from."
                " Raise `max_completion_length`."
            )

    def observe_step(self, metrics: Mapping[str, float]) -> None:
        self._recent.append(metrics)
        if self._first_entropy is None:
            self._first_entropy = metrics.get("entropy")
        if len(self._recent) < WATCHED_STEPS:
            return
        if self._mean("frac_reward_zero_std") > MOST and any(self._has_varied.values()) and TEACHER_GAP not in metrics:
            self._warn_once(
                "For most prompts, all completions get the same reward, so the model learns nothing from them. The"
                " task is too easy or too hard for the model: change the prompts, give partial credit, or raise"
                " `num_generations`."
            )
        if self._mean("completions/clipped_ratio") > MOST:
            self._warn_once(
                "Most completions are cut off, so the rewards see unfinished answers. If you do not want that, raise"
                " `max_completion_length` or ask for shorter answers."
            )
        if self._mean("tools/raised_frequency") + self._mean("tools/timeout_frequency") > MOST:
            self._warn_once(
                "Most tool calls raise an error or time out, so the model learns to avoid the tools. The logged"
                " completions show the errors. If calls wait for each other, lower `tool_concurrency` or raise"
                " `tool_timeout`."
            )
        if self._mean("entropy") < COLLAPSED_SHARE * (self._first_entropy or 0):
            self._warn_once(
                "Entropy has fallen below a tenth of its first value: the model writes nearly the same text every"
                " time, and has stopped exploring. If the reward is not yet high, lower the learning rate or raise"
                " `beta`."
            )

    def warn_of_constant_rewards(self) -> None:
        for name, has_varied in self._has_varied.items():
            if not has_varied:
                self._warn_once(
                    f"The reward `{name}` never varies between the completions of a prompt, so nothing has been"
                    " learned from it so far. Check the function, and that the task is neither too hard nor too easy."
                    ' With chat prompts, a completion is a list of messages: its text is `completion[-1]["content"]`.'
                )

    def _mean(self, name: str) -> float:
        return fmean(step.get(name, math.nan) for step in self._recent)

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            rank_zero_warn(message)


class GradientGuard:
    """Warns when a step is skipped because its gradient is not finite, and raises after too many in a row."""

    def __init__(self) -> None:
        self._skipped_in_a_row = 0

    def observe(self, norm: float, step: int, loss_is_scaled: bool) -> None:
        self._skipped_in_a_row = 0 if math.isfinite(norm) else self._skipped_in_a_row + 1
        if self._skipped_in_a_row >= (
            OVERFLOWS_BEFORE_STOPPING if loss_is_scaled else NON_FINITE_STEPS_BEFORE_STOPPING
        ):
            raise FloatingPointError(
                f"The gradient was not finite for {self._skipped_in_a_row} steps in a row. None of those steps was"
                " applied. Lower the learning rate, scale the rewards down, or train in a higher precision."
            )
        if self._skipped_in_a_row and not loss_is_scaled:
            rank_zero_warn(f"The gradient of step {step} is not finite, so the step is skipped.")


def gradient_norm(model: nn.Module) -> float:
    norm = nn.utils.get_total_norm([parameter.grad for parameter in model.parameters() if parameter.grad is not None])
    return float(norm.full_tensor() if isinstance(norm, DTensor) else norm)


def warn_of_coarse_weights(parameters: Iterable[nn.Parameter]) -> None:
    dtypes = {parameter.dtype for parameter in parameters if parameter.requires_grad}
    if coarse := dtypes & {torch.bfloat16, torch.float16}:
        rank_zero_warn(
            f"Trainable weights are {coarse.pop()} with no fp32 master copy, so small updates are lost to rounding: at"
            ' a learning rate of 1e-6, most weights never change. Use `precision="bf16-mixed"`, with either fp32'
            " weights or LoRA, whose adapters then stay in fp32.",
        )


def warn_of_untied_adapter(model: Any) -> None:
    """Warn if tied adapters have come apart. PEFT ties them only by sharing memory, which a move or sharding ends."""
    if isinstance(model, PeftModel) and getattr(model.active_peft_config, "target_modules_to_tie", None):
        places = [held_values(weight).data_ptr() for weight in model.parameters() if weight.requires_grad]
        if len(set(places)) == len(places):
            rank_zero_warn(
                "`ensure_weight_tying` does not survive sharding or a move to a GPU, so the adapters of the head and"
                " the embeddings start equal but are trained separately. Checkpoints and exports hold both adapters."
            )
