"""Refuses an `Objective` whose options are out of range, contradict each other or would be ignored."""

from dataclasses import fields
from typing import Any, Literal, get_args, get_origin

from grpo_lightning._common.arguments import require_choice, require_instance, require_integer, require_number

CLIPPED_LOSSES = ("grpo", "dr_grpo", "dapo", "bnpo", "luspo")
ADAPTIVE_OPTIONS = ("entropy_target", "entropy_coef_delta", "entropy_coef_min", "entropy_coef_max")
CORRECTION_OPTIONS = tuple(f"vllm_importance_sampling_{name}" for name in ("mode", "clip_max", "clip_min"))
SMALLEST_INTEGERS = {"num_iterations": 1, "steps_per_rollout": 1, "dynamic_sampling_rounds": 0}
# Numbers that are not listed must be at least 0. The vLLM bounds must include 1, the ratio when both log-probs agree.
BOUNDS: dict[str, dict[str, float]] = {
    "vllm_importance_sampling_clip_max": {"minimum": 1},
    "vllm_importance_sampling_clip_min": {"minimum": 0, "maximum": 1},
    "sapo_temperature_pos": {"above": 0},
    "sapo_temperature_neg": {"above": 0},
    "top_entropy_quantile": {"above": 0, "maximum": 1},
}


def check_objective(objective: Any) -> None:
    for option in fields(objective):
        _check_value(option.name, getattr(objective, option.name), option.type)
    changed = {option.name for option in fields(objective) if getattr(objective, option.name) != option.default}
    for names, applies, reason in _conditions(objective):
        if not applies and (ignored := changed.intersection(names)):
            raise ValueError(f"`{min(ignored)}` would have no effect: {reason}. Leave it out.")

    if objective.loss_type == "cispo" and objective.ratio_cap < 1:
        raise ValueError(
            "With CISPO, `epsilon_high` caps the ratio itself and is not added to 1, so it must be at least 1. The"
            " default is 5."
        )
    if objective.delta is not None and objective.delta <= objective.clip_range[1]:
        raise ValueError(
            f"`delta` caps the ratio beyond the usual clip at 1 + `epsilon_high`, so it must be above"
            f" {objective.clip_range[1]:g}."
        )
    if objective.loss_fn is not None and objective.loss_type not in CLIPPED_LOSSES:
        raise ValueError(
            f"`loss_fn` replaces the term that defines the loss {objective.loss_type!r}. With `loss_fn`, `loss_type`"
            f" only chooses the denominator. Set it to one of {CLIPPED_LOSSES}."
        )
    lowest, highest = objective.entropy_coef_min, objective.entropy_coef_max
    if objective.use_adaptive_entropy and not lowest <= objective.entropy_coef <= highest:
        raise ValueError(
            f"With `use_adaptive_entropy`, `entropy_coef` must start between `entropy_coef_min` ({lowest}) and"
            f" `entropy_coef_max` ({highest}), not at {objective.entropy_coef}."
        )


def _check_value(name: str, value: object, annotation: Any) -> None:
    kinds = (annotation,) if get_origin(annotation) in (Literal, None) else get_args(annotation)
    if value is None and type(None) in kinds:
        return
    if get_origin(kinds[0]) is Literal:
        require_choice(name, value, get_args(kinds[0]))
    elif kinds[0] is bool:
        require_instance(name, value, bool)
    elif kinds[0] is int:
        require_integer(name, value, SMALLEST_INTEGERS[name])
    elif kinds[0] is float:
        require_number(name, value, **BOUNDS.get(name, {"minimum": 0}))
    elif not callable(value):
        raise TypeError(f"`{name}` must be a function, not {value!r}.")


def _conditions(objective: Any) -> list[tuple[tuple[str, ...], bool, str]]:
    """Each entry has a group of options, whether they have an effect, and the reason to give if they have none."""
    term = "`loss_fn`" if objective.loss_fn is not None else objective.loss_type
    clips, unread = term in CLIPPED_LOSSES, f"the loss is {term}, which does not use this option"
    estimating = ("scale_rewards", "baseline")
    return [
        (("epsilon", "delta"), clips, unread),
        (("epsilon_high",), clips or term == "cispo", unread),
        (("importance_sampling_level",), clips or term in ("cispo", "sapo"), unread),
        (("sapo_temperature_pos", "sapo_temperature_neg"), term == "sapo", unread),
        (("vespo_k_pos", "vespo_lambda_pos", "vespo_k_neg", "vespo_lambda_neg"), term == "vespo", unread),
        (ADAPTIVE_OPTIONS, objective.use_adaptive_entropy, "`use_adaptive_entropy` is off"),
        (
            CORRECTION_OPTIONS,
            objective.vllm_importance_sampling_correction,
            "`vllm_importance_sampling_correction` is off",
        ),
        (
            (*estimating, "multi_objective_aggregation"),
            objective.advantage_fn is None,
            "`advantage_fn` takes its place",
        ),
        (
            estimating,
            objective.multi_objective_aggregation == "sum_then_normalize",
            '"normalize_then_sum" has a baseline and a scale of its own',
        ),
    ]
