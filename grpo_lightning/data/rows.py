"""Helpers for the modules that read rows."""

import json
import zlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from grpo_lightning.data.csv_rows import column_name
from grpo_lightning.data.pictures import Picture

# `dict` comes first because `isinstance` checks it much faster, and the check may run for millions of rows.
MAPPINGS = (dict, Mapping)
MOST_CHARACTERS_LISTED = 120


class RowError(ValueError):
    """An error in one row. The caller puts the row's location, such as "a.csv, line 7,", before the message."""


def checksum(rows: Iterable[Mapping[str, Any]]) -> int:
    """Ignores the order of the columns. A non-JSON value counts only by its type, as its repr may differ per run."""
    encode, total = json.JSONEncoder(skipkeys=True, default=_stand_in).encode, 0
    for row in rows:
        cells = sorted((str(name), cell) for name, cell in row.items() if cell is not None)
        total = zlib.crc32(encode(cells).encode(), total)
    return total


def _stand_in(value: object) -> int | str:
    return value.checksum if isinstance(value, Picture) else type(value).__name__


def listed(names: Collection[object]) -> str:
    """Names for a message, such as "`a`, `b` and 38 more". A long list is cut, so that the message stays short."""
    shown: list[str] = []
    for name in names:
        if len(", ".join(shown)) > MOST_CHARACTERS_LISTED:
            return f"{', '.join(shown)} and {len(names) - len(shown):,} more"
        shown.append(f"`{name!s:.60}`")
    return ", ".join(shown) or "none"


def find_column(name: str, columns: Collection[str]) -> str | None:
    """The column called `name`, or else the column called `column_name(name)`, or else None."""
    if name in columns:
        return name
    return column_name(name) if column_name(name) in columns else None
