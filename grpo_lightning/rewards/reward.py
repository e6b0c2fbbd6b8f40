"""One reward function: how it is named, called and checked."""

import copy
import inspect
import math
from collections.abc import Callable, Collection, Mapping
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import torch

from grpo_lightning.arguments import require_number

LARGEST_SCORE = torch.finfo(torch.float32).max


class RewardError(RuntimeError):
    """A reward function failed, or returned something that is not one score per completion."""


class Reward:
    """A reward function with a name, a weight and fixed arguments.

    Args:
        fn: Takes `prompts`, `completions`, `completion_ids` and the data's other columns by keyword, each a list with
            one entry per completion. Returns one number per completion, or None for one that it does not score.
        name: Its name in the metrics. Defaults to the function's.
        weight: Its factor in the total reward.
        kwargs: More keyword arguments for every call.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        name: str | None = None,
        weight: float = 1.0,
        kwargs: dict | None = None,  # Under dict[str, Any], the command line would turn "007" into 7.
    ) -> None:
        if isinstance(fn, str | torch.nn.Module):
            raise TypeError(f"A reward must be a function, not {fn!r:.60}. For a classifier, use `RewardModel(model)`.")
        if not callable(fn) or isinstance(fn, type):
            raise TypeError(f"A reward must be a function or a callable object that scores completions, not {fn!r}.")
        self.fn = fn
        self.name = name or _name_of(fn)
        self.weight = weight
        self.kwargs = dict(kwargs or {})
        require_number(f"weight of the reward {self.name}", weight)
        if inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__):
            raise TypeError(f"The reward `{self.name}` is async. Wrap it in a plain function that waits for it.")

    def check_arguments(self, available: Collection[str]) -> None:
        """Refuse, before any generation, a function that could not be called with these inputs."""
        if clashes := sorted(self.kwargs.keys() & set(available)):
            raise ValueError(f"The reward `{self.name}` has kwargs that the data supplies too: {clashes}. Rename them.")
        try:
            inspect.signature(self.fn).bind(**self._accepted(dict.fromkeys(available)), **self.kwargs)
        except TypeError as error:
            raise ValueError(
                f"The reward `{self.name}` cannot be called: {error}. It is given, by keyword, its `kwargs` and any of"
                f" {', '.join(available)}. Add the column to the data, or fix the name."
            ) from None

    def score(self, inputs: Mapping[str, list[Any]]) -> list[float]:
        """One score per completion, with NaN for "not scored"."""
        # Copies, so that a function that edits its inputs changes neither the data nor the trained tokens.
        arguments = {name: [copy.deepcopy(item) for item in items] for name, items in self._accepted(inputs).items()}
        try:
            scores = self.fn(**arguments, **self.kwargs)
        except Exception as error:
            raise RewardError(f"The reward `{self.name}` raised {type(error).__name__}: {error}") from error

        scores, expected = _as_python(scores), len(inputs["completions"])
        if not isinstance(scores, list | tuple) or len(scores) != expected:
            found = f"{len(scores)} scores" if isinstance(scores, list | tuple) else f"a {type(scores).__name__}"
            raise RewardError(
                f"The reward `{self.name}` returned {found} for {expected} completions. Return a list with one number"
                " or None for each."
            )
        return [self._checked(_as_python(score), place) for place, score in enumerate(scores)]

    def _checked(self, score: object, place: int) -> float:
        if score is None:
            return math.nan
        if not isinstance(score, Real) or abs(score) > LARGEST_SCORE:  # type: ignore[operator]
            raise RewardError(
                f"The reward `{self.name}` returned {score!r:.80} for completion {place}. Return a finite number, or"
                " None to leave a completion unscored."
            )
        return float(score)

    def _accepted(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """All of `inputs` for a function with **kwargs, and otherwise those that it names."""
        parameters = inspect.signature(self.fn).parameters
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        return {name: value for name, value in inputs.items() if takes_all or name in parameters}


def _name_of(fn: Callable[..., Any]) -> str:
    while isinstance(fn, partial):
        fn = fn.func
    return getattr(fn, "__name__", type(fn).__name__)


def _as_python(value: Any) -> Any:
    return value.tolist() if isinstance(value, torch.Tensor | np.ndarray | np.generic) else value
