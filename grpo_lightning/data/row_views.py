"""Lazy views that join, convert or annotate rows without copying them."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

from grpo_lightning._common.images import IMAGE_COLUMNS
from grpo_lightning._common.lazy import is_datasets_instance
from grpo_lightning.data.image_features import ROWS_AT_ONCE, image_columns
from grpo_lightning.data.table_rows import Fits, column_name


class Joined:
    """The rows of several sources, one source after another. Each of `parts` is a source's name and its rows."""

    def __init__(self, parts: list[tuple[str, Any]]) -> None:
        self._parts = parts
        self._starts = [0, *accumulate(len(rows) for _, rows in parts)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Any:
        _, rows, index = self._locate(index)
        return rows[index]

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(each_row(rows) for _, rows in self._parts)

    def place(self, index: int) -> str:
        name, rows, index = self._locate(index)
        return rows.place(index) if hasattr(rows, "place") else f"{name}, row {index} (counting from 0)"

    def folder(self, index: int) -> Path | None:
        _, rows, index = self._locate(index)
        return folder_of(rows, index)

    @property
    def sizes(self) -> list[int]:
        return [size for _, rows in self._parts for size in part_sizes(rows)]

    def _locate(self, index: int) -> tuple[str, Any, int]:
        part = bisect_right(self._starts, index) - 1
        return *self._parts[part], int(index) - self._starts[part]


class Mapped:
    """Applies `change` to each row as it is read. It has a `place` method if `rows` has one."""

    def __init__(self, rows: Any, change: Callable[[Any], Any]) -> None:
        self._rows, self._change = rows, change
        if hasattr(rows, "place"):
            self.place = rows.place

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Any:
        return self._change(self._rows[index])

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))


class InFolder:
    """Rows whose image paths are relative to `folder`."""

    def __init__(self, rows: Any, folder: Path) -> None:
        self._rows, self._folder = rows, folder
        if hasattr(rows, "place"):
            self.place = rows.place

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Any:
        return self._rows[index]

    def __iter__(self) -> Iterator[Any]:
        return each_row(self._rows)

    def folder(self, index: int) -> Path:
        return self._folder


def folder_of(rows: Any, index: int) -> Path | None:
    return rows.folder(index) if isinstance(rows, InFolder | Joined) else None


def each_row(rows: Any) -> Iterator[Any]:
    if not is_datasets_instance(rows, "Dataset"):
        return iter(rows)
    # Reading in batches is many times faster than reading single rows.
    batches = rows.iter(batch_size=ROWS_AT_ONCE if _may_hold_images(rows) else 1000)
    return (dict(zip(batch, cells, strict=True)) for batch in batches for cells in zip(*batch.values(), strict=True))


def _may_hold_images(rows: Any) -> bool:
    """Whether the rows may hold image data. A column of paths counts only if a transform could open the files."""
    named = [rows.features[name] for name in IMAGE_COLUMNS if name in rows.features]
    is_text = rows.format["type"] != "custom" and all("string" in getattr(one, "dtype", "") for one in named)
    return bool(image_columns(rows) or (named and not is_text))


def with_column_names(rows: Any, name: str, fits: Fits) -> Any:
    """Renames all columns with `column_name`, but only if the prompt column cannot be found without renaming."""
    first = rows[0] if len(rows) else None
    if not isinstance(first, dict) or fits(list(first)) or not fits([column_name(str(key)) for key in first]):
        return rows

    def renamed(row: Any) -> Any:
        if not isinstance(row, dict):
            return row
        names = [column_name(str(key)) for key in row]
        if len(set(names)) < len(names):
            raise ValueError(f"{name} has two columns called `{max(names, key=names.count)}`. Rename one.")
        return dict(zip(names, row.values(), strict=True))

    if is_datasets_instance(rows, "Dataset") and rows.format["type"] is None:
        return rows.rename_columns(dict(zip(first, renamed(first), strict=True)))
    return Mapped(rows, renamed)


def part_sizes(rows: Any) -> list[int]:
    """The number of rows from each source."""
    return rows.sizes if isinstance(rows, Joined) else [len(rows)]
