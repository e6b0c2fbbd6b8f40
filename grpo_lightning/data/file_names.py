"""Decides whether a string is a file name or a prompt, and expands globs."""

import glob
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

from lightning.pytorch.utilities import rank_zero_warn

from grpo_lightning._common.near_paths import suggest_path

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
AS_A_PROMPT = 'If a prompt looks like a file name, write it as {"prompt": "..."}.'


def is_pattern(name: str | os.PathLike[str]) -> bool:
    return any(mark in os.fspath(name) for mark in "*?[") and not _exists(name)


def matches(pattern: str | os.PathLike[str], role: str) -> list[Path]:
    """The matching files, sorted. If the pattern matches only folders, returns those folders."""
    if not (paths := _glob(pattern)):
        folder = Path(*takewhile(lambda part: not is_pattern(part), Path(pattern).parts))
        raise FileNotFoundError(
            f"`{role}` has the glob {os.fspath(pattern)}, which matches nothing.{suggest_path(folder)} Check its folder"
            f" and its suffix. The working directory is {Path.cwd()}."
        )
    return [path for path in paths if path.is_file()] or paths


def lists_sources(items: Sequence[Any], role: str, is_source: Callable[[Any], bool]) -> bool:
    """Whether a list holds sources (True) or prompts (False). A list that holds both is an error."""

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
            raise FileNotFoundError(
                f"`{role}` lists files, such as {named}, but there is no {other!r:.200}.{suggest_path(Path(other))}"
                " Correct the path."
            )
        raise ValueError(
            f"`{role}` lists {named} beside {other!r:.80}, which is not a file or a folder. Give a list of sources or"
            f" a list of prompts, not both. {AS_A_PROMPT}"
        )
    if all(map(_has_suffix, items)):
        rank_zero_warn(f"`{role}` is read as prompts, because there is no file called {items[0]!r:.200}. {AS_A_PROMPT}")
    return False


def _has_suffix(item: Any) -> bool:
    return isinstance(item, str) and item[-8:].lower().endswith(FILE_SUFFIXES)


def _is_file_name(text: str) -> bool:
    """A prompt can also end in ".csv". So text with spaces is a file name only if it, or its first folder, exists."""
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
    with suppress(OSError, RuntimeError):  # A prompt may be too long for a path, or start with a tilde.
        return bool(name) and Path(name).expanduser().exists()
    return False


def _glob(pattern: str | os.PathLike[str]) -> list[Path]:
    # Unlike Path.glob, glob.glob accepts an absolute pattern, and skips hidden files as a shell does.
    return sorted(set(map(Path, glob.glob(os.path.expanduser(pattern), recursive=True))))  # noqa: PTH111, PTH207
