"""Suggests an existing path in place of a mistyped one."""

import difflib
import glob
from contextlib import suppress
from pathlib import Path


def suggest_path(path: Path) -> str:
    """A sentence to append to a message about `path`. It is empty if the path exists, or if no path is similar."""
    with suppress(OSError, ValueError):  # A folder may be unreadable, and a name may be too long for the file system.
        if not path.exists() and (nearest := _in_another_folder(path) or _respelled(path)):
            return f" Did you mean `{nearest}`?"
    return ""


def _in_another_folder(path: Path) -> Path | None:
    """A file of the same name: in a similarly named folder, in the working directory, or one level below it."""
    folders = [_respelled(path.parent), Path()]
    places = [
        *(folder / path.name for folder in folders if folder),
        *sorted(Path().glob(f"*/{glob.escape(path.name)}")),
    ]
    return next(filter(Path.is_file, places), None)


def _respelled(path: Path) -> Path | None:
    """The path with each missing part replaced by the most similar name in that folder."""
    found = Path()
    for part in path.parts:
        if not (found / part).exists():
            names = {entry.name.lower(): entry.name for entry in found.iterdir()}
            if not (nearest := difflib.get_close_matches(part.lower(), names, n=1)):
                return None
            part = names[nearest[0]]
        found /= part
    return found
