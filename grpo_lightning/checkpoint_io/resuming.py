"""Verifies the checkpoint that a Trainer is about to load, and falls back to an earlier one if it is damaged."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.utilities import rank_zero_warn

from grpo_lightning._compat.lightning import checkpoint_to_load, is_local, load_instead
from grpo_lightning.checkpoint_io import files
from grpo_lightning.checkpoint_io.integrity import damage_in
from grpo_lightning.distributed.ranks import Ranks


class Newest(str):
    """The path of a run's newest checkpoint. Lightning treats it as a plain string. `earlier` lists the fallbacks."""

    earlier: list[Path]
    __slots__ = ("earlier",)

    @classmethod
    def among(cls, folders: Iterable[Path]) -> "Newest | None":
        if not (paths := files.checkpoints_in(*folders)):
            return None
        newest = cls(paths[0])
        newest.earlier = paths[1:]
        return newest


def verify(path: str | Path) -> None:
    """Raise if a local checkpoint is damaged. This needs no Trainer."""
    if is_local(path) and files.kind_of(path := Path(path).expanduser()) and (fault := damage_in(path)):
        raise _damaged(path, fault)


def verified_checkpoint(trainer: Any) -> Path | None:
    """Verify the checkpoint that `trainer` is about to load, and return the path of the one that it will use.

    Returns None if there is no local checkpoint. Every rank must call this, because each verifies a part.
    """
    asked = checkpoint_to_load(trainer)
    if not asked or not is_local(asked) or not files.kind_of(Path(asked)):
        return None
    known = vars(trainer).get("_verified")
    if known is None or known[0] is not asked or known[2] != _stamp(known[1]):
        found = _first_whole(trainer, Path(asked), getattr(asked, "earlier", []))
        known = vars(trainer)["_verified"] = asked, found, _stamp(found)
    if known[1] != Path(asked):
        load_instead(trainer, str(known[1]))
    return known[1]


def _first_whole(trainer: Any, asked: Path, earlier: list[Path]) -> Path:
    writer, ranks = trainer.strategy.checkpoint_io, Ranks.of(trainer)
    if not isinstance(getattr(writer, "checkpoint_io", writer), TorchCheckpointIO):
        return asked  # A custom CheckpointIO plugin has its own format, which cannot be verified here.
    faults: dict[Path, str] = {}
    for path in (asked, *earlier):
        if not (fault := next(filter(None, ranks.gather(damage_in(path, ranks.rank, ranks.size))), None)):
            break
        faults[path] = fault
    else:
        raise _damaged(asked, faults[asked])
    for damaged, fault in faults.items():
        rank_zero_warn(f"{damaged} is damaged: {fault}. The earlier {path} is used instead.")
        if trainer.state.fn == "fit":  # Otherwise the next save would keep the damaged file as its fallback.
            ranks.on_first(lambda: files.set_aside(damaged))  # noqa: B023 (it is called at once)
    return path


def _damaged(path: str | Path, fault: str) -> ValueError:
    if ".ckpt" not in Path(path).suffixes:  # The file may be whole and valuable, such as the weights of an export.
        return ValueError(f"{path} is not a checkpoint, or it is damaged: {fault}. Look for a file that ends in .ckpt.")
    return ValueError(
        f"{path} is damaged: {fault}. Copy it again from its source, use another checkpoint, or delete it."
    )


def _stamp(path: Path) -> object:
    return path.exists() and path.stat().st_mtime_ns
