"""Reads JSON Lines or a JSON array a row at a time, so that an error names its line and no value changes type."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from lightning.pytorch.utilities import rank_zero_warn

from grpo_lightning.data.latex_escapes import SLIP
from grpo_lightning.data.table_rows import Fits, column_name
from grpo_lightning.data.text_files import LARGEST_ROW, too_large

# Concatenated files have a byte-order mark where each original file began.
SPACE = re.compile(r"[\s\ufeff]*")


def read_json(file: IO[str], path: Path, fits: Fits) -> Iterator[tuple[int, Any]]:
    """Each row, with the line on which it starts. The content, not the suffix, tells JSON from JSON Lines."""
    reader = _Reader(file, path)
    reader.warn_of_latex()
    if reader.peek() == "[" and not reader.has_a_list_a_line():
        yield from reader.items()
        if reader.peek():
            raise reader.broken("there is more text after the end of the array")
    elif reader.peek() == "{" and not reader.starts_with_a_row(fits):
        yield from _unwrapped(reader, path, fits)
        if reader.peek():
            raise reader.broken("there is more text after the end of the object that holds the rows")
    while reader.peek():
        yield reader.line, reader.value()


def _unwrapped(reader: "_Reader", path: Path, fits: Fits) -> Iterator[tuple[int, Any]]:
    """The rows in an object such as {"version": 2, "data": [...]}. An object without rows is itself a row."""
    start, holder = reader.line, None
    others: dict[str, Any] = {}
    lists: dict[str, list[tuple[int, Any]]] = {}
    for key in reader.members():
        if reader.peek() != "[":
            others[key] = reader.value()
            continue
        items = reader.items()
        first = list(islice(items, 1))
        if not (first and _is_row(first[0][1], fits)):
            lists[key] = [*first, *items]
        elif holder is not None:
            raise ValueError(
                f"{path} has two lists of rows, {holder!r} and {key!r}. Save each list as a separate file."
            )
        else:
            holder = key
            yield from chain(first, items)
    if fits([*others, *lists, holder or ""]):  # The object is a row, which was too large to parse at once.
        raise too_large(path, start)
    if holder is None and len(lists) == 1 and not others:
        # A list of strings counts as prompts only if it is the only key. Otherwise it could be a question's choices.
        yield from chain(*lists.values())
    elif holder is None:
        yield start, others | {key: [item for _, item in items] for key, items in lists.items()}


def _is_row(item: Any, fits: Fits) -> bool:
    if isinstance(item, list):
        return bool(item) and isinstance(item[0], dict) and "role" in item[0]
    return isinstance(item, dict) and _has_prompt(item, fits)


def _has_prompt(row: dict[str, Any], fits: Fits) -> bool:
    return fits(list(row)) or fits(list(map(column_name, row)))


class _Reader:
    """An incremental JSON parser. Its buffer always holds the whole next row, unless the row exceeds LARGEST_ROW."""

    def __init__(self, file: IO[str], path: Path) -> None:
        self._file, self._path = file, path
        self._text, self._place, self._is_exhausted = file.read(2 * LARGEST_ROW), 0, False
        self._decode = json.JSONDecoder(object_pairs_hook=_without_repeats).raw_decode
        self.line = 1

    def peek(self) -> str:
        """The next character that is not whitespace, or "" at the end of the file."""
        while True:
            if len(self._text) - self._place <= LARGEST_ROW and not self._is_exhausted:
                more = self._file.read(2 * LARGEST_ROW)
                self._text, self._place, self._is_exhausted = self._text[self._place :] + more, 0, not more
            elif self._text.startswith("{", self._place):  # The usual case skips the search for whitespace.
                return "{"
            elif (end := self._after_space(self._place)) > self._place:
                self._move_to(end)
            else:
                return self._text[self._place : self._place + 1]

    def items(self) -> Iterator[tuple[int, Any]]:
        """The items of the list that comes next, each with its line number."""
        self.skip("[")
        while self.peek() != "]":
            yield self.line, self.value()
            if self.peek() != "]":
                self.skip(",")
        self.skip("]")

    def members(self) -> Iterator[str]:
        """The keys of the object that comes next. The caller must read the value after each key."""
        seen = set()
        self.skip("{")
        while self.peek() != "}":
            if self.peek() != '"':
                raise self.broken("a key in double quotes is missing")
            if (key := self.value()) in seen:
                raise self.broken(f"the key {key!r} appears twice")
            seen.add(key)
            self.skip(":")
            yield key
            if self.peek() != "}":
                self.skip(",")
        self.skip("}")

    def skip(self, character: str) -> None:
        if self.peek() != character:
            raise self.broken(
                f"{character!r} is missing" if self.peek() else "the file ends inside its array or object"
            )
        self._move_to(self._place + 1)

    def value(self) -> Any:
        try:
            value, end = self._decode(self._text, self._place)
        except json.JSONDecodeError as error:
            if self._reach(error) - self._place > LARGEST_ROW:
                raise too_large(self._path, self.line) from None
            line = self.line + self._text.count("\n", self._place, error.pos)
            raise self.broken(f"{error.msg.removesuffix(' at')} at line {line}, column {error.colno}") from None
        except (ValueError, RecursionError) as error:
            raise self.broken(str(error)) from None
        if end - self._place > LARGEST_ROW:
            raise too_large(self._path, self.line)
        self._move_to(end + self._text.startswith("\n", end))  # Skipping the newline saves a regex search.
        return value

    def has_a_list_a_line(self) -> bool:
        """Whether a second list follows the first. Each list is then one chat, and not the array of all rows."""
        try:
            end = self._decode(self._text, self._place)[1]
        except (ValueError, RecursionError):
            return False
        return self._text.startswith("[", self._after_space(end))

    def starts_with_a_row(self, fits: Fits) -> bool:
        """Whether the first object is a row and not a wrapper of rows: it has a prompt, or more values follow it."""
        try:
            value, end = self._decode(self._text, self._place)
        except json.JSONDecodeError as error:
            # The end of the buffer can cut off only an object that is too large to be a row.
            return self._reach(error) - self._place <= LARGEST_ROW
        except (ValueError, RecursionError):
            return True
        return _has_prompt(value, fits) or self._after_space(end) < len(self._text)

    def broken(self, cause: str) -> ValueError:
        return ValueError(
            f"{self._path}, line {self.line}, is not valid JSON: {cause}. Write one object per line, such as"
            ' {"prompt": "..."}, or one array of such objects.'
        )

    def warn_of_latex(self) -> None:
        """Warns of a LaTeX command with an unescaped backslash. For speed, only the first buffer is searched."""
        if slip := SLIP.search(self._text):
            line = self._text.count("\n", 0, slip.start()) + 1
            rank_zero_warn(
                f"{self._path}, line {line}, has {slip[0]} with one backslash, which JSON reads as a control character."
                f" If it is LaTeX, write \\{slip[0]}, here and in later rows."
            )

    def _reach(self, error: json.JSONDecodeError) -> int:
        return len(self._text) if error.msg.startswith("Unterminated") else error.pos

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
