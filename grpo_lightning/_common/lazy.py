"""Delays imports until first use, both for our packages' exports and for libraries that only some features need.

Training from Python on a list of prompts imports none of these libraries. A type annotation that names such a library
must be in quotes, or it would import the library. The command line and `typing.get_type_hints` still understand it.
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
    """Returns a package's `__getattr__` and `__dir__`. `exports` maps each submodule to the names that it provides."""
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
    """`isinstance` for the named classes of the `datasets` library, without importing that library."""
    return bool(sys.modules.get("datasets")) and isinstance(value, tuple(getattr(datasets, name) for name in classes))


def is_data_frame(value: object) -> bool:
    return bool(sys.modules.get("pandas")) and isinstance(value, pandas.DataFrame)
