"""A checked table of prompts."""

import copy
from array import array
from collections.abc import Iterator
from itertools import compress
from typing import Any, Self

import numpy as np

from grpo_lightning.data.prompt_format import PromptFormat
from grpo_lightning.data.row_views import each_row
from grpo_lightning.data.rows import MAPPINGS, RowError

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
        sizes, shape_numbers = array("q"), array("q")

        columns: dict[str, Any] = {}
        shapes: dict[tuple[str, ...], int] = {}
        for index, item in enumerate(each_row(rows)):
            try:
                row = form.apply(item)
            except RowError as error:
                raise ValueError(f"{self.describe(index)} {error}") from None
            columns |= row
            roles, size = _roles_and_size(row["prompt"])
            sizes.append(size)
            shape_numbers.append(shapes.setdefault(roles, len(shapes)))
            if len(shapes) > 1 and () in shapes:
                raise ValueError(
                    f"{self.describe(index)} mixes chat and plain prompts. Give `chat=True` for all chats."
                )
        self.sizes, self.shapes = np.asarray(sizes), np.asarray(shape_numbers)
        self.columns, self.are_chats = list(columns), () not in shapes

    def __len__(self) -> int:
        return len(self._kept)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return dict.fromkeys(self.columns) | self._form.apply(self._rows[int(self._kept[index])])

    def __iter__(self) -> Iterator[dict[str, Any]]:
        blank = dict.fromkeys(self.columns)
        return (blank | self._form.apply(item) for item in self._kept_items())

    def column(self, name: str) -> Iterator[Any]:
        """Many times faster than reading whole rows."""
        is_made = name in ("prompt", "answer")  # Such an answer is cut from the end of a chat.
        for item in self._kept_items():
            cell = item.get(name) if isinstance(item, MAPPINGS) and name != "prompt" else None
            yield self._form.apply(item).get(name) if cell is None and is_made else cell

    def _kept_items(self) -> Iterator[Any]:
        is_kept = np.zeros(len(self._rows), dtype=bool)
        is_kept[self._kept] = True
        return compress(each_row(self._rows), is_kept.tolist())

    def select(self, is_kept: np.ndarray) -> Self:
        part = copy.copy(self)
        part._kept, part.sizes, part.shapes = self._kept[is_kept], self.sizes[is_kept], self.shapes[is_kept]
        return part

    def describe(self, index: int) -> str:
        """Where the user finds this row."""
        if hasattr(self._rows, "place"):
            return f"{self._rows.place(int(self._kept[index]))},"
        return f"{self.name}, row {self._first_number + self._kept[index]} (counting from 0),"


def _roles_and_size(prompt: Any) -> tuple[tuple[str, ...], int]:
    if isinstance(prompt, str):
        return (), _size(prompt)
    roles: tuple[str, ...] = ()
    size = 0
    for message in prompt:
        roles += (message["role"],)
        size += _size(message.get("content")) if len(message) == 2 else UNKNOWN_SIZE
    return roles, size if size < UNKNOWN_SIZE else UNKNOWN_SIZE


def _size(text: Any) -> int:
    try:
        return len(text.encode()) if text.strip() else UNKNOWN_SIZE
    except (AttributeError, UnicodeEncodeError):
        return UNKNOWN_SIZE
