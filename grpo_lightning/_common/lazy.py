"""Imports that wait until a name is first read: our packages' exports, and libraries that only some features need.

A fit from Python on a list of prompts reads none of those libraries. An annotation that names one must be in quotes.
The command line and `typing.get_type_hints` evaluate it as usual.
"""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING, Any

__all__ = [
    "chardet",
    "datasets",
    "jsonargparse",
    "jsonschema",
    "lightning_cli",
    "openpyxl",
    "pandas",
    "parquet",
    "pyarrow",
    "referencing",
]


def lazy_exports(package: str, exports: dict[str, list[str]]) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """The `__getattr__` and `__dir__` of a package that offers these submodules, and these names from each."""
    homes = {name: submodule for submodule, names in exports.items() for name in names}

    def get(name: str) -> Any:
        if name not in homes | exports:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        submodule = import_module(f"{package}.{homes.get(name, name)}")
        return getattr(submodule, name) if name in homes else submodule

    return get, lambda: sorted({*vars(sys.modules[package]), *homes})


class _LazyModule:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_"):  # Tools that inspect a module's globals ask for such names.
            raise AttributeError(attribute)
        return getattr(import_module(self._name), attribute)


if TYPE_CHECKING:
    import chardet
    import datasets
    import jsonargparse
    import jsonschema
    import lightning.pytorch.cli as lightning_cli
    import openpyxl
    import pandas
    import pyarrow
    import pyarrow.parquet as parquet
    import referencing
else:
    chardet = _LazyModule("chardet")
    datasets = _LazyModule("datasets")
    jsonargparse = _LazyModule("jsonargparse")
    jsonschema = _LazyModule("jsonschema")
    lightning_cli = _LazyModule("lightning.pytorch.cli")  # It imports jsonargparse.
    openpyxl = _LazyModule("openpyxl")
    pandas = _LazyModule("pandas")
    parquet = _LazyModule("pyarrow.parquet")
    pyarrow = _LazyModule("pyarrow")
    referencing = _LazyModule("referencing")


def is_datasets_instance(value: object, *classes: str) -> bool:
    """`isinstance` for the classes of `datasets` with these names. They have no instances until it is imported."""
    return bool(sys.modules.get("datasets")) and isinstance(value, tuple(getattr(datasets, name) for name in classes))


def is_data_frame(value: object) -> bool:
    return bool(sys.modules.get("pandas")) and isinstance(value, pandas.DataFrame)
