"""Tells the names of files from prompts, and finds what a glob matches."""

import glob
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning.pytorch.utilities import rank_zero_warn

CSV_SUFFIXES = (".csv", ".tsv", ".txt")
EXCEL_SUFFIXES = (".xlsx", ".xlsm")
OTHER_SPREADSHEET_SUFFIXES = (".xls", ".ods", ".numbers")
ARROW_SUFFIXES = (".parquet", ".arrow", ".arrows", ".feather", ".ipc")
FILE_SUFFIXES = (
    *(".jsonl", ".ndjson", ".json", ".gz"),
    *CSV_SUFFIXES,
    *EXCEL_SUFFIXES,
    *OTHER_SPREADSHEET_SUFFIXES,
    *ARROW_SUFFIXES,
)
# A folder or a hub id, such as "team/prompts". "1/2" and "x/y" are prompts.
WITH_A_SLASH = re.compile(r"(?=.*/)(?=.*[a-zA-Z]{2})[\w.~*/-]+")
AS_A_PROMPT = 'Write a prompt that looks like a name as {"prompt": "..."}.'


def is_pattern(name: str | os.PathLike[str]) -> bool:
    return any(mark in os.fspath(name) for mark in "*?[") and not _exists(name)


def matches(pattern: str | os.PathLike[str], role: str) -> list[Path]:
    """The files in sorted order, or the folders if it matches no file."""
    if not (paths := _glob(pattern)):
        raise FileNotFoundError(f"`{role}` has the glob {os.fspath(pattern)}, which matches nothing from {Path.cwd()}.")
    return [path for path in paths if path.is_file()] or paths


def lists_sources(items: Sequence[Any], role: str, is_source: Callable[[Any], bool]) -> bool:
    """Whether a list is of sources and not of prompts. It may not be of both."""

    def is_surely_one(item: Any) -> bool:
        return _is_file_name(item) if isinstance(item, str) else type(item) not in (dict, list) and is_source(item)

    def may_be_one(item: Any) -> bool:
        return is_surely_one(item) or (isinstance(item, str) and bool(WITH_A_SLASH.fullmatch(item) or _exists(item)))

    if all(map(may_be_one, items)):
        return bool(items)
    if (source := next(filter(is_surely_one, items), None)) is not None:
        other = next(item for item in items if not may_be_one(item))
        named = os.fspath(source) if isinstance(source, str | os.PathLike) else f"a {type(source).__name__}"
        if _has_suffix(other):
            raise FileNotFoundError(f"`{role}` lists files, such as {named}, but there is no {other!r:.200}.")
        raise ValueError(
            f"`{role}` lists {named} beside {other!r:.80}, which is no file or folder. Give a list of sources or a list"
            f" of prompts, not both. {AS_A_PROMPT}"
        )
    if all(map(_has_suffix, items)):
        rank_zero_warn(f"`{role}` is read as prompts, because there is no file called {items[0]!r:.200}. {AS_A_PROMPT}")
    return False


def _has_suffix(item: Any) -> bool:
    return isinstance(item, str) and item[-8:].lower().endswith(FILE_SUFFIXES)


def _is_file_name(text: str) -> bool:
    """A sentence may end in a file's name too, so with spaces it must exist, or start with a folder that does."""
    if not _has_suffix(text) or "\n" in text:
        return False
    first, *rest = text.split(" ")
    return (
        not rest
        or ("/" in first and _exists(first.partition("/")[0] or "/"))
        or _exists(text)
        or (is_pattern(text) and bool(_glob(text)))
    )


def _exists(name: str | os.PathLike[str]) -> bool:
    with suppress(OSError, RuntimeError):  # A prompt may be too long for a name, or start with a tilde.
        return bool(name) and Path(name).expanduser().exists()
    return False


def _glob(pattern: str | os.PathLike[str]) -> list[Path]:
    # Unlike Path.glob, this takes an absolute pattern, and passes over hidden files as a shell does.
    return sorted(set(map(Path, glob.glob(os.path.expanduser(pattern), recursive=True))))  # noqa: PTH111, PTH207
