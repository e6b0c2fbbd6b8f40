"""Writes an unsharded checkpoint straight into its folder."""

import os
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins import TorchCheckpointIO
from typing_extensions import override

from grpo_lightning._compat.lightning import is_local


class BesideTarget(TorchCheckpointIO):
    """Lightning's own holds a second copy in memory, and writes through the system's temporary folder.

    Attributes:
        errors: If it is a list, a failed write is added to it and not raised: other ranks are waiting for this one.
    """

    errors: list[Exception] | None = None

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
        except (OSError, RuntimeError) as error:
            draft.unlink(missing_ok=True)
            if self.errors is None:
                raise
            self.errors.append(error)


def write_beside_target(strategy: Any) -> None:
    """Unless the user has a writer of their own."""
    owner = strategy.checkpoint_io if hasattr(strategy.checkpoint_io, "checkpoint_io") else strategy
    if type(owner.checkpoint_io) is TorchCheckpointIO:
        owner.checkpoint_io = BesideTarget()
