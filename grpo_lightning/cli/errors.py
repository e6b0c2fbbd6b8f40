"""Prints an error as its message and the user's own line of code, without the traceback."""

import linecache
import os
import sys
import sysconfig
import traceback
from pathlib import Path
from types import FrameType
from typing import Any

from grpo_lightning._common import secrets

FLAG, VARIABLE = "--traceback", "GRPO_LIGHTNING_TRACEBACK"
SAVED_IN = "The full traceback is in"
LIBRARY_FOLDERS = ("site-packages", "dist-packages")
# Another library's message may hold a whole traceback or a list of every tensor.
MOST_FOREIGN_LINES = 6


def wants_traceback() -> bool:
    return os.environ.get(VARIABLE, "") not in ("", "0")


def print_briefly_if_uncaught(error: BaseException) -> None:
    """Install an excepthook that omits the traceback. A program that calls `main` can still catch the exception."""
    if wants_traceback() or not isinstance(error, Exception):
        return
    usual = sys.excepthook

    def hook(kind: Any, uncaught: BaseException, trace: Any) -> None:
        if uncaught is error:
            rank = f"[rank {number}] " if (number := os.environ.get("LOCAL_RANK", "0")) != "0" else ""
            print(f"{rank}error: {describe(error)}", file=sys.stderr)
        else:
            usual(kind, uncaught, trace)

    sys.excepthook = hook


def describe(error: BaseException) -> str:
    frames = list(traceback.walk_tb(error.__traceback__))
    is_explained = bool(frames) and _is_ours(frames[-1][0]) and _source(*frames[-1]).startswith("raise")
    if is_explained:
        # A KeyError would show its message in quotes.
        lines = str(error.args[0] if isinstance(error, KeyError) and error.args else error).splitlines()
    else:
        lines = _shortened(f"{type(error).__name__}: {error}".strip().splitlines())
    place, notes = _users_line(error), getattr(error, "__notes__", [])
    lines += filter(None, [place, *notes])
    if (place or not is_explained) and not any(note.startswith(SAVED_IN) for note in notes):
        lines.append(f"Add {FLAG} to the command to see the full traceback.")
    return secrets.scrubbed("\n".join(lines))


def full_traceback(error: BaseException) -> str:
    return secrets.scrubbed("".join(traceback.format_exception(error)))


def _shortened(lines: list[str]) -> list[str]:
    half = MOST_FOREIGN_LINES // 2
    return lines if len(lines) <= MOST_FOREIGN_LINES else [*lines[: half - 1], "[...]", *lines[-half:]]


def _users_line(error: BaseException) -> str:
    """The last line of the user's own code that ran before the error or its cause, as a traceback shows it."""
    frames: list[tuple[FrameType, int]] = []
    chain: list[BaseException] = [error]
    for link in chain:
        frames += traceback.walk_tb(link.__traceback__)
        if link.__cause__ is not None and link.__cause__ not in chain:
            chain.append(link.__cause__)
    # Skip the frames before this package's first frame. They belong to the script that started the command.
    first = next((place for place, (frame, _) in enumerate(frames) if _is_ours(frame)), len(frames))
    for frame, number in reversed(frames[first:]):
        if _is_the_users(frame):
            return f'  File "{frame.f_code.co_filename}", line {number}\n    {_source(frame, number)}'
    return ""


def _source(frame: FrameType, number: int) -> str:
    return linecache.getline(frame.f_code.co_filename, number).strip()


def _is_ours(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] == "grpo_lightning"


def _is_the_users(frame: FrameType) -> bool:
    file = Path(frame.f_code.co_filename)
    is_library = file.is_relative_to(sysconfig.get_path("stdlib")) or any(one in file.parts for one in LIBRARY_FOLDERS)
    return file.is_file() and not is_library and not _is_ours(frame)
