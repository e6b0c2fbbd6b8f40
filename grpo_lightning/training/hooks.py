"""Lets a subclass override Lightning's hooks as in any other LightningModule, where `super()` would do nothing."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

HookT = TypeVar("HookT", bound=Callable[..., None])

# It may run twice, and it has to see the layers that an override adds after calling it.
RUNS_LAST = "configure_model"


def always_runs(hook: HookT) -> HookT:
    """Marks a hook that runs after any override that has not called it."""

    @wraps(hook)
    def noting(self: Any, *args: Any, **kwargs: Any) -> None:
        vars(self).setdefault("_hooks_called", set()).add(hook.__name__)
        hook(self, *args, **kwargs)

    vars(noting)["always_runs"] = True
    return cast(HookT, noting)


def complete_overrides(subclass: type, base: type) -> None:
    """Make each override of such a hook end by calling it, if it has not."""
    for name, hook in vars(base).items():
        owner = next(kind for kind in subclass.__mro__ if name in vars(kind))
        # An override in an earlier subclass of `base` is complete already.
        if getattr(hook, "always_runs", False) and (owner is subclass or not issubclass(owner, base)):
            setattr(subclass, name, _completed(vars(subclass).get(name) or _inherited(subclass, name), hook))


def _inherited(subclass: Any, name: str) -> Callable[..., Any]:
    """Looked up at each call, because a later subclass may put other classes in between."""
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
