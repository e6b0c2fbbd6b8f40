"""Opens a text file however it was saved."""

import codecs
import gzip
import json
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

from lightning.pytorch.utilities import rank_zero_warn

# About a million tokens, so more is a broken file and not a long prompt.
LARGEST_ROW = 4_000_000
WINDOWS_ENCODING = "cp1252"
# Western text has few accented letters together. Other scripts, read as if they were Western, have little else.
FOREIGN_SCRIPT = re.compile(r"[^\x00-\x7f]{4}")


def open_text(path: Path, encoding: str | None) -> IO[str]:
    """Every kind of line end reads as a newline."""
    return _opener(path)(path, "rt", encoding=_checked_encoding(path, encoding))


def too_large(path: Path, line: int) -> ValueError:
    return ValueError(
        f"{path}, line {line}, starts a row of more than {LARGEST_ROW:,} characters. Look for a quote or a bracket"
        " that is never closed, or shorten the row."
    )


def _opener(path: Path) -> Any:
    return gzip.open if path.suffix.lower() == ".gz" else open


def _checked_encoding(path: Path, given: str | None) -> str:
    with _opener(path)(path, "rb") as file:
        marked: str = json.detect_encoding(file.read(4))
    encoding, line = marked, _first_bad_line(path, marked)
    if line is not None and given and marked == "utf-8":
        encoding, line = given, _first_bad_line(path, given)
    if line is None:
        return encoding
    if encoding == "utf-8" and not given and _is_windows_text(path):
        rank_zero_warn(
            f"{path}, line {line}, is not UTF-8, so the file is read as Windows-1252. If not, give `encoding`."
        )
        return WINDOWS_ENCODING
    raise ValueError(
        f"{path}, line {line}, is not {encoding.upper()} text. Save the file as UTF-8, or give `encoding`."
    )


def _is_windows_text(path: Path) -> bool:
    return (
        all(text.isascii() for text in _decoded(path, "utf-8", "ignore"))
        and _first_bad_line(path, WINDOWS_ENCODING) is None
        and not any(map(FOREIGN_SCRIPT.search, _decoded(path, WINDOWS_ENCODING)))
    )


def _first_bad_line(path: Path, encoding: str) -> int | None:
    line = 1
    try:
        for text in _decoded(path, encoding):
            line += text.count("\n")
    except UnicodeDecodeError as error:
        return line + error.object[: error.start].decode(encoding, "ignore").count("\n")
    return None


def _decoded(path: Path, encoding: str, errors: str = "strict") -> Iterator[str]:
    with _opener(path)(path, "rb") as file:
        yield from codecs.iterdecode(iter(partial(file.read, 2**20), b""), encoding, errors)
