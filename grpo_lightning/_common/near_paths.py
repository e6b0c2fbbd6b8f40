"""Suggests an existing path in place of a mistyped one."""

import glob
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from grpo_lightning._common.arguments import nearest


def suggest_path(path: Path) -> str:
    """A sentence to append to a message about `path`. It is empty if the path exists, or if no path is similar."""
    with suppress(OSError, ValueError):  # A folder may be unreadable, and a name may be too long for the file system.
        if not path.exists() and (meant := _in_another_folder(path) or respelled(path)):
            return f" Did you mean `{meant}`?"
    return ""


def _in_another_folder(path: Path) -> Path | None:
    """A file of the same name: in a similarly named folder, in the working directory, or one level below it."""
    folders = [respelled(path.parent), Path()]
    places = [
        *(folder / path.name for folder in folders if folder),
        *sorted(Path().glob(f"*/{glob.escape(path.name)}")),
    ]
    return next(filter(Path.is_file, places), None)


def respelled(path: Path, is_wanted: Callable[[Path], bool] = Path.exists) -> Path | None:
    """The path with each missing part replaced by the most similar name in that folder."""
    found = Path()
    for part in path.parts:
        if not is_wanted(found / part):
            names = [entry.name for entry in found.glob("*") if is_wanted(entry)]
            if (meant := nearest(part, names)) is None:
                return None
            part = meant
        found /= part
    return found
