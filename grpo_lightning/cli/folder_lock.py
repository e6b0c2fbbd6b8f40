"""Keeps two runs from using the same folder at once."""

import os
import socket
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Lock the folder. The system releases the lock if the process dies, and child processes do not inherit it."""
    path, made = folder / ".lock", [one for one in (folder, *folder.parents) if not one.exists()]
    while True:
        folder.mkdir(parents=True, exist_ok=True)
        with path.open("a+", encoding="utf-8") as file:
            try:
                import fcntl  # Windows has no such module.

                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                file.seek(0)
                raise FileExistsError(
                    f"Another run is using {folder}: {file.read() or 'it has just begun'}. Wait for it, stop it, or add"
                    " `--trainer.default_root_dir NEW_FOLDER`."
                ) from None
            except (OSError, ImportError) as error:
                warnings.warn(
                    f"{folder} cannot be locked ({error}), so take care not to start a second run in it.", stacklevel=1
                )
            if not (path.exists() and os.path.samestat(path.stat(), os.fstat(file.fileno()))):
                continue  # A run that was just ending has deleted this file.
            file.truncate(0)
            print(f"process {os.getpid()} on {socket.gethostname()}", end="", file=file, flush=True)
            owner = os.getpid()
            try:
                yield
            finally:
                if os.getpid() == owner:
                    path.unlink(missing_ok=True)
                    with suppress(OSError):  # Remove the folders that were created above, if they are empty.
                        for empty in made:
                            empty.rmdir()
            return
