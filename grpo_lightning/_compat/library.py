"""Looks up a library's private names on use, so that a missing name raises an error about the library's version."""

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
    """Access to one library's private names. `name` is the library's name for pip."""

    name: str

    def get(self, owner: object, path: str) -> Any:
        try:
            return attrgetter(path)(owner)
        except AttributeError as error:
            raise self._lacks(path) from error

    def set(self, owner: object, **values: object) -> None:
        """Sets attributes that must already exist. If the library had dropped one, setting it would do nothing."""
        for name, value in values.items():
            self.get(owner, name)
            setattr(owner, name, value)

    def load(self, path: str) -> Any:
        try:
            return pkgutil.resolve_name(path)
        except (ImportError, AttributeError) as error:
            raise self._lacks(path) from error

    def overriding(self, **private_names: str) -> Callable[[ClassT], ClassT]:
        """A class decorator that overrides private methods. Each keyword is `our_method="_private_method"`.

        Our method gets the base class's private method as its first argument, `inherited`.
        """

        def install(cls: Any) -> Any:
            for own, private in private_names.items():
                self.get(cls, private)
                setattr(cls, private, _override(cls, own, private))
            return cls

        return install

    def _lacks(self, path: str) -> IncompatibleVersionError:
        return IncompatibleVersionError(
            f"grpo-lightning needs `{path}`, which the installed {self.name} {version(self.name)} does not have."
            f" Install a version of {self.name} that grpo-lightning supports. `pip check` shows the supported range."
        )


def _override(cls: Any, own: str, private: str) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(cls, own)(self, getattr(super(cls, self), private), *args, **kwargs)

    return method
