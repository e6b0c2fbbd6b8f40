"""What the readers of a row share."""

from collections.abc import Collection, Mapping

from grpo_lightning.data.csv_rows import column_name

# `dict` comes first because it is checked far more quickly, for each of what may be millions of rows.
MAPPINGS = (dict, Mapping)


class RowError(ValueError):
    """Its message continues a sentence that begins by saying where the row is."""


def find_column(name: str, columns: Collection[str]) -> str | None:
    """As it is written, or as a table's title is read."""
    if name in columns:
        return name
    return column_name(name) if column_name(name) in columns else None
