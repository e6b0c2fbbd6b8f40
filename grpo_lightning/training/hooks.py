"""Lets a subclass override Lightning's hooks without calling `super()`, as it can in any other LightningModule."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

HookT = TypeVar("HookT", bound=Callable[..., None])

# This hook runs after an override even if the override called it: it must see the layers that were added after that
# call. Running it twice is safe.
RUNS_LAST = "configure_model"


def always_runs(hook: HookT) -> HookT:
    """Mark a hook that must always run. If an override does not call it, it runs after the override."""

    @wraps(hook)
    def noting(self: Any, *args: Any, **kwargs: Any) -> None:
        vars(self).setdefault("_hooks_called", set()).add(hook.__name__)
        hook(self, *args, **kwargs)

    vars(noting)["always_runs"] = True
    return cast(HookT, noting)


def complete_overrides(subclass: type, base: type) -> None:
    """Wrap each override of an `always_runs` hook, so that the base hook runs afterwards if it was not called."""
    for name, hook in vars(base).items():
        owner = next(kind for kind in subclass.__mro__ if name in vars(kind))
        # An override that is inherited from another subclass of `base` is already wrapped.
        if getattr(hook, "always_runs", False) and (owner is subclass or not issubclass(owner, base)):
            setattr(subclass, name, _completed(vars(subclass).get(name) or _inherited(subclass, name), hook))


def _inherited(subclass: Any, name: str) -> Callable[..., Any]:
    """The inherited method. It is looked up at each call, because a later subclass can change the MRO."""
    return lambda self, *args, **kwargs: getattr(super(subclass, self), name)(*args, **kwargs)


def _completed(override: Callable[..., Any], hook: Callable[..., None]) -> Callable[..., Any]:
    @wraps(override)
    def both(self: Any, *args: Any, **kwargs: Any) -> Any:
        (called := vars(self).setdefault("_hooks_called", set())).discard(hook.__name__)
        result = override(self, *args, **kwargs)
        if hook.__name__ not in called or hook.__name__ == RUNS_LAST:
            hook(self, *args, **kwargs)
        return result

    return both
