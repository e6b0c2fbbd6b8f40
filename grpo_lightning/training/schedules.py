"""The learning rate schedules that transformers has a name for."""

import inspect
import math
import warnings
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau
from transformers.optimization import TYPE_TO_SCHEDULER_FUNCTION, GreedyLR

from grpo_lightning._common.arguments import did_you_mean, require_choice, require_instance, require_number


class Greedy(GreedyLR, ReduceLROnPlateau):  # type: ignore[misc]
    """The second base class makes Lightning accept this scheduler, and give it a metric."""


FOLLOW_A_METRIC: dict[str, Any] = {"reduce_lr_on_plateau": ReduceLROnPlateau, "greedy": Greedy}
BUILDERS: dict[str, Any] = {kind.value: build for kind, build in TYPE_TO_SCHEDULER_FUNCTION.items()} | FOLLOW_A_METRIC
BUILDERS["constant"] = BUILDERS["constant_with_warmup"]  # A warm-up that was asked for is never ignored.
# In transformers, these schedules monitor the validation loss, which says nothing about a GRPO run.
METRIC_DEFAULTS = {"monitor": "val/reward", "mode": "max"}
SET_BY_THE_RUN = ("optimizer", "num_warmup_steps", "num_training_steps", "last_epoch")


@dataclass(frozen=True)
class NamedSchedule:
    """`GRPOModule`'s arguments `lr_scheduler_type`, `lr_scheduler_kwargs`, `warmup_ratio` and `warmup_steps`."""

    name: str
    kwargs: dict[str, Any] | None
    warmup_ratio: float
    warmup_steps: float

    def __post_init__(self) -> None:
        require_choice("lr_scheduler_type", self.name, list(BUILDERS))
        require_instance("lr_scheduler_kwargs", self.kwargs or {}, dict)
        require_number("warmup_ratio", self.warmup_ratio, minimum=0, maximum=1)
        require_number("warmup_steps", self.warmup_steps, minimum=0)
        if self.warmup_steps > 1 and self.warmup_steps % 1:
            raise ValueError(f"`warmup_steps` must be a whole number, or a share below 1, not {self.warmup_steps}.")
        if self.warmup_ratio and self.warmup_steps:
            raise ValueError("Give either `warmup_ratio` or `warmup_steps`, not both.")
        if self.name in FOLLOW_A_METRIC and (self.warmup_ratio or self.warmup_steps):
            raise ValueError(f'The "{self.name}" schedule has no warm-up. Leave out `warmup_ratio` and `warmup_steps`.')
        self._check_kwargs()

    def _check_kwargs(self) -> None:
        parameters = {name: one for name, one in self._parameters.items() if name not in SET_BY_THE_RUN}
        known = [*parameters, "monitor"] if self.name in FOLLOW_A_METRIC else list(parameters)
        for name in self.kwargs or ():
            if name not in known:
                raise ValueError(
                    f'`lr_scheduler_kwargs` has `{name}`, which the "{self.name}" schedule does not take.'
                    f"{did_you_mean(name, known)} It takes {', '.join(known) or 'no options'}."
                )
        for name, value in (self.kwargs or {}).items():
            if name.endswith("_steps") and value is not None:
                require_number(name, value, minimum=0)
                if value % 1:
                    raise ValueError(f"`{name}` must be a whole number of steps, not a share of the run like {value}.")
        needs = [[name] for name, parameter in parameters.items() if parameter.default is parameter.empty]
        needs += [["min_lr", "min_lr_rate"]] if "min_lr_rate" in parameters else []
        # The defaults of "greedy" keep the rate between 0.001 and 1, which would ruin a language model.
        needs += [["min_lr"], ["max_lr"]] if self.name == "greedy" else []
        for names in needs:
            if all((self.kwargs or {}).get(name) is None for name in names):
                raise ValueError(f'The "{self.name}" schedule needs `{"` or `".join(names)}` in `lr_scheduler_kwargs`.')

    @property
    def _parameters(self) -> dict[str, inspect.Parameter]:
        return dict(inspect.signature(BUILDERS[self.name]).parameters)

    @property
    def _warmup_share(self) -> float:
        """As in transformers, `warmup_steps` below 1 is a share of the run."""
        return self.warmup_steps if 0 < self.warmup_steps < 1 else self.warmup_ratio

    @property
    def changes_the_rate(self) -> bool:
        return self.name != "constant" or bool(self.warmup_ratio or self.warmup_steps)

    @property
    def needs_total_steps(self) -> bool:
        return self._warmup_share > 0 or "num_training_steps" in self._parameters

    @property
    def monitor(self) -> str | None:
        """The metric that the schedule monitors, or None."""
        return (METRIC_DEFAULTS | (self.kwargs or {}))["monitor"] if self.name in FOLLOW_A_METRIC else None

    def build(self, optimizer: Optimizer, total_steps: int | None) -> Any:
        kwargs = dict(self.kwargs or {})
        _check_rates(kwargs, optimizer.defaults.get("lr"))
        if self.name in FOLLOW_A_METRIC:
            options = {name: value for name, value in (METRIC_DEFAULTS | kwargs).items() if name != "monitor"}
            scheduler = BUILDERS[self.name](optimizer, **options)
            scheduler.monitor = self.monitor
            return scheduler

        warmup_steps = int(self.warmup_steps) or math.ceil(round(self._warmup_share * (total_steps or 0), 9))
        if total_steps and (decay_steps := kwargs.get("num_decay_steps")) and warmup_steps + decay_steps > total_steps:
            warnings.warn(
                f"The run has {total_steps} steps, which is too few for a warm-up of {warmup_steps} steps and"
                f" `num_decay_steps` of {decay_steps}. A part of the decay is skipped unless you shorten one of them.",
                stacklevel=1,
            )
        # "warmup_stable_decay" takes the length of its stable phase from either of these, and warns if given both.
        takes_total = "num_training_steps" in self._parameters and "num_stable_steps" not in kwargs
        length = {"num_training_steps": total_steps} if takes_total else {}
        scheduler = BUILDERS[self.name](optimizer, num_warmup_steps=warmup_steps, **length, **kwargs)
        # LambdaLR saves the attributes of its function. A resumed run compares them to see if the schedule has changed.
        settings = {"decay": str.__str__(self.name), "warmup_steps": warmup_steps, "total_steps": total_steps}
        vars(scheduler.lr_lambdas[0]).update(settings | kwargs)
        return scheduler


def _check_rates(kwargs: dict[str, Any], rate: float | None) -> None:
    """Refuse limits that exclude the learning rate. A cosine schedule, for one, would then rise instead of falling."""
    for share in ("min_lr_rate", "min_lr_ratio"):
        if kwargs.get(share) is not None:
            require_number(share, kwargs[share], minimum=0, maximum=1)
    if rate is not None and isinstance(lowest := kwargs.get("min_lr"), int | float) and lowest > rate:
        raise ValueError(
            f"`min_lr` in `lr_scheduler_kwargs` is {lowest:g}, which is above the learning rate of {rate:g}. Lower"
            " `min_lr`. To give a cosine schedule a share of the learning rate, use `min_lr_rate` instead."
        )
    if rate is not None and isinstance(highest := kwargs.get("max_lr"), int | float) and highest < rate:
        raise ValueError(
            f"`max_lr` in `lr_scheduler_kwargs` is {highest:g}, which is below the learning rate of {rate:g}. Raise"
            " `max_lr`, or lower the learning rate."
        )
