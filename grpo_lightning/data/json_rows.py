"""Reads JSON Lines or a JSON array a row at a time, so that an error names its line and no value changes type."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from grpo_lightning.data.text_files import LARGEST_ROW, too_large

# Files that were joined keep a byte-order mark at each seam.
SPACE = re.compile(r"[\s\ufeff]*")


def read_json(file: IO[str], path: Path) -> Iterator[tuple[int, Any]]:
    """Each row, with the line on which it starts. What the file holds decides how it is read, not its name."""
    reader = _Reader(file, path)
    if reader.peek() == "[" and not reader.has_a_list_a_line():
        reader.skip("[")
        while reader.peek() != "]":
            yield reader.line, reader.value()
            if reader.peek() != "]":
                reader.skip(",")
        reader.skip("]")
        if reader.peek():
            raise reader.broken("there is more after the array's end")
    while reader.peek():
        yield reader.line, reader.value()


class _Reader:
    """Always holds a whole row ahead, if it is of an allowed size."""

    def __init__(self, file: IO[str], path: Path) -> None:
        self._file, self._path = file, path
        self._text, self._place, self._is_exhausted = "", 0, False
        self._decode = json.JSONDecoder(object_pairs_hook=_without_repeats).raw_decode
        self.line = 1

    def peek(self) -> str:
        """The next character that is not space, or "" at the end."""
        while True:
            if len(self._text) - self._place <= LARGEST_ROW and not self._is_exhausted:
                more = self._file.read(2 * LARGEST_ROW)
                self._text, self._place, self._is_exhausted = self._text[self._place :] + more, 0, not more
            elif (end := self._after_space(self._place)) > self._place:
                self._move_to(end)
            else:
                return self._text[self._place : self._place + 1]

    def skip(self, character: str) -> None:
        if self.peek() != character:
            raise self.broken(f"{character!r} is missing" if self.peek() else "the file ends inside its array")
        self._move_to(self._place + 1)

    def value(self) -> Any:
        try:
            value, end = self._decode(self._text, self._place)
        except json.JSONDecodeError as error:
            end = len(self._text) if error.msg.startswith("Unterminated") else error.pos
            if end - self._place > LARGEST_ROW:
                raise too_large(self._path, self.line) from None
            line = self.line + self._text.count("\n", self._place, error.pos)
            raise self.broken(f"{error.msg.removesuffix(' at')} at line {line}, column {error.colno}") from None
        except (ValueError, RecursionError) as error:
            raise self.broken(str(error)) from None
        if end - self._place > LARGEST_ROW:
            raise too_large(self._path, self.line)
        self._move_to(end)
        return value

    def has_a_list_a_line(self) -> bool:
        """Whether the first list is one of several, and so a bare chat and not the table."""
        try:
            end = self._decode(self._text, self._place)[1]
        except (ValueError, RecursionError):
            return False
        return self._text.startswith("[", self._after_space(end))

    def broken(self, cause: str) -> ValueError:
        return ValueError(
            f"{self._path}, line {self.line}, is not valid JSON: {cause}. Write one object a line, such as"
            ' {"prompt": "..."}, or one array of them.'
        )

    def _after_space(self, place: int) -> int:
        space = SPACE.match(self._text, place)
        return space.end() if space else place

    def _move_to(self, place: int) -> None:
        self.line += self._text.count("\n", self._place, place)
        self._place = place


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} appears twice")
    return values
