"""A checked table of prompts."""

import copy
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from grpo_lightning._common.lazy import is_datasets_instance
from grpo_lightning.data.prompt_format import PromptFormat, RowError
from grpo_lightning.data.spool import Spool

UNKNOWN_SIZE = 2**40


class Prompts:
    """Rows that each have a `prompt`, and the same other columns.

    Attributes:
        columns: Every column that any row has.
        sizes: The bytes of each prompt's text, or `UNKNOWN_SIZE` if it has more than text, or none.
        shapes: For each prompt, a number that it shares with those whose messages have the same roles.
    """

    def __init__(self, rows: Any, name: str, form: PromptFormat = PromptFormat(), first_number: int = 0) -> None:
        self.name, self._rows, self._form, self._first_number = name, rows, form, first_number
        if not len(rows):
            raise ValueError(f"{name} has no prompts. Give it at least one.")
        self._kept = np.arange(len(rows))
        self.sizes, self.shapes = np.zeros_like(self._kept), np.zeros_like(self._kept)

        columns: dict[str, Any] = {}
        shapes: dict[tuple[str, ...], int] = {}
        for index, item in enumerate(_each(rows)):
            try:
                row = form.apply(item)
            except RowError as error:
                raise ValueError(f"{self.describe(index)} {error}") from None
            columns |= row
            roles, self.sizes[index] = _roles_and_size(row["prompt"])
            self.shapes[index] = shapes.setdefault(roles, len(shapes))
            if len(shapes) > 1 and () in shapes:
                raise ValueError(
                    f"{self.describe(index)} mixes chat and plain prompts. Give `chat=True` for all chats."
                )
        self.columns = list(columns)

    def __len__(self) -> int:
        return len(self._kept)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return dict.fromkeys(self.columns) | self._form.apply(self._rows[int(self._kept[index])])

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self.__getitem__, range(len(self)))

    def select(self, is_kept: np.ndarray) -> Self:
        part = copy.copy(self)
        part._kept, part.sizes, part.shapes = self._kept[is_kept], self.sizes[is_kept], self.shapes[is_kept]
        return part

    def describe(self, index: int) -> str:
        """Where the user finds this row."""
        if isinstance(self._rows, Spool):
            return f"{self.name}, line {self._rows.lines[self._kept[index]]},"
        return f"{self.name}, row {self._first_number + self._kept[index]} (counting from 0),"


def _each(rows: Any) -> Iterator[Any]:
    if not is_datasets_instance(rows, "Dataset"):
        return iter(rows)
    # Many times faster than a row at a time.
    batches = rows.iter(batch_size=1000)
    return (dict(zip(batch, cells, strict=True)) for batch in batches for cells in zip(*batch.values(), strict=True))


def _roles_and_size(prompt: Any) -> tuple[tuple[str, ...], int]:
    if isinstance(prompt, str):
        return (), _size(prompt)
    roles, size = [], 0
    for message in prompt:
        roles.append(message["role"])
        size += _size(message.get("content")) if len(message) == 2 else UNKNOWN_SIZE
    return tuple(roles), min(size, UNKNOWN_SIZE)


def _size(text: Any) -> int:
    try:
        return len(text.encode()) if text.strip() else UNKNOWN_SIZE
    except (AttributeError, UnicodeEncodeError):
        return UNKNOWN_SIZE
