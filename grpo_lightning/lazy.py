"""Libraries that only some features need, each imported when one of its names is first read.

A fit from Python on a list of prompts reads none. An annotation that names one must be in quotes. The command line
and `typing.get_type_hints` evaluate it as usual.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

__all__ = ["datasets", "is_datasets_instance", "jsonargparse", "jsonschema", "lightning_cli", "referencing"]


class _LazyModule:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_"):  # Tools that inspect a module's globals ask for such names.
            raise AttributeError(attribute)
        return getattr(import_module(self._name), attribute)


if TYPE_CHECKING:
    import datasets
    import jsonargparse
    import jsonschema
    import lightning.pytorch.cli as lightning_cli
    import referencing
else:
    datasets = _LazyModule("datasets")
    jsonargparse = _LazyModule("jsonargparse")
    jsonschema = _LazyModule("jsonschema")
    lightning_cli = _LazyModule("lightning.pytorch.cli")  # It imports jsonargparse.
    referencing = _LazyModule("referencing")


def is_datasets_instance(value: object, *classes: str) -> bool:
    """`isinstance` for the classes of `datasets` with these names. They have no instances until it is imported."""
    return bool(sys.modules.get("datasets")) and isinstance(value, tuple(getattr(datasets, name) for name in classes))
