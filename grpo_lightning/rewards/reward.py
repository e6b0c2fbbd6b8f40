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
from grpo_lightning._common.arguments import accepted_by, did_you_mean, require_choice, require_number
from grpo_lightning._common.interrupts import Interrupted, interruptible, stop
from grpo_lightning.rewards import mistakes
from grpo_lightning.rewards.background import run_in_background
from grpo_lightning.rewards.notes import Notes

LARGEST_SCORE = torch.finfo(torch.float32).max
# Well below the 30 minutes after which the other ranks stop waiting for this rank.
DEFAULT_TIMEOUT = 600.0
FAILURES_BEFORE_STOPPING = 5
REMEMBERED_CELLS = 10_000
MOST_ROWS_NAMED = 20

OnFailure = Literal["stop", "skip"]
Scored = tuple[list[float], Notes]


class RewardError(RuntimeError):
    """A reward function failed, or returned something that is not one score per completion."""


class Reward:
    """Wraps a reward function to give it a name, a weight, fixed arguments or a timeout.

    A function that needs none of these can go into `rewards` as it is.

    ```python
    Reward(math_answer, columns={"answer": "solution"})
    Reward(length_penalty, weight=0.1, kwargs={"free_tokens": 200, "max_tokens": 256})
    ```

    Args:
        fn: The reward function, sync or async. It is called with the keyword arguments that it names, out of
            `prompts`, `completions`, `completion_ids` and the data's other columns. Each argument is a list with one
            entry per completion. It returns one number per completion, or None for a completion that it does not score.
        name: The reward's name in the metrics. The default is the function's name.
        weight: The factor by which the scores are multiplied in the total reward.
        kwargs: Fixed keyword arguments that are passed on every call.
        timeout: Seconds after which a call is interrupted and counts as failed. By default, an async function has
            600 seconds. A sync function has no limit by default, and gets a warning after 600 seconds.
        on_failure: What happens when a call raises an error or times out. "stop" stops the run. "skip" warns and
            leaves the call's completions unscored, but five failed calls in a row still stop the run.
        columns: Maps an argument of `fn` to a column with another name, as in `{"answer": "solution"}`.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        name: str | None = None,
        weight: float = 1.0,
        kwargs: dict | None = None,  # Annotated as dict[str, Any], the command line would turn "007" into 7.
        timeout: float | None = None,
        on_failure: OnFailure = "stop",
        columns: dict[str, str] | None = None,
    ) -> None:
        if isinstance(fn, str | torch.nn.Module):
            raise TypeError(f"A reward must be a function, not {fn!r:.60}. For a classifier, use `RewardModel(model)`.")
        if isinstance(fn, type):
            raise TypeError(
                f"A reward must be a function or a callable object, not the class {fn.__name__}. Create an instance:"
                f" `{fn.__name__}(...)` in Python, or `class_path` with `init_args` in YAML."
            )
        if not callable(fn):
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
        """Raise a ValueError if the function cannot be called on this data.

        Args:
            available: The names of all inputs that a reward can ask for.
            columns: The data's columns.
        """
        function, positional, bound = _unwrapped(self.fn)
        if unknown := sorted(bound.keys() - accepted_by(function, bound)):  # Such a `partial` has no signature.
            options = [name for name in inspect.signature(function).parameters if name not in available]
            fault = mistakes.unknown_keyword(unknown[0], options)
            raise ValueError(f"The reward `{self.name}` cannot be called: {fault}")
        self._check_columns(columns)
        given = accepted_by(self.fn, dict.fromkeys([*available, *self.columns]))
        if clashes := sorted(self.kwargs.keys() & {*available, *self.columns} | bound.keys() & given.keys()):
            raise ValueError(
                f"The reward `{self.name}` has fixed values for {clashes}, which the data supplies too. Remove the"
                " fixed value, or rename the argument or the column."
            )
        fault = self._wrong_name(given, available, columns)
        try:
            inspect.signature(function).bind(*positional, **bound | given | self.kwargs)
        except TypeError as error:
            fault = fault or f"{error}. Its arguments are passed by keyword, out of {mistakes.listed(available)}."
            raise ValueError(f"The reward `{self.name}` cannot be called: {fault}") from None
        if fault:  # The function's `**kwargs` would swallow the misspelt key. It may also be read from there.
            warnings.warn(f"The reward `{self.name}` may ignore an option: {fault}", stacklevel=1)

    def _check_columns(self, columns: Collection[str]) -> None:
        for argument, column in self.columns.items():
            start = f"The reward `{self.name}` is set to read its argument `{argument}` from the column `{column}`, but"
            if not accepted_by(self.fn, {argument: None}):
                raise ValueError(
                    f"{start} the function has no such argument.{did_you_mean(argument, self._named_parameters())}"
                    ' Write `columns` as `{"argument": "column"}`.'
                )
            if column not in columns:
                raise ValueError(
                    f"{start} the data has no such column.{did_you_mean(column, columns)} In `columns`, name"
                    f" one of {mistakes.listed(columns)}."
                )

    def _wrong_name(self, given: Collection[str], available: Collection[str], columns: Collection[str]) -> str:
        """Describe the first misspelt key of `kwargs`, or else the first required argument that gets no value."""
        parameters = self._named_parameters()
        options = [name for name in parameters if name not in given]
        unset = [name for name in options if name not in self.kwargs]
        for key in self.kwargs:
            if key not in parameters and (did_you_mean(key, unset) or not accepted_by(self.fn, {key: None})):
                return mistakes.unknown_keyword(key, options)
        for name in unset:
            if parameters[name].default is inspect.Parameter.empty:
                return mistakes.missing_argument(name, list(parameters), available, columns)
        return ""

    def _named_parameters(self) -> dict[str, inspect.Parameter]:
        """The function's parameters that can be passed by keyword, without `**kwargs`."""
        parameters = inspect.signature(self.fn).parameters.values()
        return {each.name: each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)}

    def check_cells(self, prompts: Any) -> None:
        """Raise a ValueError if the data has a cell that the function cannot use, such as an unreadable answer.

        Args:
            prompts: The data, as a `Prompts` table.
        """
        for argument, check in self.cell_checks().items():
            if (column := self.columns.get(argument, argument)) not in prompts.columns:
                continue
            if faults := list(islice(_faults(check, prompts, column), MOST_ROWS_NAMED)):
                rows = mistakes.unusable_rows(faults, is_complete=len(faults) < MOST_ROWS_NAMED)
                raise ValueError(f"The reward `{self.name}` cannot use some rows of the data.\n{rows}")

    def cell_checks(self) -> Mapping[str, Callable[[Any], object]]:
        """Map each argument that reads a column to a function that raises a ValueError for an unusable cell."""
        return getattr(_unwrapped(self.fn)[0], "column_checks", {})

    def inputs_from(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
        """Read the arguments that `columns` maps from the data.

        Args:
            rows: The row of each completion.
        """
        return {argument: [row.get(column) for row in rows] for argument, column in self.columns.items()}

    def start(self, inputs: Mapping[str, list[Any]], trainer_state: object) -> Callable[[], Scored]:
        """Begin to score a batch. An async function starts at once, and a sync function when the result is asked for.

        Args:
            inputs: Everything that the function can ask for, each as a list with one entry per completion.
            trainer_state: The value of the function's `trainer_state` argument.

        Returns:
            A function that waits for the result. It returns the scores, with NaN for an unscored completion, and the
            values that the reward logged.
        """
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
                if stop.number and self.on_failure == "skip":  # The stop signal may have caused the failure.
                    raise Interrupted(is_timeout=False) from error
                self._fail(error, {**inputs, **self.kwargs})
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
                if inspect.isawaitable(scores):  # A sync wrapper around an async function returns a coroutine.
                    scores = self._in_background(scores)()
                return _as_list(scores)
        except Interrupted as interruption:
            if not interruption.is_timeout:
                warnings.warn(f"The reward `{self.name}` was interrupted, because the run is stopping.", stacklevel=1)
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

    def _fail(self, error: Exception, inputs: Mapping[str, Any]) -> None:
        self._failures_in_a_row += 1
        message = secrets.scrubbed(f"The reward `{self.name}` raised {type(error).__name__}: {error}")
        if advice := mistakes.likely_cause(error, inputs, inspect.signature(self.fn).parameters):
            message = f"{message.removesuffix('.')}. {advice}"
        if self.on_failure == "stop":
            raise RewardError(message) from error
        message += "" if message.endswith((".", "?")) else "."
        if self._failures_in_a_row == FAILURES_BEFORE_STOPPING:
            self._failures_in_a_row = 0
            raise RewardError(f"{message} It has failed {FAILURES_BEFORE_STOPPING} times in a row.") from error
        warnings.warn(f"{message} The completions of this call are left unscored.", stacklevel=2)

    def _checked_scores(self, scores: Any, expected: int) -> list[float]:
        if not isinstance(scores, list) or len(scores) != expected:
            raise RewardError(f"The reward `{self.name}` returned {mistakes.wrong_result(scores, expected)}")
        return [self._checked(as_python(score), place) for place, score in enumerate(scores)]

    def _checked(self, score: object, place: int) -> float:
        if score is None:
            return math.nan
        number: Any = float(score) if isinstance(score, Decimal) else score
        if not isinstance(number, Real) or abs(number) > LARGEST_SCORE:  # type: ignore[operator]
            note = " A string is not a score: convert it with `float(...)`." if isinstance(score, str) else ""
            raise RewardError(
                f"The reward `{self.name}` returned {score!r:.80} for completion {place}. Return a finite number, or"
                f" None to leave a completion unscored.{note}"
            )
        if math.isnan(number) and not self._has_reported_nan:
            self._has_reported_nan = True
            warnings.warn(
                f"The reward `{self.name}` returned NaN. NaN counts as unscored and adds 0 to the total reward, so it"
                " ranks above any negative score. Return a number instead, or None to leave the completion unscored.",
                stacklevel=1,
            )
        return float(number)


def _faults(check: Callable[[Any], object], prompts: Any, column: str) -> Iterator[tuple[str, str]]:
    """The place of each row whose cell fails the `check`, and what is wrong with the cell."""
    check_text = lru_cache(REMEMBERED_CELLS)(check)
    for index, cell in enumerate(prompts.column(column)):
        try:
            (check_text if isinstance(cell, str) else check)(cell)
        except ValueError as error:
            yield prompts.describe(index), f"has {cell!r:.80} as its `{column}`. {error}"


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
    """Convert an ordered collection to a list. Any other value is returned unchanged, and is refused later."""
    scores = as_python(scores)
    is_ordered = isinstance(scores, Iterable) and not isinstance(scores, str | bytes | Mapping | Set)
    is_ordered &= not hasattr(scores, "columns")  # Iterating over a DataFrame gives its column names.
    return list(scores) if is_ordered else scores


def as_python(value: Any) -> Any:
    return value.tolist() if isinstance(value, torch.Tensor | np.ndarray | np.generic) else value
