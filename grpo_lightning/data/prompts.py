"""A checked table of prompts."""

import copy
import zlib
from array import array
from collections.abc import Iterator
from itertools import compress
from pathlib import Path
from typing import Any, Self

import numpy as np

from grpo_lightning._common.images import IMAGE_COLUMNS
from grpo_lightning.data.image_cells import is_blank
from grpo_lightning.data.pictures import Origin, pictures_of
from grpo_lightning.data.prompt_format import PromptFormat
from grpo_lightning.data.row_views import each_row, folder_of
from grpo_lightning.data.rows import MAPPINGS, RowError

UNKNOWN_SIZE = 2**40
MOST_CELLS_REMEMBERED = 10_000


class Prompts:
    """Validated rows. Every row has a `prompt`, and all rows have the same columns.

    Attributes:
        columns: Every column that any row has.
        sizes: Each prompt's size in bytes, or `UNKNOWN_SIZE` if the prompt is blank or holds more than plain text.
        shapes: An id for each prompt's sequence of roles. Prompts with the same roles have the same id.
        images_checksum: A checksum of all the images, or None if no row has an image.
    """

    def __init__(self, rows: Any, name: str, form: PromptFormat = PromptFormat(), first_number: int = 0) -> None:
        self.name, self._rows, self._form, self._first_number = name, rows, form, first_number
        if not len(rows):
            raise ValueError(f"{name} has no prompts. Add at least one row.")
        self._kept = np.arange(len(rows))
        sizes, shape_numbers = array("q"), array("q")
        self._folder = Path.cwd()
        self.images_checksum: int | None = None
        self._image_columns: set[str] = set()
        ordinary: dict[str, int] = {}  # For `image` and `images`, the first row whose value is not an image.
        imageless: set[tuple[str | None, ...]] = set()  # Cells known to name no image. Looking for a file is slow.

        columns: dict[str, Any] = {}
        shapes: dict[tuple[str, ...], int] = {}
        for index, item in enumerate(each_row(rows)):
            try:
                row = form.apply(item)
                roles, size = _roles_and_size(row["prompt"])
                if size == UNKNOWN_SIZE or (("image" in row or "images" in row) and _texts(row) not in imageless):
                    texts, row = _texts(row), self._with_checked_images(row, index, ordinary)
                    if texts and len(imageless) < MOST_CELLS_REMEMBERED and not pictures_of(row):
                        imageless.add(texts)
                    roles, size = _roles_and_size(row["prompt"])
            except RowError as error:
                raise ValueError(f"{self.describe(index)} {error}") from None
            columns |= row
            sizes.append(size)
            shape_numbers.append(shapes.setdefault(roles, len(shapes)))
            if len(shapes) > 1 and () in shapes:
                own, earlier = ("a chat", "plain text") if roles else ("plain text", "chats")
                raise ValueError(
                    f"{self.describe(index)} mixes chat and plain prompts: this prompt is {own}, and the earlier"
                    f" prompts are {earlier}. Give `chat=True` to turn the plain prompts into chats."
                )
        self.sizes, self.shapes = np.asarray(sizes), np.asarray(shape_numbers)
        self.columns, self.are_chats = list(columns), () not in shapes
        for name in self._image_columns.intersection(ordinary):
            raise ValueError(
                f"{self.describe(ordinary[name])} has {rows[ordinary[name]][name]!r:.80} in `{name}`, where other rows"
                " have images. Give an image that exists, or leave the cell empty."
            )

    @property
    def has_images(self) -> bool:
        return self.images_checksum is not None

    def __len__(self) -> int:
        return len(self._kept)

    def __getitem__(self, index: int) -> dict[str, Any]:
        """The row at `index`. Its images are `Picture`s, which are not decoded yet."""
        number = int(self._kept[index])
        return dict.fromkeys(self.columns) | self._row(self._rows[number], number)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        blank = dict.fromkeys(self.columns)
        return (blank | row for row in map(self._row, self._kept_items(), map(int, self._kept)))

    def column(self, name: str) -> Iterator[Any]:
        """One column's values. This is many times faster than reading whole rows."""
        is_made = name in ("prompt", "answer")  # `answer` may come from the last message of a chat.
        for item in self._kept_items():
            cell = item.get(name) if isinstance(item, MAPPINGS) and name != "prompt" else None
            yield self._form.apply(item).get(name) if cell is None and is_made else cell

    def _row(self, item: Any, number: int) -> dict[str, Any]:
        row = self._form.apply(item)
        if not self.has_images:
            return row
        row = self._form.place_images(row, self._origin(number), self._image_columns)
        # Rewards get None for an empty image cell, and not the "" or NaN that a table holds.
        return row | {name: None for name in self._image_columns if isinstance(row.get(name), str | float | dict)}

    def _with_checked_images(self, row: dict[str, Any], number: int, ordinary: dict[str, int]) -> dict[str, Any]:
        row = self._form.place_images(row, self._origin(number))
        for name in IMAGE_COLUMNS:
            if pictures_of({name: row.get(name)}):
                self._image_columns.add(name)
            elif name not in ordinary and not is_blank(row.get(name)):
                ordinary[name] = number
        for picture in pictures_of(row):
            picture.check()
            self.images_checksum = zlib.crc32(f"{number} {picture.checksum}".encode(), self.images_checksum or 0)
        return row

    def _origin(self, number: int) -> Origin:
        return Origin(self._place(number), folder_of(self._rows, number) or self._folder, self._form.fetch_image_urls)

    def _kept_items(self) -> Iterator[Any]:
        is_kept = np.zeros(len(self._rows), dtype=bool)
        is_kept[self._kept] = True
        return compress(each_row(self._rows), is_kept.tolist())

    def select(self, is_kept: np.ndarray) -> Self:
        part = copy.copy(self)
        part._kept, part.sizes, part.shapes = self._kept[is_kept], self.sizes[is_kept], self.shapes[is_kept]
        return part

    def describe(self, index: int) -> str:
        """The row's location as the start of a message, such as "a.csv, line 7,"."""
        return self._place(int(self._kept[index]))

    def _place(self, number: int) -> str:
        if hasattr(self._rows, "place"):
            return f"{self._rows.place(number)},"
        return f"{self.name}, row {self._first_number + number} (counting from 0),"


def _texts(row: dict[str, Any]) -> tuple[str | None, ...] | None:
    """The `image` and `images` cells as a cache key, or None unless both are text or missing."""
    cells = row.get("image"), row.get("images")
    return cells if isinstance(cells[0], str | None) and isinstance(cells[1], str | None) else None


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
