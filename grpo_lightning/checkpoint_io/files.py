"""Saves, finds and deletes checkpoints on disk. The last good checkpoint stays intact during a save."""

import math
import os
import shutil
import time
import uuid
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import lightning as L
from lightning.pytorch.plugins import AsyncCheckpointIO
from torch.distributed.checkpoint import CheckpointException

from grpo_lightning._compat.lightning import is_local
from grpo_lightning.checkpoint_io.integrity import progress_of
from grpo_lightning.checkpoint_io.writer import deferring_errors
from grpo_lightning.distributed.ranks import Ranks

# The kinds of checkpoint.
UNSHARDED, DEEPSPEED, FSDP = "no sharding", "DeepSpeed", "FSDP2"
# A sharded checkpoint is a folder. Its writer creates this file last, so the file marks a finished save.
SEALS = {DEEPSPEED: "latest", FSDP: "meta.pt"}
# How long a network file system may take to show one node's new file to another.
NETWORK_DELAY_SECONDS = 65


class CheckpointWriteError(OSError):
    """A checkpoint could not be written, for example because the disk is full."""


def save_atomically(
    trainer: L.Trainer, path: str | os.PathLike[str], weights_only: bool = False, keep_previous: bool = False
) -> None:
    """Write a checkpoint under a hidden name, and rename it once it is fully on disk. Every rank must call this.

    With `keep_previous`, the checkpoint that is replaced is kept as "<name>.previous.ckpt".
    """
    if not is_local(path) or isinstance(trainer.strategy.checkpoint_io, AsyncCheckpointIO):
        # Renaming is impossible here: object stores have no rename, and an async save has not finished yet.
        trainer.save_checkpoint(os.fspath(path), weights_only)
        return
    final, ranks = Path(path), Ranks.of(trainer)
    draft = _hidden(final, "partial")
    keeps = ranks.on_first(lambda: _make_room(draft, final, trainer.global_step) and keep_previous)
    try:
        with deferring_errors(trainer.strategy) as errors:
            trainer.save_checkpoint(draft, weights_only)
        ranks.attempt(partial(_check_written, final, errors))
    except BaseException as error:
        if trainer.is_global_zero:
            _delete(draft)
        is_of_the_disk = isinstance(error, OSError | CheckpointException) or isinstance(error.__context__, OSError)
        if is_of_the_disk and not is_unwritten(error):
            raise _unwritten(final, error) from error
        raise
    ranks.on_first(lambda: _commit(draft, final, keeps))


def _check_written(final: Path, errors: list[Exception]) -> None:
    if errors:
        raise _unwritten(final, errors[0]) from errors[0]


def is_unwritten(error: BaseException) -> bool:
    """Whether `error` reports a failed checkpoint write, on this rank or on another."""
    return isinstance(error, CheckpointWriteError) or f"with {CheckpointWriteError.__name__}:" in str(error)


def set_aside(damaged: Path) -> None:
    """Rename a damaged checkpoint to "<name>.damaged", so that no run tries to resume from it."""
    remove(target := damaged.with_name(f"{damaged.name}.damaged"))
    damaged.rename(target)


def remove(path: Path) -> None:
    """Delete a checkpoint. It is renamed first, because a half-deleted folder would look like a checkpoint."""
    if os.path.lexists(path):
        trash = _hidden(path, "deleted")
        _delete(trash)
        path.rename(trash)
        _delete(trash)


def kind_of(path: Path) -> str | None:
    """The kind of the checkpoint at `path`. None if `path` is neither a file nor a finished sharded checkpoint."""
    if path.is_file():
        return UNSHARDED
    return next((kind for kind, seal in SEALS.items() if (path / seal).is_file()), None)


def zero_layout(path: Path) -> tuple[int, bool]:
    """The number of ranks that wrote a DeepSpeed checkpoint (0 for other kinds), and whether they used ZeRO-3."""
    return len(list(path.glob("*/*optim_states.pt"))), any(path.glob("*/zero_pp*model_states.pt"))


def checkpoints_in(*folders: Path) -> list[Path]:
    """The checkpoints in `folders`, newest first.

    Weights-only checkpoints are listed only if there are no others. If a run went back to an earlier step, the
    checkpoints that it abandoned come last. A checkpoint whose step cannot be read comes first, so that its damage is
    reported.
    """
    paths = {path.resolve(): path for folder in folders for path in sorted(folder.glob("[!.]*.ckpt")) if kind_of(path)}
    found = {path: progress_of(path) for path in paths.values()}
    resumable = [path for path, progress in found.items() if progress.has_state] or list(found)

    def recency(path: Path) -> tuple[float, ...]:
        branch, step, _ = found[path]
        return (math.inf,) if step is None else (branch, step, path.stat().st_mtime_ns)

    return sorted(resumable, key=recency, reverse=True)


def newest(folders: Iterable[Path]) -> Path | None:
    return next(iter(checkpoints_in(*folders)), None)


def check_shared(folder: Path, ranks: Ranks) -> None:
    """Raise unless all ranks see the same `folder`. Each rank writes its part of a sharded checkpoint there."""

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
        raise ValueError(
            f"Rank {seen.index(False)} does not share {folder} with rank 0. Put checkpoints on a file system that all"
            " nodes share."
        )


def _unwritten(final: Path, error: BaseException) -> CheckpointWriteError:
    cause = error.__context__ if isinstance(error.__context__, OSError) else error
    return CheckpointWriteError(f"{final} could not be written ({cause!s:.300}). Check that its disk has space.")


def _make_room(draft: Path, final: Path, step: int) -> bool:
    """Delete any leftover draft and the previous checkpoint, so that the disk never holds more than two.

    Returns whether `final` holds an earlier step than `step`, and so is worth keeping as the previous checkpoint.
    """
    _delete(draft)
    if not kind_of(final) or (saved := progress_of(final).step) == step:
        return False
    remove(_beside(final, "previous"))
    return saved is not None and saved < step and not final.is_symlink()


def _commit(draft: Path, final: Path, keeps_previous: bool) -> None:
    if not draft.exists():  # Lightning swallows a PermissionError.
        raise PermissionError(f"The checkpoint {final} could not be written. Check its folder's permissions.")
    _flush(draft)
    # A folder cannot be replaced atomically. So the old folder first gets a name under which a resume still finds it.
    replaced = _beside(final, "replaced")
    if keeps_previous or final.is_dir() or (draft.is_dir() and os.path.lexists(final)):
        remove(old := _beside(final, "previous") if keeps_previous else replaced)
        final.rename(old)
    draft.replace(final)
    _sync(final.parent)
    remove(replaced)


def _beside(path: Path, state: str) -> Path:
    return path.with_suffix(f".{state}{path.suffix}")


def _flush(path: Path) -> None:
    """Flush `path` to disk. Otherwise a power cut could keep the rename but lose the data."""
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
