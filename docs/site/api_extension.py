"""Adjusts and checks what the API reference shows. mkdocstrings loads this file as an extension of Griffe."""

import re
from collections.abc import Iterator
from typing import Any

import griffe

logger = griffe.get_logger(__name__)
PAGE = re.compile(r"(?<![\w`/(\[])docs/[\w/-]+\.md")


class PublicNames(griffe.Extension):
    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        for public in {found.path: found for found in exported(pkg)}.values():
            function = public.members.get("__init__") if public.is_class else public
            parameters = list(function.parameters) if function else []
            for parameter in parameters:
                parameter.default = constant_value(parameter.default, pkg)
            for documented in (public, *public.members.values()):
                if not documented.is_alias and documented.docstring:
                    documented.docstring.value = PAGE.sub(r"[\g<0>](../../\g<0>)", documented.docstring.value)
            check_docstring(public, parameters)


def exported(module: griffe.Module) -> Iterator[Any]:
    """The classes and functions in the `__all__` of this module and of its public submodules."""
    for name in module.exports or ():
        member: Any = module.members[str(name)]
        yield member.final_target if member.is_alias else member
    for submodule in module.members.values():
        if isinstance(submodule, griffe.Module) and not submodule.name.startswith("_"):
            yield from exported(submodule)


def constant_value(default: Any, package: griffe.Module) -> Any:
    """Replaces a default such as `DEFAULT_TIMEOUT` with its value, because the reader does not have the source."""
    is_name = isinstance(default, griffe.ExprName | griffe.ExprAttribute)
    if not is_name or not default.canonical_path.startswith(f"{package.name}."):
        return default
    owner_path, _, name = default.canonical_path.rpartition(".")
    owner = package.modules_collection[owner_path]
    if owner.is_attribute and isinstance(owner.value, griffe.ExprCall) and not owner.value.arguments:
        owner = package.modules_collection[owner.value.canonical_path]  # `Limits().timeout` is the class's default.
    constant = owner.members.get(name)
    return constant_value(constant.value, package) if constant is not None and constant.is_attribute else default


def check_docstring(public: Any, parameters: list[griffe.Parameter]) -> None:
    """Griffe itself reports only one mismatch: an entry of `Args:` that is not in the signature."""
    if not public.docstring:
        logger.warning(f"{public.path} is public and has no docstring.")
        return
    for section in public.docstring.parse("google", warnings=False):
        if section.kind is griffe.DocstringSectionKind.parameters:
            described = {entry.name.lstrip("*") for entry in section.value} | {"self"}
            for name in (parameter.name for parameter in parameters if parameter.name not in described):
                logger.warning(f"{public.path}: `Args:` does not describe `{name}`.")
        elif section.kind is griffe.DocstringSectionKind.attributes:
            for name in (entry.name for entry in section.value if entry.name not in public.all_members):
                logger.warning(f"{public.path}: `Attributes:` describes `{name}`, which does not exist.")
