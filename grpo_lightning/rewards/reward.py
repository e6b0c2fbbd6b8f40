"""One reward function: how it is named, called and checked."""

import copy
import inspect
import math
import time
import warnings
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Mapping, Sequence, Set
from concurrent import futures
from decimal import Decimal
from functools import lru_cache, partial
from itertools import islice
from numbers import Real
from typing import Any, Literal, get_args

import numpy as np
import torch

from grpo_lightning._common import secrets
from grpo_lightning._common.arguments import accepted_by, require_choice, require_number
from grpo_lightning._common.interrupts import Interrupted, interruptible, stop
from grpo_lightning.rewards.background import run_in_background
from grpo_lightning.rewards.notes import Notes

LARGEST_SCORE = torch.finfo(torch.float32).max
# Well within the half hour for which other ranks wait.
DEFAULT_TIMEOUT = 600.0
FAILURES_BEFORE_STOPPING = 5
REMEMBERED_CELLS = 10_000
MOST_ROWS_NAMED = 20

OnFailure = Literal["stop", "skip"]
Scored = tuple[list[float], Notes]


class RewardError(RuntimeError):
    """A reward function failed, or returned something that is not one score per completion."""


class Reward:
    """A reward function with a name, a weight and fixed arguments.

    Args:
        fn: Takes `prompts`, `completions`, `completion_ids` and the data's other columns by keyword, each a list with
            one entry per completion. Returns one number per completion, or None for one that it does not score.
            It may be async.
        name: Its name in the metrics. Defaults to the function's.
        weight: Its factor in the total reward.
        kwargs: More keyword arguments for every call.
        timeout: Seconds after which a call has failed. If unset, 600 for an async function. Any other is then only
            reported.
        on_failure: What a call that raises or times out does: "stop" the run, or "skip", which warns and leaves its
            completions unscored. Five failures in a row stop the run either way.
        columns: The column that an argument gets, where their names differ: `{"answer": "solution"}`.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        name: str | None = None,
        weight: float = 1.0,
        kwargs: dict | None = None,  # Under dict[str, Any], the command line would turn "007" into 7.
        timeout: float | None = None,
        on_failure: OnFailure = "stop",
        columns: dict[str, str] | None = None,
    ) -> None:
        if isinstance(fn, str | torch.nn.Module):
            raise TypeError(f"A reward must be a function, not {fn!r:.60}. For a classifier, use `RewardModel(model)`.")
        if not callable(fn) or isinstance(fn, type):
            raise TypeError(f"A reward must be a function or a callable object that scores completions, not {fn!r}.")
        self.fn = fn
        self.name = name or name_of(fn)
        self.weight = weight
        self.kwargs, self.columns = dict(kwargs or {}), dict(columns or {})
        require_number(f"weight of the reward {self.name}", weight)
        require_choice("on_failure", on_failure, get_args(OnFailure))
        inner = _unwrapped(fn)[0]
        self._is_async = inspect.iscoroutinefunction(inner) or inspect.iscoroutinefunction(type(inner).__call__)
        if timeout is not None:
            require_number("timeout", timeout, above=0)
        self._has_timeout = timeout is not None
        secrets.remember([self.kwargs, _unwrapped(fn)[2]])
        self.timeout, self.on_failure = timeout or DEFAULT_TIMEOUT, on_failure
        self._failures_in_a_row, self._has_reported_nan = 0, False

    def check_arguments(self, available: Collection[str], columns: Collection[str] = ()) -> None:
        """Refuse a function that could not be called with these inputs, or that points at none of these `columns`."""
        for argument, column in self.columns.items():
            if column not in columns or not accepted_by(self.fn, {argument: None}):
                raise ValueError(
                    f"The reward `{self.name}` is to get the column `{column}` as its argument `{argument}`, and one of"
                    f" the two does not exist. The data's columns are {list(columns)}."
                )
        function, positional, bound = _unwrapped(self.fn)
        given = accepted_by(self.fn, dict.fromkeys([*available, *self.columns]))
        if clashes := sorted(self.kwargs.keys() & {*available, *self.columns} | bound.keys() & given.keys()):
            raise ValueError(
                f"The reward `{self.name}` has fixed arguments that the data supplies too, and would replace:"
                f" {clashes}. Rename the argument or the column."
            )
        try:
            inspect.signature(function).bind(*positional, **bound | given | self.kwargs)
        except TypeError as error:
            raise ValueError(
                f"The reward `{self.name}` cannot be called: {error}. It is given, by keyword, its `kwargs` and any of"
                f" {', '.join(available)}. Add the column to the data, or point the argument at another with"
                ' `Reward(fn, columns={"argument": "column"})`.'
            ) from None

    def check_cells(self, prompts: Any) -> None:
        """Refuse `Prompts` with a cell, such as a gold answer, that the function's `column_checks` cannot read."""
        for argument, check in self.cell_checks().items():
            if (column := self.columns.get(argument, argument)) not in prompts.columns:
                continue
            if faults := list(islice(_faults(check, prompts, column), MOST_ROWS_NAMED)):
                raise ValueError(f"The reward `{self.name}` cannot use some rows. The first are:\n" + "\n".join(faults))

    def cell_checks(self) -> Mapping[str, Callable[[Any], object]]:
        """For each argument that is a column, a function that raises a ValueError for an unusable cell."""
        return getattr(_unwrapped(self.fn)[0], "column_checks", {})

    def inputs_from(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
        """The arguments that `columns` names."""
        return {argument: [row.get(column) for row in rows] for argument, column in self.columns.items()}

    def start(self, inputs: Mapping[str, list[Any]], trainer_state: object) -> Callable[[], Scored]:
        """What gives one score per completion, with NaN for "not scored". An async function runs meanwhile."""
        notes, count = Notes(), len(inputs["completions"])
        # Copies, so that a function that edits its inputs changes neither the data nor the trained tokens.
        arguments = {
            name: list(items if name == "environments" else map(copy.deepcopy, items))
            for name, items in accepted_by(self.fn, inputs).items()
        }
        tools = {"trainer_state": trainer_state, "log_metric": notes.log_metric, "log_extra": notes.log_extra}
        call = partial(self.fn, **arguments | accepted_by(self.fn, tools), **self.kwargs)
        wait = self._in_background(call()) if self._is_async else call

        def finish() -> Scored:
            try:
                scores = self._result_of(wait)
                notes.check_columns(count)
            except Exception as error:
                if stop.number and self.on_failure == "skip":  # The signal may be why it failed.
                    raise Interrupted(is_timeout=False) from error
                self._fail(error)
                return [math.nan] * count, Notes({f"rewards/{self.name}/failed": [1.0]})
            self._failures_in_a_row = 0
            if self.on_failure == "skip":
                notes.log_metric(f"rewards/{self.name}/failed", 0)
            return self._checked_scores(scores, count), notes

        return finish

    def _result_of(self, wait: Callable[[], Any]) -> Any:
        timeout = self.timeout if self._has_timeout and not self._is_async else None
        patience = math.inf if self._is_async else self.timeout
        try:
            with interruptible(f"The reward `{self.name}`", timeout, patience):
                scores = wait()
                if inspect.isawaitable(scores):  # From a plain wrapper of an async function.
                    scores = self._in_background(scores)()
                return _as_list(scores)
        except Interrupted as interruption:
            if not interruption.is_timeout:
                warnings.warn(f"The reward `{self.name}` is given up, because the run is to stop.", stacklevel=1)
                raise
            raise TimeoutError(f"it had not finished within its `timeout` of {self.timeout:g} s") from interruption

    def _in_background(self, awaitable: Awaitable[Any]) -> Callable[[], Any]:
        future, deadline = run_in_background(awaitable), time.monotonic() + self.timeout

        def wait() -> Any:
            try:
                if not futures.wait([future], max(0.0, deadline - time.monotonic())).done:
                    raise TimeoutError(f"it had not finished within its `timeout` of {self.timeout:g} s")
                return future.result()
            finally:
                future.cancel()

        return wait

    def _fail(self, error: Exception) -> None:
        self._failures_in_a_row += 1
        message = secrets.scrubbed(f"The reward `{self.name}` raised {type(error).__name__}: {error}")
        if self.on_failure == "stop":
            raise RewardError(message) from error
        if self._failures_in_a_row == FAILURES_BEFORE_STOPPING:
            self._failures_in_a_row = 0
            raise RewardError(f"{message}. It has failed {FAILURES_BEFORE_STOPPING} times in a row.") from error
        warnings.warn(f"{message}. Its completions are left unscored.", stacklevel=2)

    def _checked_scores(self, scores: Any, expected: int) -> list[float]:
        if not isinstance(scores, list) or len(scores) != expected:
            found = f"{len(scores)} scores" if isinstance(scores, list) else f"a {type(scores).__name__}"
            raise RewardError(
                f"The reward `{self.name}` returned {found} for {expected} completions. Return a list with one number"
                " or None for each."
            )
        return [self._checked(as_python(score), place) for place, score in enumerate(scores)]

    def _checked(self, score: object, place: int) -> float:
        if score is None:
            return math.nan
        number: Any = float(score) if isinstance(score, Decimal) else score
        if not isinstance(number, Real) or abs(number) > LARGEST_SCORE:  # type: ignore[operator]
            raise RewardError(
                f"The reward `{self.name}` returned {score!r:.80} for completion {place}. Return a finite number, or"
                " None to leave a completion unscored."
            )
        if math.isnan(number) and not self._has_reported_nan:
            self._has_reported_nan = True
            warnings.warn(
                f"The reward `{self.name}` returned NaN. That counts as not scored and adds 0 to the total, so it beats"
                " any negative score. Return a number there, or None if that is what you mean.",
                stacklevel=1,
            )
        return float(number)


def _faults(check: Callable[[Any], object], prompts: Any, column: str) -> Iterator[str]:
    check_text = lru_cache(REMEMBERED_CELLS)(check)
    for index, cell in enumerate(prompts.column(column)):
        try:
            (check_text if isinstance(cell, str) else check)(cell)
        except ValueError as error:
            yield f"{prompts.describe(index)} has {cell!r:.80} as its `{column}`. {error}"


def _unwrapped(fn: Callable[..., Any]) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
    """The function inside any `partial`s, and the arguments that they bind by position and by keyword."""
    if not isinstance(fn, partial):
        return fn, (), {}
    inner, positional, bound = _unwrapped(fn.func)
    return inner, positional + fn.args, bound | fn.keywords


def name_of(fn: Callable[..., Any]) -> str:
    fn = _unwrapped(fn)[0]
    return getattr(fn, "__name__", type(fn).__name__)


def _as_list(scores: Any) -> Any:
    """Anything else stays as it is: it has no order, or its members are no scores."""
    scores = as_python(scores)
    is_ordered = isinstance(scores, Iterable) and not isinstance(scores, str | bytes | Mapping | Set)
    is_ordered &= not hasattr(scores, "columns")  # Going through a DataFrame gives its titles.
    return list(scores) if is_ordered else scores


def as_python(value: Any) -> Any:
    return value.tolist() if isinstance(value, torch.Tensor | np.ndarray | np.generic) else value
