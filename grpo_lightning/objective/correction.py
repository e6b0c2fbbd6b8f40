"""Importance sampling for completions from an engine whose log-probs differ slightly from the trainer's."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from grpo_lightning.objective.options import Objective
from grpo_lightning.objective.terms import MAX_EXPONENT


class Correction(NamedTuple):
    """Each token's ratio before (`raw`) and after the bounds. In sequence mode, a completion's tokens share a ratio."""

    raw: Tensor
    weights: Tensor


def importance_correction(mismatch: Tensor, lengths: list[int], objective: Objective) -> Correction:
    """Compute the ratios from `mismatch`: each token's log-prob under the old policy minus the sampler's log-prob."""
    level, _, treatment = objective.vllm_importance_sampling_mode.partition("_")
    if level == "sequence":
        mismatch = torch.cat([own.sum().expand_as(own) for own in mismatch.split(lengths)])
    raw = mismatch.clamp(max=MAX_EXPONENT).exp()
    low, high = objective.vllm_importance_sampling_clip_min, objective.vllm_importance_sampling_clip_max
    clipped = raw.clamp(low or 0.0, math.inf if high is None else high)
    return Correction(raw, clipped if treatment == "truncate" else torch.where(clipped == raw, raw, 0.0))
