"""Checkpoints on disk. At every instant of a save, the last good one is whole and can be found."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

import lightning as L
from lightning.fabric.utilities.cloud_io import _is_local_file_protocol
from lightning.pytorch.plugins import AsyncCheckpointIO

from grpo_lightning.distributed.ranks import Ranks

# The kinds of checkpoint.
UNSHARDED, DEEPSPEED, FSDP = "no sharding", "DeepSpeed", "FSDP2"
# A sharded one is a folder, in which its writer creates this file last.
SEALS = {DEEPSPEED: "latest", FSDP: "meta.pt"}


def save_atomically(trainer: L.Trainer, path: str | os.PathLike[str], weights_only: bool = False) -> None:
    """Write under a hidden name, and rename once all of it is on disk. Every rank must call this."""
    if not _is_local_file_protocol(os.fspath(path)) or isinstance(trainer.strategy.checkpoint_io, AsyncCheckpointIO):
        # Neither can be renamed here: an object store has no such thing, and the other is not written yet.
        trainer.save_checkpoint(os.fspath(path), weights_only)
        return
    final, ranks = Path(path), Ranks.of(trainer)
    draft = _hidden(final, "partial")
    ranks.attempt(lambda: _delete(draft) if trainer.is_global_zero else None)
    try:
        trainer.save_checkpoint(draft, weights_only)
    except BaseException:
        if trainer.is_global_zero:
            _delete(draft)
        raise
    ranks.attempt(lambda: _commit(draft, final) if trainer.is_global_zero else None)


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


def checkpoints_in(folder: Path) -> list[Path]:
    return [path for path in folder.glob("[!.]*.ckpt") if kind_of(path)]


def newest(folders: Iterable[Path]) -> Path | None:
    found = [path for folder in folders for path in checkpoints_in(folder)]
    return max(found, key=lambda path: path.stat().st_mtime_ns, default=None)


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
