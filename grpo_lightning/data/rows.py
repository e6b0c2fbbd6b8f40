"""What the readers of a row share."""

import json
import zlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from grpo_lightning.data.csv_rows import column_name
from grpo_lightning.data.pictures import Picture

# `dict` comes first because it is checked far more quickly, for each of what may be millions of rows.
MAPPINGS = (dict, Mapping)


class RowError(ValueError):
    """Its message continues a sentence that begins by saying where the row is."""


def checksum(rows: Iterable[Mapping[str, Any]]) -> int:
    """It ignores the order of the columns, and the values that JSON has no form for, which may differ at each start."""
    encode, total = json.JSONEncoder(skipkeys=True, default=_stand_in).encode, 0
    for row in rows:
        cells = sorted((str(name), cell) for name, cell in row.items() if cell is not None)
        total = zlib.crc32(encode(cells).encode(), total)
    return total


def _stand_in(value: object) -> int | str:
    return value.checksum if isinstance(value, Picture) else type(value).__name__


def find_column(name: str, columns: Collection[str]) -> str | None:
    """As it is written, or as a table's title is read."""
    if name in columns:
        return name
    return column_name(name) if column_name(name) in columns else None
