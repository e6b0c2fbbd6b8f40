"""Reads JSON Lines a line at a time, so that an error names its line and no value changes type."""

import codecs
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# UTF-32 comes first, because its little-endian mark starts with UTF-16's.
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_jsonl(path: Path) -> Iterator[tuple[int, Any]]:
    """The number and value of every line that is not blank."""
    for number, line in enumerate(_lines(path), start=1):
        # Files that were joined keep a byte-order mark at each seam.
        if text := line.removeprefix("\ufeff").strip():
            try:
                yield number, json.loads(text, object_pairs_hook=_without_repeats)
            except (ValueError, RecursionError) as error:
                cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
                raise ValueError(
                    f"{path}, line {number}, is not valid JSON: {cause}. Write one object a line, such as"
                    ' {"prompt": "..."}.'
                ) from None


def _lines(path: Path) -> list[str]:
    content = path.read_bytes()
    encoding = next((name for mark, name in BYTE_ORDER_MARKS.items() if content.startswith(mark)), "utf-8")
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content[: error.start].count(b"\n") + 1
        raise ValueError(f"{path}, line {line}, is not {encoding.upper()} text. Save the file as UTF-8.") from None
    # Not `splitlines`, which also breaks at characters that JSON allows inside a string.
    return text.replace("\r\n", "\n").replace("\r", "\n").split("\n")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {max(keys, key=keys.count)!r} appears twice")
    return values
