"""How a checkpoint's bytes get to the disk."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins import TorchCheckpointIO
from typing_extensions import override

from grpo_lightning._compat.deepspeed import writing_methods
from grpo_lightning._compat.lightning import is_local


class BesideTarget(TorchCheckpointIO):
    """Writes a checkpoint straight into its folder.

    Lightning's default writer holds a second copy in memory, and writes through the system's temporary folder.
    """

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if not is_local(path) or storage_options is not None:
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        final = Path(os.fspath(path).removeprefix("file://"))
        draft = final.with_name(f".{final.name}.writing")
        try:
            final.parent.mkdir(parents=True, exist_ok=True)
            with draft.open("wb") as file:
                torch.save(checkpoint, file)
            draft.replace(final)
        finally:
            draft.unlink(missing_ok=True)


def write_beside_target(strategy: Any) -> None:
    """Install `BesideTarget` as the strategy's writer, unless the user has set a custom CheckpointIO plugin."""
    owner = strategy.checkpoint_io if hasattr(strategy.checkpoint_io, "checkpoint_io") else strategy
    if type(owner.checkpoint_io) is TorchCheckpointIO:
        owner.checkpoint_io = BesideTarget()


@contextmanager
def deferring_errors(strategy: Any) -> Iterator[list[Exception]]:
    """Collect write errors in the yielded list. Raising at once would leave the other ranks waiting in the save."""
    errors: list[Exception] = []

    def attempt(write: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        try:
            write(*args, **kwargs)
        except (OSError, RuntimeError) as error:
            errors.append(error)

    steps = [(strategy.checkpoint_io, "save_checkpoint")] if isinstance(strategy.checkpoint_io, BesideTarget) else []
    steps = [(owner, name) for owner, name in steps + writing_methods(strategy.model) if name not in vars(owner)]
    for owner, name in steps:
        vars(owner)[name] = partial(attempt, getattr(owner, name))
    try:
        yield errors
    finally:
        for owner, name in steps:
            del vars(owner)[name]
