"""Looks a library's private names up when they are used, so that a missing one is an error about versions."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from operator import attrgetter
from typing import Any, TypeVar

ClassT = TypeVar("ClassT", bound=type)


class IncompatibleVersionError(RuntimeError):
    """The installed version of a library lacks something that the supported versions have."""


@dataclass(frozen=True)
class Library:
    """`name` is the one that pip knows."""

    name: str

    def get(self, owner: object, path: str) -> Any:
        try:
            return attrgetter(path)(owner)
        except AttributeError as error:
            raise self._lacks(path) from error

    def set(self, owner: object, **values: object) -> None:
        """Setting a name that the library no longer reads would do nothing, so it must exist already."""
        for name, value in values.items():
            self.get(owner, name)
            setattr(owner, name, value)

    def load(self, path: str) -> Any:
        try:
            return pkgutil.resolve_name(path)
        except (ImportError, AttributeError) as error:
            raise self._lacks(path) from error

    def overriding(self, **private_names: str) -> Callable[[ClassT], ClassT]:
        """A class decorator. Each named method replaces a private one, which it gets as `inherited`."""

        def install(cls: Any) -> Any:
            for own, private in private_names.items():
                self.get(cls, private)
                setattr(cls, private, _override(cls, own, private))
            return cls

        return install

    def _lacks(self, path: str) -> IncompatibleVersionError:
        return IncompatibleVersionError(
            f"grpo-lightning needs `{path}`, which the installed {self.name} {version(self.name)} does not have."
            f" Install a version of {self.name} that it supports: `pip check` names them."
        )


def _override(cls: Any, own: str, private: str) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(cls, own)(self, getattr(super(cls, self), private), *args, **kwargs)

    return method
