"""DAPO's dynamic sampling: a group whose rewards tie teaches nothing, so a fresh prompt takes its place."""

from collections.abc import Callable

from grpo_lightning.objective import Objective
from grpo_lightning.objective.advantages import tied_groups
from grpo_lightning.rollout import Rollout


def replace_tied_groups(rollout: Rollout, objective: Objective, spares: int, draw: Callable[[range], Rollout]) -> None:
    """`draw` makes a rollout of some of the `spares`. Groups that still tie at the end stay, so the size never changes.

    Every rank has every reward, so all decide alike.
    """
    rollout.notes.log_metric("dynamic_sampling/first_reward", rollout.rewards.nanmean())
    for _ in range(objective.dynamic_sampling_rounds):
        tied = tied_groups(rollout.outcome, objective).nonzero().flatten().tolist()
        if not (fresh := range(spares)[rollout.replaced :][: len(tied)]):
            break
        rollout.replace_groups(tied[: len(fresh)], draw(fresh))
    rollout.notes.log_metric("dynamic_sampling/replaced_groups", rollout.replaced)
