"""Converts the rows of pandas DataFrames and torch data sets to plain Python values."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from grpo_lightning._common.lazy import pandas


class FrameRows:
    """A copy of a DataFrame's rows, in their order. An index that has a name is a column too."""

    def __init__(self, frame: Any, name: str) -> None:
        if frame.columns.nlevels > 1:
            raise ValueError(f"{name} has several levels of column titles. Give each column one title.")
        self._titles = list(map(str, frame.columns))
        if repeated := next((title for title in self._titles if self._titles.count(title) > 1), None):
            raise ValueError(f"{name} has two columns called `{repeated}`. Rename one.")
        columns = [column for _, column in frame.items()]
        for level, title in enumerate(frame.index.names):
            if title is not None and str(title) not in self._titles:
                self._titles.append(str(title))
                columns.append(frame.index.get_level_values(level))
        self._columns, self._length = list(map(_cells, columns)), len(frame) if columns else 0

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {title: cells[index] for title, cells in zip(self._titles, self._columns, strict=True)}

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self.__getitem__, range(len(self)))


def plain(value: Any) -> Any:
    """Converts arrays and tensors to lists, and NaN to None, at any depth."""
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: plain(one) for key, one in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if isinstance(value, str | int):
        return value
    if isinstance(value, pandas.Timestamp):
        return value.to_pydatetime(warn=False)
    return None if pandas.isna(value) is True else value


def _cells(column: Any) -> list[Any]:
    return [cell if type(cell) in (str, int) else plain(cell) for cell in column.tolist()]
