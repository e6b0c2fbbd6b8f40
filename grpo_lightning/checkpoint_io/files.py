"""Checkpoints on disk. At every instant of a save, the last good one is whole and can be found."""

import os
import shutil
import time
import uuid
import zipfile
from collections.abc import Iterable
from pathlib import Path

import lightning as L
from lightning.pytorch.plugins import AsyncCheckpointIO

from grpo_lightning._compat.lightning import is_local
from grpo_lightning.distributed.ranks import Ranks

# The kinds of checkpoint.
UNSHARDED, DEEPSPEED, FSDP = "no sharding", "DeepSpeed", "FSDP2"
# A sharded one is a folder, in which its writer creates this file last.
SEALS = {DEEPSPEED: "latest", FSDP: "meta.pt"}
# How long a network file system may take to show one node's new file to another.
NETWORK_DELAY_SECONDS = 65


def save_atomically(trainer: L.Trainer, path: str | os.PathLike[str], weights_only: bool = False) -> None:
    """Write under a hidden name, and rename once all of it is on disk. Every rank must call this."""
    if not is_local(path) or isinstance(trainer.strategy.checkpoint_io, AsyncCheckpointIO):
        # Neither can be renamed here: an object store has no such thing, and the other is not written yet.
        trainer.save_checkpoint(os.fspath(path), weights_only)
        return
    final, ranks = Path(path), Ranks.of(trainer)
    draft = _hidden(final, "partial")
    ranks.on_first(lambda: _delete(draft))
    try:
        trainer.save_checkpoint(draft, weights_only)
    except BaseException:
        if trainer.is_global_zero:
            _delete(draft)
        raise
    ranks.on_first(lambda: _commit(draft, final))


def remove(path: Path) -> None:
    """Rename first: a half-deleted folder would look like the newest checkpoint."""
    if os.path.lexists(path):
        trash = _hidden(path, "deleted")
        _delete(trash)
        path.rename(trash)
        _delete(trash)


def kind_of(path: Path) -> str | None:
    """None for anything but a file or a finished sharded checkpoint."""
    if path.is_file():
        return UNSHARDED
    return next((kind for kind, seal in SEALS.items() if (path / seal).is_file()), None)


def checkpoints_in(*folders: Path) -> list[Path]:
    """Those that a run can continue from or, if there are none, those that hold only weights."""
    found = [path for folder in folders for path in folder.glob("[!.]*.ckpt") if kind_of(path)]
    return list(filter(_has_training_state, found)) or found


def newest(folders: Iterable[Path]) -> Path | None:
    return max(checkpoints_in(*folders), key=lambda path: path.stat().st_mtime_ns, default=None)


def check_shared(folder: Path, ranks: Ranks) -> None:
    """Every rank writes its own part of a sharded checkpoint, so all must see one folder."""

    def leave_mark() -> Path:
        folder.mkdir(parents=True, exist_ok=True)
        mark = folder / f".{uuid.uuid4().hex}"
        mark.touch()
        return mark

    mark = ranks.on_first(leave_mark)
    deadline = time.monotonic() + NETWORK_DELAY_SECONDS
    while not mark.exists() and time.monotonic() < deadline:
        time.sleep(0.1)
    seen = ranks.gather(mark.exists())
    if not ranks.rank:
        mark.unlink()
    if not all(seen):
        raise ValueError(f"Rank {seen.index(False)} does not share {folder}. Put checkpoints on a shared file system.")


def _has_training_state(path: Path) -> bool:
    """Looks for a key in the pickle's bytes, so that no tensor is read and nothing is unpickled."""
    index = path if path.is_file() else min([*path.glob(SEALS[FSDP]), *path.glob("*/*model_states.pt")], default=path)
    try:
        with zipfile.ZipFile(index) as archive:
            return any(
                b"lr_schedulers" in archive.read(name) for name in archive.namelist() if name.endswith("data.pkl")
            )
    except (OSError, zipfile.BadZipFile):
        return False


def _commit(draft: Path, final: Path) -> None:
    if not draft.exists():  # Lightning swallows a PermissionError.
        raise PermissionError(f"The checkpoint {final} could not be written. Check its folder's permissions.")
    _flush(draft)
    # A folder cannot be replaced in one step, so the old one waits under a name that is still found.
    previous = final.with_suffix(f".previous{final.suffix}")
    if final.is_dir() or (draft.is_dir() and os.path.lexists(final)):
        remove(previous)
        final.rename(previous)
    draft.replace(final)
    _sync(final.parent)
    remove(previous)


def _flush(path: Path) -> None:
    """Without this, a power cut can keep the rename and lose the data."""
    for entry in (*path.rglob("*"), path):
        _sync(entry)


def _sync(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _hidden(path: Path, state: str) -> Path:
    return path.with_name(f".{path.name}.{state}")


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
