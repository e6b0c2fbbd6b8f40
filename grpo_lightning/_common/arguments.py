"""Checks on arguments, worded alike everywhere."""

import difflib
import inspect
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from numbers import Integral, Real
from typing import Any

from torch import Tensor


def nearest(name: object, choices: Iterable[object], similarity: float = 0.6) -> str | None:
    """The choice that `name` is most likely a misspelling of, or None if no choice is that similar."""
    spellings = {str(choice).lower(): str(choice) for choice in choices if choice != name}
    found = difflib.get_close_matches(str(name).lower(), spellings, n=1, cutoff=similarity)
    return spellings[found[0]] if found else None


def did_you_mean(name: object, choices: Iterable[object]) -> str:
    """A sentence to append to a message, with the choice that is nearest to `name`. It is empty if none is near."""
    return f" Did you mean `{choice}`?" if (choice := nearest(name, choices)) else ""


def require_integer(name: str, value: object, minimum: int, reason: str = "") -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"`{name}` must be an integer of at least {minimum}, not {value!r}. {reason}".strip())


def require_number(
    name: str, value: object, *, above: float = -math.inf, minimum: float = -math.inf, maximum: float = math.inf
) -> None:
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not (math.isfinite(number) and number > above and minimum <= number <= maximum):
        bounds = {"above": above, "at least": minimum, "at most": maximum}
        wanted = " and ".join(f"{words} {bound:g}" for words, bound in bounds.items() if math.isfinite(bound))
        raise ValueError(f"`{name}` must be a finite number{' that is ' + wanted if wanted else ''}, not {value!r}.")


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"`{name}` must be one of {listed}, not {value!r}.{did_you_mean(value, choices)}")


def require_instance(name: str, value: object, kind: type, advice: str = "") -> None:
    if not isinstance(value, kind):
        raise TypeError(f"`{name}` must be an instance of {kind.__name__}, not {value!r}. {advice}".strip())


def shape_of(value: object) -> list[int] | str:
    """A tensor's shape, and the name of any other value's type."""
    return list(value.shape) if isinstance(value, Tensor) else type(value).__name__


def accepted_by(function: Callable[..., Any], offered: Mapping[str, Any]) -> dict[str, Any]:
    """All that is `offered` for a function with **kwargs, and otherwise what it names."""
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in offered.items() if takes_all or name in parameters}
